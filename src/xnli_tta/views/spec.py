"""One view of the examples: the source of its texts, the model that scores them, and its cost."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from xnli_tta.aggregate.scores import ViewInfo
from xnli_tta.aggregate.view_names import parse_view_name
from xnli_tta.core.storage import compute_fingerprint
from xnli_tta.data.batches import ExampleBatch, list_texts
from xnli_tta.views.protocol import ViewBatch, ViewSource
from xnli_tta.views.sources import OriginalSource, SourceChain, list_sources
from xnli_tta.views.translator_source import TranslatorSource

MAIN_MODEL = ""  # an expert's model name is the name of its view


@dataclass(frozen=True)
class ViewCost:
    passes: float = 1.0  # forward passes of the main model per scored text
    translations: int = 1  # translations per generated text; a call of a user's function counts as 1


@dataclass(frozen=True)
class ViewSpec:
    """A view's definition. `languages` maps each applicable example language to the language of the view's text."""

    name: str
    source: ViewSource
    model_name: str = MAIN_MODEL
    cost: ViewCost = field(default_factory=ViewCost)
    languages: Mapping[str, str] = field(default_factory=dict)
    is_oracle: bool = False

    @property
    def text_name(self) -> str:
        """Return the name of the view that provides the texts, such as `en` for the expert view `en@expert`."""
        return self.name if self.model_name == MAIN_MODEL else parse_view_name(self.name).base

    def find_source[Source](self, source_type: type[Source]) -> Source | None:
        """Return `source` or the member of its chain that is a `source_type`."""
        return next((source for source in list_sources(self.source) if isinstance(source, source_type)), None)

    def is_deferred(self, language: str) -> bool:
        """Return True if generating texts for `language` may call a translator or a user's function."""
        return self._find_deferred_source(language) is not None

    def lacks_route(self, language: str) -> bool:
        """Return True if the view has a `TranslatorSource` with no recipe for `language`."""
        translator_source = self.find_source(TranslatorSource)
        if translator_source is None:
            return False
        return language not in translator_source.languages and not self._is_original(language)

    def list_unrouted_languages(self) -> list[str]:
        return [language for language in self.languages if language not in self.source.languages]

    def get_info(self) -> ViewInfo:
        languages = self.source.languages
        return ViewInfo(
            languages=dict(self.languages),
            sources={language: self.source.describe_origins(language) for language in languages},
            oracle=self.is_oracle,
            text=self.text_name,
            translations={
                language: 0 if self._is_original(language) else self.cost.translations for language in languages
            },
            passes=self.cost.passes,
        )

    def read_stored_views(self, examples: ExampleBatch) -> ViewBatch:
        """Return the texts that exist without calling a translator or a user's function."""
        stored_sources = tuple(source for source in list_sources(self.source) if not source.is_deferred)
        return SourceChain(stored_sources).generate_views(examples, np.ones(len(examples), bool))

    def compute_content_fingerprint(self, examples: ExampleBatch, model_fingerprint: str) -> str | None:
        """Return the run.json fingerprint of the scoring inputs of `examples`, or None if no example has the view.

        `model_fingerprint` is empty for the main model. No text is generated.
        """
        stored_batch = self.read_stored_views(examples)
        inputs = [
            (*text, model_fingerprint, "") for text in list_texts(stored_batch.texts.filter(stored_batch.present_mask))
        ]
        if deferred_source := self._find_deferred_source(examples.language):
            source_fingerprint = deferred_source.get_fingerprint(examples)
            source_texts = list_texts(examples.texts.filter(~stored_batch.present_mask))
            inputs += [(*text, model_fingerprint, source_fingerprint) for text in source_texts]
        if not inputs:
            return None
        return compute_fingerprint(compute_fingerprint([row_input]) for row_input in inputs)

    def _find_deferred_source(self, language: str) -> ViewSource | None:
        for source in list_sources(self.source):
            if source.is_deferred and language in source.languages:
                return source
        return None

    def _is_original(self, language: str) -> bool:
        original_source = self.find_source(OriginalSource)
        return original_source is not None and language in original_source.languages
