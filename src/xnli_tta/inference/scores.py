"""The scores of every view for one batch of examples."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from xnli_tta.aggregate.scores import ViewLogProbabilities
from xnli_tta.translation.fault_log import FaultLog
from xnli_tta.views.protocol import ViewBatch

MASK_NAMES = (
    "present_mask",
    "available_mask",
    "rejected_mask",
    "shortened_mask",
    "truncated_mask",
    "int8_mask",
    "exact_mask",
)


@dataclass(frozen=True)
class ScoreBatch:
    """The logits and [views, examples] masks of one batch. The first four masks are copied from `ViewBatch`."""

    view_names: list[str]  # the original first
    logits: np.ndarray  # [views, examples, classes]; meaningful only where `present_mask` is True
    present_mask: np.ndarray
    available_mask: np.ndarray
    rejected_mask: np.ndarray
    shortened_mask: np.ndarray
    truncated_mask: np.ndarray  # the tokenizer truncated the text
    int8_mask: np.ndarray
    exact_mask: np.ndarray  # rescored in full precision, as the example's combined margin was low
    texts: dict[int, pa.Table] = field(default_factory=dict)  # by view index, for the views that were generated
    faults: dict[tuple[int, int], str] = field(default_factory=dict)  # JSON, by view index and example index

    @classmethod
    def allocate(cls, view_names: Sequence[str], example_count: int, class_count: int) -> ScoreBatch:
        shape = (len(view_names), example_count)
        masks = {name: np.zeros(shape, bool) for name in MASK_NAMES}
        return cls(list(view_names), np.zeros((*shape, class_count), np.float32), texts={}, faults={}, **masks)

    def __len__(self) -> int:
        return self.logits.shape[1]

    def add_view(self, view_index: int, view_batch: ViewBatch) -> None:
        self.texts[view_index] = view_batch.texts
        self.present_mask[view_index] = view_batch.present_mask
        self.available_mask[view_index] = view_batch.available_mask
        self.rejected_mask[view_index] = view_batch.rejected_mask
        self.shortened_mask[view_index] = view_batch.shortened_mask
        self.faults.update({(view_index, index): faults for index, faults in view_batch.faults.items()})

    def update_view_scores(self, view_scores: ViewLogProbabilities) -> ViewLogProbabilities:
        """Write the present scores into `view_scores` as log-probabilities, and return it."""
        view_indices, example_indices = np.nonzero(self.present_mask)
        view_scores.add_logits(view_indices, example_indices, self.logits[view_indices, example_indices])
        return view_scores

    def create_view_scores(self) -> ViewLogProbabilities:
        return self.update_view_scores(ViewLogProbabilities.allocate(self.view_names, self.logits.shape[2], len(self)))

    def record_faults(self, language: str, faults: FaultLog) -> None:
        """Add the invalid and the shortened translations to `faults`, in the order of the examples."""
        cells = set(self.faults)
        cells.update((view_index, index) for view_index, index in np.argwhere(self.shortened_mask).tolist())
        for cell in sorted(cells, key=lambda cell: cell[::-1]):
            is_shortened = bool(self.shortened_mask[cell])
            is_rejected = bool(self.rejected_mask[cell])
            faults.add_faults(self.view_names[cell[0]], language, self.faults.get(cell, ""), is_shortened, is_rejected)


class ScoredChunk(NamedTuple):
    language: str
    indices: np.ndarray  # row indices in the example table
    scores: ScoreBatch
