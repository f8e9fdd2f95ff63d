"""Construction of one requested view from provided translations, a translator or a user's function."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd

from xnli_tta.aggregate.scores import ORACLE
from xnli_tta.aggregate.view_names import parse_view_name
from xnli_tta.data.examples import is_text_column
from xnli_tta.data.languages import UNKNOWN_LANGUAGE
from xnli_tta.data.stored import take_rows
from xnli_tta.errors import InputError
from xnli_tta.translation.routes import NoRouteError
from xnli_tta.translation.translator import MIN_OUTAGE_SENTENCES, Translator
from xnli_tta.views.fitted import FittedViews
from xnli_tta.views.function_source import FunctionSource
from xnli_tta.views.names import ViewRequest
from xnli_tta.views.sources import ProvidedSource, SourceChain
from xnli_tta.views.spec import ViewCost, ViewSpec
from xnli_tta.views.translations import COLUMN_SOURCE, FILE_COLUMNS_HINT, ProvidedTranslations
from xnli_tta.views.translator_source import TranslatorSource

log = logging.getLogger(__name__)


def route_view(
    request: ViewRequest, languages: Iterable[str], translator: Translator | None, allow_missing: bool
) -> ViewSpec:
    """Return the view of examples in `languages`, without provided translations.

    If `allow_missing`, the view is unavailable for a language with no route, and `NoRouteError` is not raised.
    """
    if request.plugin:
        view_languages = {language: language for language in languages}
        source = FunctionSource(request.name, request.plugin, list(view_languages))
        return ViewSpec(request.name, source, languages=view_languages)
    view_languages = {}
    recipes = {}
    for language in languages:
        try:
            if language != UNKNOWN_LANGUAGE and (language_path := request.get_language_path(language)):
                view_languages[language] = language_path[-1]
                if translator:
                    recipes[language] = translator.build_recipe(language_path, request.hypotheses, request.rank)
        except NoRouteError:
            if not allow_missing:
                raise
            view_languages.setdefault(language, UNKNOWN_LANGUAGE)
    return ViewSpec(
        request.name,
        TranslatorSource(translator, recipes) if translator else SourceChain(),
        cost=ViewCost(translations=2 if request.round_trip else 1),
        languages=view_languages,
        is_oracle=request.name == ORACLE,
    )


@dataclass
class _Assignment:
    """The provided translations that are assigned to one view name."""

    covered_mask: np.ndarray  # [examples]
    files: dict[str, list[str]] = field(default_factory=dict)  # by example language
    tables: list[pd.DataFrame] = field(default_factory=list)

    def create_source(self) -> ProvidedSource:
        texts = pd.concat(self.tables) if self.tables else pd.DataFrame()
        if not texts.index.is_monotonic_increasing:
            texts = take_rows(texts, texts.index.argsort(), is_text_column)
        return ProvidedSource(texts, self.files)


@dataclass(frozen=True)
class ViewAssembler:
    """Distributes provided translations over the views of `examples`."""

    examples: pd.DataFrame
    duplicate_mask: np.ndarray  # the examples that have a duplicate
    expert_names: Sequence[str]
    fitted_views: FittedViews
    allow_missing: bool

    def assemble_views(
        self, request: ViewRequest, translations: Sequence[ProvidedTranslations], translator: Translator | None
    ) -> dict[str, ViewSpec]:
        """Return the requested view, and an alternative view for each additional source of the same rows."""
        base_view = self._route_base_view(request, translations)
        if request.plugin:
            self.fitted_views.warn_about_changed_function(request)
            return {request.name: base_view}
        alternative_names = [
            name for name in self.fitted_views.get_required_views(request.name) if name != request.name
        ]
        if not base_view.languages:
            return {name: ViewSpec(name, SourceChain()) for name in alternative_names}

        target_languages = set(base_view.languages.values())
        translations = [
            provided
            for provided in translations
            if provided.variant == request.variant and provided.language in target_languages
        ]
        sources = self._assign_translations(base_view, translations, match_by_source=bool(self.fitted_views.sources))
        if not self.fitted_views.sources and not all(name in sources for name in alternative_names):
            # The aggregator recorded no sources, but its view names contain the file names.
            sources = self._assign_translations(base_view, translations, match_by_source=True)
        sources = {name: source for name, source in sources.items() if not self.fitted_views.is_excluded(name)}
        has_texts = any(len(source.texts) for source in sources.values())
        self._report_rejections(translations, is_fatal=not translator and not has_texts)

        views = {name: _attach_source(base_view, name, source) for name, source in sources.items()}
        for name in alternative_names:
            if name not in views and self.fitted_views.applies_to(name, list(base_view.languages)):
                raise self._create_missing_source_error(name)
            views.setdefault(name, ViewSpec(name, SourceChain()))
        for name, source in sources.items():
            self.fitted_views.warn_about_new_sources(name, source.files)
        if request.name not in sources:
            return views
        provided_source = sources[request.name]
        if translator:
            uncovered_mask = ~self.examples.index.isin(provided_source.texts.index)
            translated_view = route_view(
                request, self.examples["language"][uncovered_mask].unique(), translator, self.allow_missing
            )
            views[request.name] = replace(base_view, source=SourceChain((provided_source, translated_view.source)))
        elif provided_source.texts.empty:
            self._require_rejected_translations(base_view, translations)
        return views

    def _route_base_view(self, request: ViewRequest, translations: Sequence[ProvidedTranslations]) -> ViewSpec:
        languages = list(self.examples["language"].unique())
        view = route_view(request, languages, None, self.allow_missing)
        has_columns = any(provided.source == COLUMN_SOURCE for provided in translations)
        if has_columns and request.name == request.language and UNKNOWN_LANGUAGE in languages:
            # A text in a view column needs no route.
            return replace(view, languages={**view.languages, UNKNOWN_LANGUAGE: request.language})
        return view

    def _assign_translations(
        self, base_view: ViewSpec, translations: Sequence[ProvidedTranslations], match_by_source: bool
    ) -> dict[str, ProvidedSource]:
        """Return the source of each view. Per language, disjoint sources are merged into one view."""
        language_indices, languages = pd.factorize(self.examples["language"])
        assignments = {base_view.name: _Assignment(np.zeros(len(self.examples), bool))}
        for provided in translations:
            text_masks: dict[str, np.ndarray] = {}  # by view name, over the rows of `provided.texts`
            example_indices = self.examples.index.get_indexer(provided.texts.index)
            for language_index, language in enumerate(languages):
                text_indices = np.flatnonzero(language_indices[example_indices] == language_index)
                if not len(text_indices) or base_view.languages.get(language) != provided.language:
                    continue
                row_indices = example_indices[text_indices]
                candidate_names = self._list_candidate_names(
                    base_view.name, provided, language, translations, match_by_source
                )
                name = next(
                    (name for name in candidate_names if self._accepts_rows(assignments.get(name), row_indices)), None
                )
                if name is None:
                    continue
                assignment = assignments.setdefault(name, _Assignment(np.zeros(len(self.examples), bool)))
                text_mask = text_masks.setdefault(name, np.zeros(len(provided.texts), bool))
                text_mask[text_indices[~assignment.covered_mask[row_indices]]] = True
                assignment.files.setdefault(language, []).append(provided.source)
                assignment.covered_mask[row_indices] = True
            for name, text_mask in text_masks.items():
                assignments[name].tables.append(take_rows(provided.texts, np.flatnonzero(text_mask), is_text_column))
        # The order of the views must not depend on the order of the files.
        ordered_names = dict.fromkeys([*self.fitted_views.names, *assignments])
        return {name: assignments[name].create_source() for name in ordered_names if name in assignments}

    def _accepts_rows(self, assignment: _Assignment | None, row_indices: np.ndarray) -> bool:
        """Return True if some of `row_indices` are not in `assignment`, and the others are duplicated examples."""
        if assignment is None:
            return True
        covered_mask = assignment.covered_mask[row_indices]
        return bool(not covered_mask.all() and self.duplicate_mask[row_indices][covered_mask].all())

    def _list_candidate_names(
        self,
        base_name: str,
        provided: ProvidedTranslations,
        language: str,
        translations: Sequence[ProvidedTranslations],
        match_by_source: bool,
    ) -> list[str]:
        """Return the views that `provided` may supply for examples in `language`, in order of preference."""
        preferred_names = [base_name]
        if match_by_source and self.fitted_views.get_required_views(base_name):
            preferred_names = self.fitted_views.match_translations(base_name, provided, language, translations)
        if not preferred_names:
            return []
        alternative_names = _list_alternative_names(base_name, provided.stem, len(translations))
        if any(name in self.expert_names for name in alternative_names):  # as for a file named expert.csv
            alternative_names = _list_alternative_names(base_name, provided.source, len(translations))
        return [*preferred_names, *alternative_names]

    def _report_rejections(self, translations: Sequence[ProvidedTranslations], is_fatal: bool) -> None:
        """Log the rejected rows. If `is_fatal`, raise, unless `allow_missing` and under `MIN_OUTAGE_SENTENCES`."""
        for provided in translations:
            if not provided.rejections.counts:
                continue
            location = f"The _{provided.language} columns" if provided.source == COLUMN_SOURCE else provided.source
            summary = f"{location}: {provided.rejections.format_summary()}."
            if is_fatal and (not self.allow_missing or provided.rejections.counts.total() >= MIN_OUTAGE_SENTENCES):
                raise InputError(f"{summary} No example has the view. Translate them again, or add --translator.")
            log.warning("%s They are not used.", summary)

    def _require_rejected_translations(self, view: ViewSpec, translations: Sequence[ProvidedTranslations]) -> None:
        """Raise for a `view` without texts, unless the cause is that screening rejected all rows of a source."""
        if any(provided.rejections.counts and provided.texts.empty for provided in translations):
            return
        if translations and view.name in self.fitted_views.sources:
            raise self._create_missing_source_error(view.name)
        raise InputError(
            f"No translation provides the view {view.name} of {', '.join(view.languages)}. Add --translator marian "
            f"to generate it, or pass a file with --translations, whose columns are: {FILE_COLUMNS_HINT}."
        )

    def _create_missing_source_error(self, name: str) -> InputError:
        return InputError(
            f"The aggregator needs the view {name}, which it was fitted on from "
            f"{self.fitted_views.describe_sources(name)}. "
            "Pass that translator's file, under that name, with --translations."
        )


def _attach_source(base_view: ViewSpec, name: str, source: ProvidedSource) -> ViewSpec:
    """Return `base_view`, or its alternative `name`, which applies only to the languages of `source`."""
    if name == base_view.name:
        return replace(base_view, source=source)
    languages = {language: base_view.languages[language] for language in source.languages}
    return ViewSpec(name, source, cost=base_view.cost, languages=languages)


def _list_alternative_names(base_name: str, qualifier: str, source_count: int) -> list[str]:
    qualifiers = [qualifier, *(f"{qualifier}-{number}" for number in range(2, source_count))]
    return [str(parse_view_name(base_name)._replace(qualifier=qualifier)) for qualifier in qualifiers]
