"""The examples and views that `tta-test`'s flags request. Imports no torch, so invalid input is rejected early."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd

from xnli_tta.aggregate.scores import ORACLE, ORIGINAL
from xnli_tta.core.storage import compute_fingerprint
from xnli_tta.data.archives import OFFICIAL_XNLI, find_official_translations
from xnli_tta.data.batches import ExampleBatch, split_into_batches
from xnli_tta.data.columns import get_text_columns
from xnli_tta.data.examples import compute_table_fingerprint, filter_rows, require_labels
from xnli_tta.data.formats.rows import File
from xnli_tta.data.labels import conform_labels, get_class_key
from xnli_tta.data.messages import format_values
from xnli_tta.data.sources import SAMPLE_DIRECTORY, Source
from xnli_tta.errors import InputError
from xnli_tta.inference.config import InferenceConfig
from xnli_tta.inference.evaluation_splits import SPLITS, find_leaked_validation_rows, read_splits
from xnli_tta.options import CommaList, TtaData, split_list
from xnli_tta.translation.plan import TranslationPlan
from xnli_tta.views.oracle import find_parallel_english, is_human_english
from xnli_tta.views.planning import PLANNING_BATCH_SIZE, plan_views
from xnli_tta.views.sources import ProvidedSource
from xnli_tta.views.spec import MAIN_MODEL, ViewSpec
from xnli_tta.views.translator_source import TranslatorSource

SAMPLE_NOTE = (
    "This shows the workflow, not a result: the sample is tiny, and its texts, translations and labels are "
    "model-written and model-labelled."
)
LABEL_HINT = (
    "These are the checkpoint's classes. Rename them in order with --checkpoint_labels, where a repeated name merges "
    "classes, or name the data's integers with --data.labels."
)


@dataclass(frozen=True)
class EvaluationInputs:
    config: InferenceConfig
    sources: dict[str, Source]  # by split
    examples: pd.DataFrame  # with `split` and `seen` columns
    views: dict[str, ViewSpec]
    plan: TranslationPlan | None
    has_detected_languages: bool  # the test examples' languages were detected from their text
    notes: list[str]

    def compute_content_fingerprints(self, expert_fingerprints: Mapping[str, str]) -> dict[str, str]:
        """Return a fingerprint per split, language and view. `expert_fingerprints` is indexed by model name."""
        model_fingerprints = {MAIN_MODEL: "", **expert_fingerprints}
        batch_fingerprints: defaultdict[str, list[str]] = defaultdict(list)
        columns = ["id", "group", "label", *get_text_columns(self.examples.columns)]
        for split, language, _, indices in split_into_batches(self.examples, PLANNING_BATCH_SIZE):
            table_fingerprint = compute_table_fingerprint(self.examples.iloc[indices][columns])
            batch_fingerprints[f"{split} {language} {ORIGINAL}"].append(table_fingerprint)
            batch = ExampleBatch.from_table(self.examples, indices, language)
            for name, view in self.views.items():
                if fingerprint := view.compute_content_fingerprint(batch, model_fingerprints[view.model_name]):
                    batch_fingerprints[f"{split} {language} {name}"].append(fingerprint)
        return {key: compute_fingerprint(fingerprints) for key, fingerprints in batch_fingerprints.items()}


def read_evaluation_inputs(
    data: TtaData,
    config: InferenceConfig,
    translations: CommaList | None = None,
    allow_unlabelled_validation: bool = False,
) -> EvaluationInputs:
    sources = _parse_sources(data, has_aggregator=config.saved_aggregator is not None)
    classes = config.checkpoint.classes
    notes = [SAMPLE_NOTE] if Path(sources["test"].name).parent == SAMPLE_DIRECTORY else []
    notes += _check_label_order(split_list(data.labels), classes)
    labelled_splits = ("test",) if allow_unlabelled_validation else SPLITS
    loaded_splits = read_splits(sources, data, config.provenance, classes, labelled_splits)
    notes += loaded_splits.notes
    examples = loaded_splits.examples
    config.require_input_kind(get_text_columns(examples.columns))
    sources = {split: source for split, source in sources.items() if (examples["split"] == split).any()}
    if classes:
        examples["label"] = conform_labels(examples["label"], classes, "The data", LABEL_HINT, allow_extra=True)
    for split in sources.keys() & labelled_splits:  # `conform_labels` has converted -1 to a missing label
        require_labels(examples.loc[examples["split"] == split, ["label"]], str(sources[split]))

    files: Sequence[File | str] = split_list(translations) or _find_default_files(data, config, sources, examples)
    config = config.choose_translator(examples, files)
    human_english = find_parallel_english(examples, loaded_splits.english_examples)
    views = config.create_views(examples, files, human_english, allow_missing=loaded_splits.has_detected_languages)
    test_english_texts = human_english[(examples["split"] == "test")[human_english.index]]

    if "validation" in sources:
        leaked_mask = find_leaked_validation_rows(examples)
        if leaked_count := leaked_mask.sum():
            notes.append(
                f"{leaked_count:,} validation examples share their first text with a test example, and are excluded."
            )
            examples = filter_rows(examples, ~leaked_mask)
    for name, view in views.items():
        provided_source = view.find_source(ProvidedSource)
        if name == ORACLE or provided_source is None or provided_source.texts.empty:
            continue
        if view.find_source(TranslatorSource) is None:
            _require_view_in_every_split(name, provided_source.texts.index, examples, sources)
        if is_human_english(provided_source.texts, test_english_texts, examples["language"]):
            views[name] = replace(view, is_oracle=True)
            notes.append(f"The view {name} is the data's own human English, not a translation of the examples.")
    plan = plan_views(examples, views)
    return EvaluationInputs(config, sources, examples, views, plan, loaded_splits.has_detected_languages, notes)


def _parse_sources(data: TtaData, has_aggregator: bool) -> dict[str, Source]:
    sources = {"test": Source.parse(data.test or OFFICIAL_XNLI, "test")}
    if data.validation and has_aggregator:
        raise InputError(
            "--aggregator names a fitted aggregator, so --data.validation would be unused. Omit one of the two flags."
        )
    if data.validation or not (data.test or has_aggregator):
        sources["validation"] = Source.parse(data.validation or OFFICIAL_XNLI, "validation")
    return sources


def _find_default_files(
    data: TtaData, config: InferenceConfig, sources: Mapping[str, Source], examples: pd.DataFrame
) -> list[File]:
    """Return XNLI's released English translations, if they are the only translations that the views require."""
    translated_names = {request.name for request in config.source_views if request.plugin is None} - {ORACLE}
    has_translator = config.translator not in (None, "none") or config.mt.routes
    if translated_names != {"en"} or has_translator or (examples["language"] == "en").all():
        return []
    official_splits = [source.split for source in sources.values() if source.name == OFFICIAL_XNLI and source.split]
    return [find_official_translations(data.archives, split) for split in official_splits]


def _check_label_order(label_names: Sequence[str], classes: Sequence[str]) -> list[str]:
    """Return a note if `--data.labels` lists the checkpoint's classes in a different order than `classes`."""
    label_keys = list(map(get_class_key, label_names))
    class_keys = list(map(get_class_key, classes))
    if label_keys == class_keys or sorted(label_keys) != sorted(class_keys):
        return []
    if all(name.removeprefix("-").isdecimal() for name in label_names):
        if label_names == sorted(label_names, key=int) or "-1" in label_names:
            return []
        raise InputError(
            f"--data.labels {format_values(label_names)} would have no effect: an integer label is its own class name, "
            f"and the checkpoint's classes are {format_values(classes)}. To renumber them, use --checkpoint_labels."
        )
    mapping = format_values(f"{index} as {name}" for index, name in enumerate(label_names))
    return [
        f"--data.labels reads the data's integers in another order than the checkpoint's ({format_values(classes)}): "
        f"{mapping}. If the data is numbered as the checkpoint is, list the classes in the checkpoint's order."
    ]


def _require_view_in_every_split(
    name: str, provided_rows: pd.Index, examples: pd.DataFrame, sources: Mapping[str, Source]
) -> None:
    """Raise InputError if a language has the view `name` in the test split only, as its fitted weight would be 0."""
    provided_mask = np.isin(examples.index, provided_rows)
    test_mask = (examples["split"] == "test").to_numpy()
    languages = examples["language"]
    test_languages = set(languages[test_mask & provided_mask].unique())
    if not test_languages:
        raise InputError(f"No example of {sources['test']} has the view {name}. Add its --translations.")
    uncovered_languages = set(languages[~test_mask].unique()) - set(languages[~test_mask & provided_mask].unique())
    if missing_languages := sorted(test_languages & uncovered_languages):
        raise InputError(
            f"No {', '.join(missing_languages)} example of {sources['validation']} has the view {name}. "
            f"Add its --translations, or cross-fit with --data.test {sources['test']} alone."
        )
