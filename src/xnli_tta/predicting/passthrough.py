"""Re-reading the input columns, to copy them into the output of `predict`."""

import datetime
import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from decimal import Decimal
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from xnli_tta.data.formats.cells import Column
from xnli_tta.data.formats.rows import JSON_SUFFIXES, ROW_BATCH_SIZE, get_file_format, open_file, read_arrow_batches
from xnli_tta.data.sources import (
    Source,
    get_requested_languages,
    read_hub_tables,
    read_raw_rows,
    read_raw_schema,
    resolve_files,
)
from xnli_tta.options import DataOptions

ARROW_TYPES = {int: pa.int64(), float: pa.float64(), bool: pa.bool_(), datetime.datetime: pa.timestamp("us")}
MAX_BATCH_CELLS = 400_000
TEXT_BATCH_SIZE = 2048  # rows of Python objects, allocated while the model is in memory
ColumnKey = tuple[str, int]  # a column name, and its occurrence index in the header


def read_input_columns(
    source: Source, options: DataOptions, row_numbers: np.ndarray, is_typed: bool
) -> tuple[pa.Schema, Iterator[Sequence[Column]]]:
    """Return the source's schema, and non-empty batches of the rows with the ascending `row_numbers`.

    Unless `is_typed`, the caller uses only the schema's names, which can save one pass over the source.
    """
    schema = read_raw_schema(source, options)
    if schema is not None:
        return schema, _select_arrow_rows(_read_tables(source, options), row_numbers)
    types_by_key = _infer_types(source, options, is_typed)
    schema = pa.schema((name, arrow_type) for (name, _), arrow_type in types_by_key.items())
    max_batch_size = ROW_BATCH_SIZE if is_typed else TEXT_BATCH_SIZE  # a typed batch becomes a Parquet row group
    batch_size = max(1, min(max_batch_size, MAX_BATCH_CELLS // len(types_by_key)))
    return schema, _select_python_rows(source, options, row_numbers, list(types_by_key), batch_size)


def _read_tables(source: Source, options: DataOptions) -> Iterator[pa.Table]:
    paths = resolve_files(source, options)
    if not paths:
        yield from read_hub_tables(source, get_requested_languages(options))
    for path in paths:
        with open_file(path) as stream:
            yield from read_arrow_batches(stream)


def _select_arrow_rows(tables: Iterator[pa.Table], row_numbers: np.ndarray) -> Iterator[Sequence[Column]]:
    first_row_number = 1
    for table in tables:
        start, stop = np.searchsorted(row_numbers, [first_row_number, first_row_number + len(table)])
        if stop > start:
            selected_table = (
                table if stop - start == len(table) else table.take(row_numbers[start:stop] - first_row_number)
            )
            yield [column.combine_chunks() for column in selected_table.columns]
        if stop == len(row_numbers):
            return
        first_row_number += len(table)


def _list_column_keys(header: Sequence[str]) -> list[ColumnKey]:
    name_counts = Counter[str]()
    column_keys = []
    for name in header:
        column_keys.append((name, name_counts[name]))
        name_counts[name] += 1
    return column_keys


def _classify_value(value: Any) -> Any:
    """Return the type of `value`, or str for a number that neither int64 nor float64 represents exactly."""
    if type(value) is int and abs(value) > 2**53:
        return np.int64 if abs(value) < 2**63 else str
    if type(value) is Decimal:
        return float if Decimal(repr(float(value))) == value else str
    return type(value)


def _choose_arrow_type(value_types: set[Any]) -> pa.DataType:
    value_types = value_types - {type(None)}
    if value_types == {int, float}:
        return pa.float64()
    if value_types and value_types <= {int, np.int64}:
        return pa.int64()
    return ARROW_TYPES.get(value_types.pop(), pa.string()) if len(value_types) == 1 else pa.string()


def _infer_types(source: Source, options: DataOptions, is_typed: bool) -> dict[ColumnKey, pa.DataType]:
    """Return each column of `source`, in order of appearance, with an Arrow type that represents all its values."""
    file_format = get_file_format(Path(source.name))
    rows = read_raw_rows(source, options)
    has_variable_columns = not source.is_file or file_format in JSON_SUFFIXES
    if not has_variable_columns and not (is_typed and file_format == ".xlsx"):
        rows = itertools.islice(rows, 1)
    value_types: dict[ColumnKey, set[Any]] = {}
    for header, group in itertools.groupby(rows, lambda row: row.header):
        type_sets = [value_types.setdefault(key, set()) for key in _list_column_keys(header)]
        for row in group if is_typed else ():
            for type_set, value in zip(type_sets, row.cells, strict=True):
                type_set.add(_classify_value(value))
    return {key: _choose_arrow_type(type_set) for key, type_set in value_types.items()}


def _select_python_rows(
    source: Source, options: DataOptions, row_numbers: np.ndarray, column_keys: list[ColumnKey], batch_size: int
) -> Iterator[Sequence[Column]]:
    full_header = tuple(name for name, _ in column_keys)
    rows = read_raw_rows(source, options)
    for start in range(0, len(row_numbers), batch_size):
        records = []
        for row_number in row_numbers[start : start + batch_size].tolist():
            for source_row_number, header, cells in rows:
                if source_row_number != row_number:
                    continue
                if header != full_header:
                    cells = list(map(dict(zip(_list_column_keys(header), cells, strict=True)).get, column_keys))
                records.append(cells)
                break
        if records:  # empty only if the source changed, which the caller reports
            yield list(zip(*records, strict=True))
