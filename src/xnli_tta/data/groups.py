"""Groups of dependent rows, which folds, bootstrap samples and held-out sets must not split."""

import binascii
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import xxhash
lazy from scipy.sparse import coo_array
lazy from scipy.sparse.csgraph import connected_components

from xnli_tta.data.labels import INTEGER, normalize_integers
from xnli_tta.data.overlap import HASH_BATCH_SIZE, hash_first_texts
from xnli_tta.data.parallel import find_source_rows
from xnli_tta.errors import InputError

MIN_TEXTS_PER_REQUIRED_GROUP = 5  # a small file cannot have many groups


def assign_groups(table: pd.DataFrame, has_ids: bool) -> pd.Series:
    """Return each row's group: the `group` column, XNLI's premise number, or its source row's first-text hash."""
    if "prompt_id" in table and "group" not in table:
        return table["prompt_id"]
    hashes = hash_first_texts(table)
    if "group" not in table and (premise_numbers := _find_xnli_premises(table, hashes)) is not None:
        return premise_numbers.astype("str")
    source_rows = find_source_rows(table) if has_ids else np.arange(len(table))
    if "group" not in table:
        return _format_hashes(_merge_parallel_groups(hashes, source_rows), table.index)
    groups = table["group"].where(table["group"] != "", _format_hashes(hashes, table.index))
    return pd.Series(_merge_parallel_groups(groups.array, source_rows), table.index)


def _format_hashes(hashes: np.ndarray, index: pd.Index) -> pd.Series:
    hex_buffer = pa.py_buffer(binascii.hexlify(hashes.astype(">u8").tobytes()))
    strings = pa.Array.from_buffers(pa.binary(16), len(hashes), [None, hex_buffer]).cast(pa.large_string())
    return pd.Series(strings, index, dtype="str")


def _merge_parallel_groups(groups: Any, source_rows: np.ndarray) -> Any:
    """Merge the groups of parallel rows. A merged group takes the name of its first source row's group."""
    is_source = source_rows == np.arange(len(source_rows))
    if is_source.all():
        return groups
    codes, names = pd.factorize(groups)
    components = _label_components(codes, codes[source_rows], len(names))[codes]
    _, first_indices = np.unique(components[is_source], return_index=True)
    return groups[np.flatnonzero(is_source)[first_indices][components]]


def _label_components(first_nodes: np.ndarray, second_nodes: np.ndarray, node_count: int) -> np.ndarray:
    edges = coo_array((np.ones(len(first_nodes)), (first_nodes, second_nodes)), shape=(node_count, node_count))
    return connected_components(edges)[1]


def require_group_count(examples: pd.DataFrame, group_column: str | None, min_group_count: int, location: str) -> None:
    """Reject a `group_column` with fewer than `min_group_count` values, if the distinct texts would allow more."""
    if group_column is None:
        return
    group_count = examples["group"].nunique()
    if group_count >= min_group_count:
        return
    text_count = len(get_unique_values(hash_first_texts(examples)))
    required_count = min(min_group_count, text_count // MIN_TEXTS_PER_REQUIRED_GROUP)
    if group_count < required_count:
        reason = f"has {group_count} groups in {len(examples):,} rows, and at least {required_count} are needed"
        raise create_group_error(group_column, reason, location)


def create_group_error(group_column: str, reason: str, location: str) -> InputError:
    return InputError(
        f"{location}: the column {group_column!r} {reason}. The rows of a group are kept together when "
        "splitting and resampling. If it is not a group id, ignore it with --data.columns group=none."
    )


def _find_xnli_premises(table: pd.DataFrame, hashes: np.ndarray) -> pd.Series | None:
    """Return `id // 3` if, as in XNLI, every three consecutive ids of a language share a premise, or else None."""
    if not table["id"].str.fullmatch(INTEGER.pattern).all() or len(get_unique_values(hashes)) > len(table) - 2:
        return None
    premise_numbers = normalize_integers(table["id"]).astype(int) // 3
    hashes_by_premise = pd.Series(hashes, table.index).groupby([table["language"], premise_numbers])
    statistics = hashes_by_premise.agg(["min", "max", "size"])
    if (statistics["min"] == statistics["max"]).all() and statistics["size"].max() == 3:
        return premise_numbers
    return None


def get_unique_values(values: np.ndarray) -> np.ndarray:
    """Return the sorted distinct `values`. `np.unique` would build a hash table of several times their size."""
    sorted_values = np.sort(values)
    return np.delete(sorted_values, np.flatnonzero(sorted_values[1:] == sorted_values[:-1]))


def draw_group_ranks(groups: pd.Series, seed: int) -> np.ndarray:
    """Return a pseudorandom number in [0, 1) for each row, which depends only on its group and `seed`."""
    batches = (
        groups.iloc[start : start + HASH_BATCH_SIZE].tolist() for start in range(0, len(groups), HASH_BATCH_SIZE)
    )
    draws = (xxhash.xxh3_64_intdigest(name.encode(), seed) >> 11 for batch in batches for name in batch)
    return np.fromiter(draws, float, len(groups)) / 2**53


def compute_stratified_positions(examples: pd.DataFrame, seed: int) -> np.ndarray:
    """Return a seeded position in (0, 1) for each row, such that every interval is stratified by class.

    Rows that are connected through a group or a first text form one component, and have the same position.
    """
    group_nodes, group_names = pd.factorize(examples["group"])
    text_codes, _ = pd.factorize(hash_first_texts(examples))
    text_nodes = len(group_names) + text_codes
    component_ids = _label_components(group_nodes, text_nodes, text_nodes.max() + 1)
    frequency_ranks = examples["label"].value_counts().rank(method="first")
    rows = pd.DataFrame({"component": component_ids[group_nodes], "draw": draw_group_ranks(examples["group"], seed)})
    rows["stratum"] = examples["label"].map(frequency_ranks).to_numpy()
    # A component's stratum is its least frequent class.
    components = rows.groupby("component").agg(stratum=("stratum", "min"), draw=("draw", "min"), size=("draw", "size"))
    component_sizes = components.sort_values("draw").groupby("stratum")["size"]
    positions = (component_sizes.cumsum() - components["size"] / 2) / component_sizes.transform("sum")
    return positions[rows["component"]].to_numpy()
