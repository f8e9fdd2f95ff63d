"""Duplicate detection between data sets, and the record of a model's training rows.

Two texts are duplicates if they are equal after `normalize_for_matching`, regardless of their language.
"""

import io
import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import ClassVar

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import xxhash

from xnli_tta.core.storage import write_json
from xnli_tta.data.columns import get_text_columns

HASH_BATCH_SIZE = 20_000
XNLI_HASHES = Path(__file__).with_name("xnli_hashes.parquet")
XNLI_HASH_SHIFT = np.uint64(24)  # 40 bits are retained, for one false match per about 15 million rows


def hash_rows(table: pd.DataFrame, columns: Iterable[str] | None = None, normalize: bool = True) -> np.ndarray:
    """Return a 64-bit hash of each row's texts. `normalize` ignores case, spacing, punctuation and Unicode composition.

    Checkpoints, aggregators and score tables store these hashes, so their values must not change.
    """
    names = list(columns or get_text_columns(table.columns))
    transform = normalize_for_matching if normalize else lambda texts: texts
    return hash_columns([table[name] for name in names], transform)


def hash_first_texts(table: pd.DataFrame) -> np.ndarray:
    """Return `hash_rows` of the premise, or of the only text. Rows that share it must not span two splits."""
    return hash_rows(table, get_text_columns(table.columns)[:1])


def hash_columns(columns: Sequence[pd.Series], transform: Callable[[pa.Array], pa.Array]) -> np.ndarray:
    hashes = np.empty(len(columns[0]), dtype=np.uint64)
    separator = pa.scalar("\0", pa.large_string())
    for start in range(0, len(hashes), HASH_BATCH_SIZE):
        row_slice = slice(start, start + HASH_BATCH_SIZE)
        arrays = [transform(_convert_to_arrow(column.iloc[row_slice])) for column in columns]
        joined_texts = pc.binary_join_element_wise(*arrays, separator)
        row_bytes = joined_texts.cast(pa.large_binary()).to_numpy(zero_copy_only=False)
        hashes[row_slice] = np.fromiter(map(xxhash.xxh3_64_intdigest, row_bytes), np.uint64, len(row_bytes))
    return hashes


def _convert_to_arrow(texts: pd.Series) -> pa.Array:
    return pa.array(texts, from_pandas=True).cast(pa.large_string()).fill_null("")


def normalize_for_matching(texts: pa.Array) -> pa.Array:
    folded_texts = pc.utf8_lower(pc.utf8_upper(pc.utf8_normalize(texts, "NFKD")))  # upper() merges both sigmas
    stripped_texts = pc.replace_substring_regex(folded_texts, r"[\pP\pZ\pC`]+", "")
    return pc.if_else(pc.equal(stripped_texts, ""), folded_texts, stripped_texts)  # "?" and ":)" must remain distinct


def mark_parallel_rows(examples: pd.DataFrame, mask: np.ndarray) -> np.ndarray:
    """Extend `mask` to the translations of its rows, which have the same group and id."""
    if not mask.any():
        return mask
    row_keys = pd.util.hash_pandas_object(examples[["group", "id"]], index=False).to_numpy()
    return np.isin(row_keys, row_keys[mask])


@cache
def _load_xnli_hashes(split: str) -> np.ndarray:
    table = pq.ParquetFile(XNLI_HASHES).read()
    return table.filter(pc.equal(table["split"], split))["hash"].to_numpy()


def find_xnli_rows(hashes: np.ndarray, split: str) -> np.ndarray:
    """Return a mask of the `hashes` that are rows of XNLI's `split`, in any of its languages."""
    return np.isin(hashes >> XNLI_HASH_SHIFT, _load_xnli_hashes(split))


def compute_xnli_share(hashes: np.ndarray, split: str) -> float:
    return float(find_xnli_rows(hashes, split).mean())


@dataclass(frozen=True, eq=False)
class TrainingProvenance:
    """The hashes and languages of a model's training rows. It contains no text."""

    FILES: ClassVar = ("trained_on.npy", "trained_on.json")

    hashes: np.ndarray = field(default_factory=lambda: np.empty(0, dtype=np.uint64))
    languages: tuple[str, ...] = ()
    xnli_splits: tuple[str, ...] = ()  # a published checkpoint's training splits, in every language
    recipe: str = ""  # equal for models whose training differed only by its seed

    @classmethod
    def from_examples(cls, examples: pd.DataFrame) -> TrainingProvenance:
        return cls(np.unique(hash_rows(examples)), tuple(examples["language"].unique()))

    def __or__(self, other: TrainingProvenance) -> TrainingProvenance:
        languages = {*self.languages, *other.languages}
        splits = {*self.xnli_splits, *other.xnli_splits}
        return TrainingProvenance(
            np.union1d(self.hashes, other.hashes), tuple(sorted(languages)), tuple(sorted(splits)), self.recipe
        )

    def contains_hashes(self, hashes: np.ndarray) -> np.ndarray:
        if not len(self.hashes):
            return np.zeros(len(hashes), dtype=bool)
        indices = np.searchsorted(self.hashes, hashes).clip(max=len(self.hashes) - 1)
        return self.hashes[indices] == hashes

    def save(self, directory: Path) -> None:
        hashes_name, metadata_name = self.FILES
        np.save(directory / hashes_name, self.hashes)
        metadata = {"languages": self.languages, "xnli_splits": self.xnli_splits, "recipe": self.recipe}
        write_json(directory / metadata_name, metadata | {"checksum": _compute_checksum(self.hashes)})

    @classmethod
    def load(cls, read_file: Callable[[str], bytes | None]) -> TrainingProvenance:
        """Return an empty record if both files are absent. Raise ValueError if either is corrupt."""
        array_bytes, metadata_bytes = map(read_file, cls.FILES)
        if array_bytes is None and metadata_bytes is None:
            return cls()
        try:
            for name, content in zip(cls.FILES, (array_bytes, metadata_bytes), strict=True):
                if not content:
                    raise ValueError(f"{name} is empty or missing")
            metadata = json.loads(metadata_bytes or b"")
            hashes = np.lib.format.read_array(io.BytesIO(array_bytes or b""))
            is_sorted = hashes.dtype == np.uint64 and hashes.ndim == 1 and (hashes[1:] > hashes[:-1]).all()
            checksum = _compute_checksum(hashes)
            has_missing_rows = bool(metadata["languages"]) and not hashes.size
            if not is_sorted or has_missing_rows or metadata.get("checksum", checksum) != checksum:
                raise ValueError("its hashes differ from the saved hashes")
            return cls(hashes, tuple(metadata["languages"]), tuple(metadata["xnli_splits"]), metadata["recipe"])
        except Exception as error:  # NumPy's header parser also raises the errors of tokenize and ast
            raise ValueError(
                f"cannot read the training rows from {' and '.join(cls.FILES)} ({error}). Restore both files, "
                "or delete both to use the model with no check for test rows that it was trained on"
            ) from error


def _compute_checksum(hashes: np.ndarray) -> str:
    return xxhash.xxh3_64_hexdigest(hashes.tobytes())
