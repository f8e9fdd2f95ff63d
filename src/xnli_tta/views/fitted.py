"""Matching of provided translations to a saved aggregator's views by source, not by --translations order."""

import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from xnli_tta.aggregate.view_names import parse_view_name
from xnli_tta.errors import InputError
from xnli_tta.views.function_source import describe_function
from xnli_tta.views.names import ViewRequest
from xnli_tta.views.translations import COLUMN_SOURCE, ProvidedTranslations, get_source_stem

log = logging.getLogger(__name__)

SourcesByLanguage = Mapping[str, Sequence[str]]


@dataclass(frozen=True)
class FittedViews:
    """The views that an aggregator needs, and the sources of all views in the run that fitted it.

    `sources` is indexed by view name, then by example language. It is empty if the aggregator did not record it.
    """

    names: Sequence[str] = ()
    sources: Mapping[str, SourcesByLanguage] = field(default_factory=dict)

    def get_required_views(self, base_name: str) -> list[str]:
        """Return the required views among `base_name` and its alternatives, such as en and en@deepl."""
        return [name for name in self.names if parse_view_name(name).base == base_name]

    def is_excluded(self, name: str) -> bool:
        """Return True if the aggregator uses only alternatives of this view, as after `aggregate --views`."""
        base_name = parse_view_name(name).base
        required_names = self.get_required_views(base_name)
        return bool(required_names) and name not in required_names and (name == base_name or name in self.sources)

    def applies_to(self, name: str, languages: Sequence[str]) -> bool:
        if name not in self.sources:
            return True
        return any(language in self.sources[name] for language in languages)

    def describe_sources(self, name: str) -> str:
        return " or ".join(_list_source_names(self.sources.get(name, {}))) or parse_view_name(name).qualifier

    def match_translations(
        self,
        base_name: str,
        provided: ProvidedTranslations,
        language: str,
        translations: Sequence[ProvidedTranslations],
    ) -> list[str]:
        """Return the views that `provided`, one of `translations`, may supply in `language`, preferred first."""
        recorded_sources = {
            name: sources for name, sources in self.sources.items() if parse_view_name(name).base == base_name
        }
        if not recorded_sources:
            qualifier_pattern = re.compile(rf"{re.escape(provided.stem)}(-\d+)?")
            required_names = self.get_required_views(base_name)
            names = [name for name in required_names if qualifier_pattern.fullmatch(parse_view_name(name).qualifier)]
            return names or [base_name]

        stems = {name: _get_stems(sources.get(language, ())) for name, sources in recorded_sources.items()}
        if not any(stems.values()):  # the run had no examples in this language
            stems = {name: _get_stems(_list_source_names(sources)) for name, sources in recorded_sources.items()}
        if matching_names := [name for name in stems if provided.stem in stems[name]]:
            # Files with identical names are matched by order, unless some are omitted.
            if sum(translation.stem == provided.stem for translation in translations) < len(matching_names):
                matching_names.sort(key=self.is_excluded)
            return matching_names
        if [name for name in stems if stems[name]] in ([], [base_name]):
            return [base_name]  # with a single translator, a file of new rows may have any name
        if provided.source == COLUMN_SOURCE:
            return []
        expected_sources = ", ".join(
            f"{self.describe_sources(name)} for {name}" for name in self.get_required_views(base_name)
        )
        raise InputError(
            f"--translations: {provided.source} is not a source of the aggregator, whose run compared several "
            f"translators and identifies each by file name: {expected_sources}. If {provided.source} is by one "
            "of them, rename it accordingly. Otherwise run tta-test with it to fit another aggregator."
        )

    def warn_about_new_sources(self, name: str, files: SourcesByLanguage) -> None:
        """Log the files of a view whose translator cannot be verified, as the run did not record their names."""
        if name not in self.sources:
            return
        recorded_stems = _get_stems(_list_source_names(self.sources[name]))
        new_sources = [source for source in _list_source_names(files) if get_source_stem(source) not in recorded_stems]
        if new_sources:
            log.warning(
                "The aggregator's view %s was fitted on %s, and now comes from %s. If that is by another translator, "
                "run tta-test with it to fit another aggregator.",
                name,
                self.describe_sources(name),
                ", ".join(sorted(new_sources)),
            )

    def warn_about_changed_function(self, request: ViewRequest) -> None:
        """Warn if the function of `request` differs in reference or code from that of the fitted view."""
        if request.plugin is None or request.name not in self.sources:
            return
        description = describe_function(request.plugin)
        if description not in _list_source_names(self.sources[request.name]):
            log.warning(
                "The aggregator's view %s was fitted on %s, and now comes from %s. If the function's results have "
                "changed, run tta-test with it to fit another aggregator.",
                request.name,
                self.describe_sources(request.name),
                description,
            )


def _list_source_names(sources: SourcesByLanguage) -> list[str]:
    return list(dict.fromkeys(name for names in sources.values() for name in names))


def _get_stems(source_names: Sequence[str]) -> set[str]:
    return set(map(get_source_stem, source_names))
