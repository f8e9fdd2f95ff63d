"""The view sources that read existing texts, and the chain that combines sources."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from xnli_tta.core.storage import compute_fingerprint
from xnli_tta.data.batches import ExampleBatch, hash_texts
from xnli_tta.data.stored import take_texts
from xnli_tta.views.protocol import ViewBatch, ViewSource, replace_rows


@dataclass(frozen=True)
class OriginalSource:
    """The example's own text, which an expert scores if the example is in its language."""

    languages: Sequence[str]
    is_deferred = False

    def describe_origins(self, language: str) -> list[str]:
        return ["the original"]

    def get_fingerprint(self, examples: ExampleBatch) -> str:
        return compute_fingerprint([examples.language in self.languages])

    def generate_views(self, examples: ExampleBatch, requested_mask: np.ndarray) -> ViewBatch:
        available_mask = np.full(len(examples), examples.language in self.languages)
        return ViewBatch.from_texts(examples.texts, available_mask, requested_mask)


@dataclass(frozen=True)
class ProvidedSource:
    """Translations from `--translations` files or from view columns."""

    texts: pd.DataFrame  # indexed by the rows of the examples, in ascending order
    files: Mapping[str, Sequence[str]]  # by example language
    is_deferred = False

    @property
    def languages(self) -> Collection[str]:
        return self.files.keys()

    def describe_origins(self, language: str) -> list[str]:
        return list(self.files[language])

    def get_fingerprint(self, examples: ExampleBatch) -> str:
        batch = self.generate_views(examples, np.ones(len(examples), bool))
        return compute_fingerprint([hash_texts(batch.texts), batch.available_mask.data])

    def generate_views(self, examples: ExampleBatch, requested_mask: np.ndarray) -> ViewBatch:
        if not len(self.texts):
            return ViewBatch.create_unavailable(examples)
        provided_rows = self.texts.index.to_numpy()
        text_indices = np.searchsorted(provided_rows, examples.row_indices).clip(max=len(provided_rows) - 1)
        available_mask = provided_rows[text_indices] == examples.row_indices
        texts = examples.texts
        if available_mask.any():
            provided_texts = take_texts(self.texts, texts.column_names, text_indices[available_mask])
            texts = replace_rows(texts, np.flatnonzero(available_mask), provided_texts)
        return ViewBatch.from_texts(texts, available_mask, requested_mask)


@dataclass(frozen=True)
class SourceChain:
    """A view source that reads each example's text from the first of `sources` in which it is available."""

    sources: tuple[ViewSource, ...] = ()

    @property
    def languages(self) -> Collection[str]:
        return dict.fromkeys(language for source in self.sources for language in source.languages).keys()

    @property
    def is_deferred(self) -> bool:
        return any(source.is_deferred for source in self.sources)

    def describe_origins(self, language: str) -> list[str]:
        return [origin for source in self._select_sources(language) for origin in source.describe_origins(language)]

    def get_fingerprint(self, examples: ExampleBatch) -> str:
        return compute_fingerprint(
            source.get_fingerprint(examples) for source in self._select_sources(examples.language)
        )

    def generate_views(self, examples: ExampleBatch, requested_mask: np.ndarray) -> ViewBatch:
        batch = ViewBatch.create_unavailable(examples)
        for source in self._select_sources(examples.language):
            fallback = source.generate_views(examples, requested_mask & ~batch.available_mask)
            batch = _merge_batches(batch, fallback)
        return batch

    def _select_sources(self, language: str) -> list[ViewSource]:
        return [source for source in self.sources if language in source.languages]


def list_sources(source: ViewSource) -> tuple[ViewSource, ...]:
    """Return the members of a `SourceChain`, or `(source,)` for any other source."""
    return source.sources if isinstance(source, SourceChain) else (source,)


def _merge_batches(primary: ViewBatch, fallback: ViewBatch) -> ViewBatch:
    """Merge `fallback`, which was requested only for the examples unavailable in `primary`, into `primary`."""
    if not primary.available_mask.any():
        return fallback
    texts = primary.texts
    if fallback.present_mask.any():
        indices = np.flatnonzero(fallback.present_mask)
        texts = replace_rows(texts, indices, fallback.texts.take(indices))
    return ViewBatch(
        texts,
        primary.present_mask | fallback.present_mask,
        primary.available_mask | fallback.available_mask,
        primary.rejected_mask | fallback.rejected_mask,
        primary.shortened_mask | fallback.shortened_mask,
        primary.faults | fallback.faults,
    )
