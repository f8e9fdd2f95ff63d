"""The contract between a source of texts and the inference pipeline."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
import pyarrow as pa

from xnli_tta.data.batches import ExampleBatch


@dataclass(frozen=True)
class ViewBatch:
    """One view's texts for an `ExampleBatch`. Each mask is [examples]."""

    texts: pa.Table  # a row per example, which is meaningful only where `present_mask` is True
    present_mask: np.ndarray  # the text was requested and can be scored
    available_mask: np.ndarray  # the view has a source for the example, whether or not it was requested
    rejected_mask: np.ndarray  # the generated text failed its checks
    shortened_mask: np.ndarray  # only a prefix of the example was translated
    faults: dict[int, str] = field(default_factory=dict)  # the rejected sentences as JSON, by index in the batch

    @classmethod
    def from_texts(cls, texts: pa.Table, available_mask: np.ndarray, requested_mask: np.ndarray) -> ViewBatch:
        rejected_mask = np.zeros(len(texts), bool)
        shortened_mask = np.zeros(len(texts), bool)
        return cls(texts, available_mask & requested_mask, available_mask, rejected_mask, shortened_mask)

    @classmethod
    def create_unavailable(cls, examples: ExampleBatch) -> ViewBatch:
        empty_mask = np.zeros(len(examples), bool)
        return cls.from_texts(examples.texts, empty_mask, empty_mask)


class ViewSource(Protocol):
    @property
    def languages(self) -> Collection[str]:
        """Return the example languages for which the source has texts."""

    @property
    def is_deferred(self) -> bool:
        """Return True if texts are computed lazily in the main scoring thread, or False if any thread may read them."""

    def describe_origins(self, language: str) -> list[str]:
        """Return the names of the files, models or functions that supply `language`, one of `languages`."""

    def get_fingerprint(self, examples: ExampleBatch) -> str:
        """Return a hash of all inputs other than `examples` that determine the texts, without generating them."""

    def generate_views(self, examples: ExampleBatch, requested_mask: np.ndarray) -> ViewBatch:
        """Return the texts of `examples`. A deferred source computes only the rows in `requested_mask`."""


def replace_rows(texts: pa.Table, indices: np.ndarray, replacements: pa.Table) -> pa.Table:
    """Return `texts` with `replacements` at the ascending `indices`."""
    if len(indices) == len(texts):
        return replacements
    source_indices = np.arange(len(texts))
    source_indices[indices] = len(texts) + np.arange(len(indices))
    return pa.concat_tables([texts, replacements]).take(source_indices)
