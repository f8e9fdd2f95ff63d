"""Packed token sequences, and their division into batches."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch

# input_ids, attention_mask and optionally token_type_ids, each [batch, length]. `Tokens.pack_rows` adds two more keys.
Inputs = dict[str, torch.Tensor]


@dataclass(frozen=True)
class Tokens:
    """Token sequences, concatenated."""

    columns: dict[str, np.ndarray]  # each [tokens]
    starts: np.ndarray  # [texts]
    lengths: np.ndarray  # [texts]
    truncated_mask: np.ndarray  # [texts], True where the text was truncated
    pad_id: int

    def __len__(self) -> int:
        return len(self.lengths)

    def pad_rows(self, row_indices: np.ndarray) -> Inputs:
        """Return the rows at `row_indices`, right-padded to their maximum length."""
        offsets = np.arange(self.lengths[row_indices].max())
        mask = offsets < self.lengths[row_indices, None]
        positions = (self.starts[row_indices, None] + offsets) * mask
        padded_columns = {
            name: np.where(mask, values[positions], self.pad_id if name == "input_ids" else 0)
            for name, values in self.columns.items()
        }
        padded_columns["attention_mask"] = mask
        return {name: torch.from_numpy(values.astype(np.int64)) for name, values in padded_columns.items()}

    def pack_rows(self, row_indices: np.ndarray) -> Inputs:
        """Return `pad_rows(row_indices)` with precomputed variable-length attention indices, avoiding a GPU sync.

        `token_indices` [tokens] are the flat indices of non-padding tokens; `offsets` [batch + 1] are the row bounds.
        """
        inputs = self.pad_rows(row_indices)
        inputs["token_indices"] = torch.from_numpy(np.flatnonzero(inputs["attention_mask"].numpy()))
        inputs["offsets"] = torch.from_numpy(np.cumsum([0, *self.lengths[row_indices].tolist()], dtype=np.int32))
        return inputs

    def select_rows(self, row_indices: np.ndarray) -> Tokens:
        return replace(
            self,
            starts=self.starts[row_indices],
            lengths=self.lengths[row_indices],
            truncated_mask=self.truncated_mask[row_indices],
        )

    def iterate_batches(
        self, token_budget: int, packed: bool = False, allow_padding: bool = True
    ) -> Iterator[np.ndarray]:
        """Yield row indices in batches of at most `token_budget` tokens, longest first so memory peaks early.

        If `packed`, `token_budget` excludes padding. If `allow_padding` is False, a batch's rows have equal lengths.
        """
        max_padding = token_budget // (2 if packed else 8) if allow_padding else 0
        order = np.argsort(-self.lengths, kind="stable")
        start = 0
        while start < len(order):
            row_indices = order[start : start + token_budget]
            token_counts = np.cumsum(self.lengths[row_indices])
            padding_counts = np.cumsum(self.lengths[row_indices[0]] - self.lengths[row_indices])
            costs = token_counts if packed else token_counts + padding_counts
            row_count = max(1, int(np.count_nonzero((costs <= token_budget) & (padding_counts <= max_padding))))
            yield row_indices[:row_count]
            start += row_count
