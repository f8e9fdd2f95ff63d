"""Text columns backed by memory-mapped temporary files, so that a table can be larger than memory.

They are standard pandas `str` columns. Selecting rows with pandas copies their texts into memory; `take_rows` does not.
"""

import itertools
import mmap
import tempfile
import weakref
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from typing import IO

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from xnli_tta.errors import InputError

COPY_BATCH_SIZE = 20_000

_memory_maps: weakref.WeakSet[mmap.mmap] = weakref.WeakSet()


def get_text_bytes(texts: pa.LargeStringArray) -> tuple[np.ndarray, memoryview]:
    """Return the byte length of each text, and the UTF-8 bytes of all texts without copying them."""
    _, offset_buffer, data_buffer = texts.buffers()
    offsets = np.frombuffer(offset_buffer, np.int64, len(texts) + 1, 8 * texts.offset)
    return np.diff(offsets), memoryview(data_buffer or b"")[offsets[0] : offsets[-1]]


def convert_to_arrow(column: pd.Series) -> pa.LargeStringArray:
    texts = pa.array(column, pa.large_string())
    return texts.combine_chunks() if isinstance(texts, pa.ChunkedArray) else texts


class _ColumnWriter:
    """Build one contiguous Arrow array. `take` on a chunked array would first concatenate all chunks in memory."""

    def __init__(self, file: IO[bytes]) -> None:
        self.file = file
        self.lengths = [np.zeros(1, np.int32)]  # the leading zero becomes the first offset
        self.validity: list[np.ndarray] = []
        self.row_count = 0

    def append_texts(self, texts: pa.LargeStringArray) -> None:
        lengths, data = get_text_bytes(texts)
        try:
            self.file.write(data)
            self.file.flush()
        except OSError as error:
            raise InputError(
                f"Cannot write a temporary file in {tempfile.gettempdir()}: {error.strerror}. "
                "Free disk space there, or set TMPDIR to another directory."
            ) from error
        self.lengths.append(lengths.astype(np.int32))
        self.validity.append(pc.is_valid(texts).to_numpy(zero_copy_only=False))
        self.row_count += len(texts)

    def pad_with_nulls(self, row_count: int) -> None:
        if row_count > self.row_count:
            self.append_texts(pa.nulls(row_count - self.row_count, pa.large_string()))

    def map_column(self) -> pd.api.extensions.ExtensionArray:
        offsets = np.cumsum(np.concatenate(self.lengths), dtype=np.int64)
        validity = np.packbits(np.concatenate(self.validity), bitorder="little")
        data: mmap.mmap | bytes = b""
        if offsets[-1]:  # an empty file cannot be mapped
            data = mmap.mmap(self.file.fileno(), 0, access=mmap.ACCESS_READ)
            _memory_maps.add(data)
        buffers = [pa.py_buffer(buffer) for buffer in (validity, offsets, data)]
        return pd.array(pa.Array.from_buffers(pa.large_string(), self.row_count, buffers), dtype="str")


def concatenate_batches(batches: Iterable[pd.DataFrame], is_text: Callable[[str], bool]) -> pd.DataFrame:
    """Concatenate `batches`. If there are several, memory-map the columns that `is_text` selects."""
    remaining_batches = iter(batches)
    first_batches = list(itertools.islice(remaining_batches, 2))
    if len(first_batches) < 2:
        return first_batches[0] if first_batches else pd.DataFrame()
    writers: dict[str, _ColumnWriter] = {}
    column_names: dict[str, None] = {}
    non_text_batches = []
    row_count = 0
    with ExitStack() as exit_stack:
        for batch in itertools.chain(first_batches, remaining_batches):
            column_names |= dict.fromkeys(batch.columns)
            text_column_names = list(filter(is_text, batch.columns))
            for name in text_column_names:
                if not len(batch):
                    continue
                if name not in writers:
                    writers[name] = _ColumnWriter(exit_stack.enter_context(tempfile.TemporaryFile()))
                writers[name].pad_with_nulls(row_count)  # a JSONL batch may omit a column
                writers[name].append_texts(convert_to_arrow(batch[name]))
            non_text_batches.append(batch.drop(columns=text_column_names))
            row_count += len(batch)
        table = pd.concat(non_text_batches)
        for name, writer in writers.items():
            writer.pad_with_nulls(row_count)
            table[name] = writer.map_column()
    return table.reindex(columns=list(column_names))


def take_texts(table: pd.DataFrame, columns: Sequence[str], indices: np.ndarray) -> pa.Table:
    """Return `columns` of `table` at the row `indices`, which must not be empty."""
    start = indices.min()
    stop = indices.max() + 1
    arrays = {}
    for name in columns:
        # Slice first, so that the cost does not grow with the table size for a chunked or non-Arrow column.
        texts = pa.array(table[name].array[start:stop], pa.large_string(), from_pandas=True)
        arrays[name] = texts.take(indices - start)
    return pa.table(arrays)


def take_rows(table: pd.DataFrame, indices: np.ndarray, is_text: Callable[[str], bool]) -> pd.DataFrame:
    """Return `table.iloc[indices]`, memory-mapping the `is_text` columns if over COPY_BATCH_SIZE rows are copied."""
    if len(indices) <= COPY_BATCH_SIZE or np.array_equal(indices, np.arange(len(table))):
        return table.iloc[indices]
    starts = range(0, len(indices), COPY_BATCH_SIZE)
    return concatenate_batches((table.iloc[indices[start : start + COPY_BATCH_SIZE]] for start in starts), is_text)


def release_mapped_pages() -> None:
    """Remove the mapped texts from this process's resident set. They are paged in again when they are next read."""
    if hasattr(mmap, "MADV_DONTNEED"):
        for memory_map in list(_memory_maps):
            memory_map.madvise(mmap.MADV_DONTNEED)
