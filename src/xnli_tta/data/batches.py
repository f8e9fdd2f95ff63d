"""Columnar batches of examples."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pyarrow as pa

from xnli_tta.core.storage import compute_fingerprint
from xnli_tta.data.columns import PAIR_COLUMNS, SINGLE_COLUMNS, get_text_columns
from xnli_tta.data.stored import get_text_bytes, release_mapped_pages, take_texts
from xnli_tta.data.text import Text

MIN_BATCH_SIZE = 512
MAX_CPU_BATCH_SIZE = 2048  # larger batches use more memory with little gain in throughput
MAX_BATCH_SIZE = 8192
TARGET_BATCH_COUNT = 64  # per split and language


@dataclass(frozen=True)
class ExampleBatch:
    """Examples in one language."""

    row_indices: np.ndarray  # [examples]; index labels of the example table
    language: str
    texts: pa.Table  # one or two large_string columns

    @classmethod
    def from_table(cls, examples: pd.DataFrame, indices: np.ndarray, language: str) -> ExampleBatch:
        """Read the examples at the positions `indices`."""
        texts = take_texts(examples, get_text_columns(examples.columns), indices)
        return cls(examples.index[indices].to_numpy(), language, texts)

    def __len__(self) -> int:
        return len(self.row_indices)


def build_text_table(texts: Sequence[Text]) -> pa.Table:
    """Convert a non-empty sequence of single texts or of pairs."""
    columns = [pa.array(column, pa.large_string()) for column in zip(*texts, strict=True)]
    return pa.table(columns, names=list(PAIR_COLUMNS if len(columns) == len(PAIR_COLUMNS) else SINGLE_COLUMNS))


def list_texts(texts: pa.Table) -> list[Text]:
    return list(zip(*(column.to_pylist() for column in texts.columns), strict=True))


def hash_texts(texts: pa.Table) -> str:
    buffers = []
    for column in texts.columns:
        lengths, text_bytes = get_text_bytes(column.combine_chunks())
        buffers += [lengths.data, text_bytes]
    return compute_fingerprint(buffers)


def deduplicate_texts(texts: pa.Table) -> tuple[pa.Table, np.ndarray]:
    """Return the distinct rows in order of first occurrence, and the index among them of each row of `texts`."""
    keys = np.zeros(len(texts), np.int64)
    if len(texts) == 1:  # fast path for a single-example request
        return texts, keys
    for column in texts.columns:
        keys = keys * len(texts) + column.combine_chunks().dictionary_encode().indices.to_numpy()
    inverse_indices, distinct_keys = pd.factorize(keys)
    if len(distinct_keys) == len(texts):
        return texts, inverse_indices
    _, first_indices = np.unique(inverse_indices, return_index=True)
    return texts.take(first_indices), inverse_indices


def choose_batch_size(example_count: int) -> int:
    """Return a CPU batch size that balances resumption granularity against per-batch overhead."""
    batch_size = MIN_BATCH_SIZE * math.ceil(example_count / (MIN_BATCH_SIZE * TARGET_BATCH_COUNT))
    return min(batch_size, MAX_CPU_BATCH_SIZE)


def split_into_batches(examples: pd.DataFrame, batch_size: int | None) -> Iterator[tuple[str, str, int, np.ndarray]]:
    """Yield each batch's split, language, index within both, and positions in `examples`.

    A batch has one language, so adding a language leaves the other batches unchanged. Validation batches come first,
    as an adaptive run fits on them. Without `batch_size`, `choose_batch_size` sets it per split and language.
    """
    splits = examples["split"].astype("category").array
    languages = examples["language"].astype("category").array
    for split_code, split in reversed(list(enumerate(splits.categories))):
        for language_code, language in enumerate(languages.categories):
            indices = np.flatnonzero((splits.codes == split_code) & (languages.codes == language_code))
            if not len(indices):
                continue
            resolved_batch_size = batch_size or choose_batch_size(len(indices))
            for batch_index, start in enumerate(range(0, len(indices), resolved_batch_size)):
                yield split, language, batch_index, indices[start : start + resolved_batch_size].astype(np.int32)
                release_mapped_pages()
