"""Resolution of `--views`, `--translations` and `--experts` to a `ViewSpec` for each view."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from xnli_tta.aggregate.scores import ORACLE
from xnli_tta.aggregate.view_names import parse_view_name
from xnli_tta.data.formats.rows import File
from xnli_tta.data.languages import get_base_language
from xnli_tta.data.messages import format_path
from xnli_tta.errors import InputError
from xnli_tta.options import CommaList
from xnli_tta.translation.translator import Translator
from xnli_tta.views.assembly import ViewAssembler
from xnli_tta.views.fitted import FittedViews
from xnli_tta.views.names import Expert, ViewRequest, parse_views
from xnli_tta.views.sources import OriginalSource, ProvidedSource, SourceChain, list_sources
from xnli_tta.views.spec import ViewSpec
from xnli_tta.views.translation_files import ExampleKeys, read_file_translations
from xnli_tta.views.translations import ProvidedTranslations, read_column_translations

log = logging.getLogger(__name__)


def gather_views(
    examples: pd.DataFrame,
    views: CommaList = "en",
    translations: Sequence[File | str] = (),
    translator: Translator | None = None,
    human_english: pd.DataFrame | None = None,
    experts: Sequence[Expert] = (),
    allow_missing: bool = False,
    fitted_views: FittedViews | None = None,
) -> dict[str, ViewSpec]:
    """Return each view of `examples` by name. `human_english` contains the parallel English texts, where available.

    If `allow_missing`, the view is unavailable for a language with no route, and no error is raised.
    With `fitted_views`, each provided translation supplies the same view as when the aggregator was fitted.
    """
    listed_requests = parse_views(views)
    requests = add_expert_requests(experts, listed_requests)
    if not requests:
        return {}
    paths = dict.fromkeys(Path(path).expanduser() if isinstance(path, str) else path for path in translations)
    example_keys = ExampleKeys(examples)
    provided_translations = list(read_column_translations(examples))
    for path in paths:
        provided_translations += read_file_translations(path, example_keys)
    duplicate_mask = np.zeros(len(examples), bool)
    if paths and len(provided_translations) > 1:  # several shards of a file may contain a duplicated example
        duplicate_mask = pd.Index(example_keys.text_keys).duplicated(keep=False)

    expert_names = [expert.name for expert in experts]
    assembler = ViewAssembler(examples, duplicate_mask, expert_names, fitted_views or FittedViews(), allow_missing)
    text_views: dict[str, ViewSpec] = {}
    for request in requests:
        if request.name == ORACLE:
            text_views |= assembler.assemble_views(request, [_read_oracle_translations(examples, human_english)], None)
        else:
            text_views |= assembler.assemble_views(request, provided_translations, translator)
    _warn_about_unused_files(paths, text_views.values())
    return add_expert_views(text_views, listed_requests, experts, examples["language"].unique())


def add_expert_requests(experts: Sequence[Expert], requests: Sequence[ViewRequest]) -> list[ViewRequest]:
    """Return `requests`, and a request for each additional language that one of `experts` scores."""
    return list(dict.fromkeys([*requests, *(ViewRequest(expert.language, expert.language) for expert in experts)]))


def add_expert_views(
    text_views: Mapping[str, ViewSpec],
    listed_requests: Sequence[ViewRequest],
    experts: Sequence[Expert],
    languages: Iterable[str],
) -> dict[str, ViewSpec]:
    """Return the listed views, and a view per expert of the text in its language: a translation or the original."""
    listed_names = {request.name for request in listed_requests}
    example_languages = list(languages)
    views = {name: view for name, view in text_views.items() if parse_view_name(name).base in listed_names}
    for expert in experts:
        text_view = text_views.get(expert.language) or ViewSpec(expert.language, SourceChain())
        original_languages = [tag for tag in example_languages if get_base_language(tag) == expert.language]
        views[expert.name] = replace(
            text_view,
            name=expert.name,
            source=SourceChain((*list_sources(text_view.source), OriginalSource(original_languages))),
            model_name=expert.name,
            languages={**text_view.languages, **dict.fromkeys(original_languages, expert.language)},
        )
    return views


def _read_oracle_translations(examples: pd.DataFrame, human_english: pd.DataFrame | None) -> ProvidedTranslations:
    non_english_rows = examples.index[examples["language"] != "en"]
    if human_english is None or not (non_english_rows.empty or non_english_rows.isin(human_english.index).any()):
        raise InputError(
            "--views oracle needs XNLI with its English rows, numbered like the other languages. "
            "Add those rows to --data.test, or remove oracle from --views."
        )
    return ProvidedTranslations("human English", "en", human_english)


def _warn_about_unused_files(paths: Iterable[File], views: Iterable[ViewSpec]) -> None:
    sources = filter(None, (view.find_source(ProvidedSource) for view in views))
    used_names = {name for source in sources for names in source.files.values() for name in names}
    for path in paths:
        if format_path(path.name) not in used_names:
            log.warning("%s supplies no view that --views or the aggregator needs for these examples.", path)
