"""Part files: the `ScoreBatch` of one batch of examples, from which an interrupted job resumes.

A part is a Parquet file with a row per view and example. Its metadata contains a checksum of all its other bytes, as
Parquet's own page checksums cover neither the page headers nor the footer.
"""

import json
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from xnli_tta.core.storage import add_format_version, compute_fingerprint, write_atomically
from xnli_tta.inference.scores import MASK_NAMES, ScoreBatch

CHECKSUM_PREFIX = b"\x01xxh3_64:"  # JSON escapes control characters, so no other metadata contains this
CHECKSUM_LENGTH = 16
MASK_COLUMNS = {name: name for name in MASK_NAMES} | {"truncated_mask": "cut_mask"}  # by field of `ScoreBatch`


@dataclass(frozen=True)
class Part:
    scores: ScoreBatch
    batch_fingerprint: str  # from `InferencePipeline.get_fingerprint`
    model_fingerprints: list[str]  # [views]

    def get_reusable_scores(self, model_fingerprints: Mapping[str, str]) -> ScoreBatch:
        """Return the scores with `present_mask` cleared for views whose model differs from `model_fingerprints`."""
        stored_fingerprints = zip(self.scores.view_names, self.model_fingerprints, strict=True)
        same_model_mask = np.array([model_fingerprints.get(name) == value for name, value in stored_fingerprints])
        return replace(self.scores, present_mask=self.scores.present_mask & same_model_mask[:, None])


def write_part(path: Path, part: Part) -> None:
    scores = part.scores
    texts = concatenate_view_texts(scores)
    columns = {column: pa.array(getattr(scores, name).ravel()) for name, column in MASK_COLUMNS.items()}
    columns["logits"] = pa.FixedSizeListArray.from_arrays(scores.logits.ravel(), scores.logits.shape[2])
    table = pa.table(columns | dict(zip(texts.column_names, texts.columns, strict=True)))
    metadata = {
        "views": scores.view_names,
        "text_columns": texts.column_names,
        "batch_fingerprint": part.batch_fingerprint,
        "model_fingerprints": part.model_fingerprints,
        "faults": [[*cell, faults] for cell, faults in scores.faults.items()],
    }
    stream = pa.BufferOutputStream()
    writer_options = {"compression": "none", "use_dictionary": False, "write_statistics": False, "store_schema": False}
    with pq.ParquetWriter(stream, table.schema, **writer_options) as writer:
        writer.write_table(table)
        writer.add_key_value_metadata({"xnli_tta": json.dumps(add_format_version(metadata))})
        writer.add_key_value_metadata({"checksum": CHECKSUM_PREFIX + b"0" * CHECKSUM_LENGTH})
    content = bytearray(stream.getvalue())
    checksum_range, checksum = _compute_checksum(content)
    content[checksum_range] = checksum
    with write_atomically(path, fsync=False) as staged_path:  # the checksum detects a partial write
        staged_path.write_bytes(content)


def read_part(path: Path, with_texts: bool = True) -> Part | None:
    """Return the part at `path`, or None if the file is missing, is corrupt or has no checksum."""
    if not path.is_file():
        return None
    content = path.read_bytes()
    checksum_range, checksum = _compute_checksum(content)
    if content[checksum_range] != checksum:
        return None
    file = pq.ParquetFile(pa.BufferReader(content), binary_type=pa.large_binary())
    metadata = json.loads(file.metadata.metadata[b"xnli_tta"])
    text_columns = metadata["text_columns"] if with_texts else []
    table = file.read([*MASK_COLUMNS.values(), "logits", *text_columns], use_threads=False)
    view_count = len(metadata["views"])
    example_count = len(table) // view_count
    logits = table["logits"].combine_chunks().flatten().to_numpy(zero_copy_only=False, writable=True)
    logits = logits.reshape(view_count, example_count, -1)
    masks = {name: table[column].to_numpy().reshape(view_count, example_count) for name, column in MASK_COLUMNS.items()}
    texts = {
        index: table.select(text_columns).slice(index * example_count, example_count) for index in range(view_count)
    }
    faults = {(view_index, example_index): text for view_index, example_index, text in metadata["faults"]}
    scores = ScoreBatch(metadata["views"], logits, texts=texts, faults=faults, **masks)
    return Part(scores, metadata["batch_fingerprint"], metadata["model_fingerprints"])


def concatenate_view_texts(scores: ScoreBatch) -> pa.Table:
    """Return a row per view and example. A view that was not generated has nulls."""
    schema = next(iter(scores.texts.values())).schema
    nulls = pa.table([pa.nulls(len(scores), field.type) for field in schema], schema=schema)
    return pa.concat_tables(scores.texts.get(index, nulls) for index in range(len(scores.view_names)))


def _compute_checksum(content: bytes | bytearray) -> tuple[slice, bytes]:
    """Return the range of `content` that contains its checksum, and the checksum of all other bytes."""
    start = content.rfind(CHECKSUM_PREFIX) + len(CHECKSUM_PREFIX)
    stop = start + CHECKSUM_LENGTH
    return slice(start, stop), compute_fingerprint([memoryview(content)[:start], memoryview(content)[stop:]]).encode()


class PartWriter:
    """Writes parts in a worker thread, with at most one pending write."""

    def __init__(self) -> None:
        self.future: Future[None] | None = None

    def submit_part(self, path: Path, part: Part) -> None:
        self.flush_parts()
        executor = ThreadPoolExecutor(1, "part-writer")
        self.future = executor.submit(write_part, path, part)
        executor.shutdown(wait=False)

    def flush_parts(self) -> None:
        """Wait for the pending write, and raise its exception if it failed."""
        if self.future:
            try:
                self.future.result()
            finally:
                self.future = None
