"""Conversion of any supported file to tables of strings, with one column per role."""

import itertools
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import IO, Any

import pandas as pd
import pyarrow as pa

from xnli_tta.data.columns import PAIR_COLUMNS, SINGLE_COLUMNS, ColumnMapping, get_text_columns, normalize_column_name
from xnli_tta.data.formats import rows as raw_rows
from xnli_tta.data.formats.rows import File, Row
from xnli_tta.data.labels import normalize_integers
from xnli_tta.data.messages import format_path
from xnli_tta.errors import InputError

MAX_CELL_LENGTH = 100_000


def read_batches(
    path: File, columns: ColumnMapping, encoding: str | None = None, class_names: Mapping[str, list[str]] | None = None
) -> Iterator[pd.DataFrame]:
    """Yield tables of stripped strings, indexed by line number, or by row number for Parquet. Blank cells are "".

    `class_names` contains the names of a text file's integer labels, by normalized column name.
    """
    location = format_path(path)
    with raw_rows.open_file(path, encoding) as stream:
        if raw_rows.get_file_format(path) == ".parquet":
            yield from convert_arrow_tables(_read_role_columns(stream, columns, location), columns, location)
        else:
            rows = raw_rows.read_rows(stream, path, columns, encoding)
            yield from _convert_rows(rows, columns, location, class_names or {})


def _read_role_columns(stream: IO[bytes], columns: ColumnMapping, location: str) -> Iterator[pa.Table]:
    header = raw_rows.open_parquet(stream).schema_arrow.names
    indices = {*columns.require_roles(header, location).values(), *columns.find_mapped_roles(header).values()}
    return raw_rows.read_arrow_batches(stream, [header[index] for index in sorted(indices)])


def _convert_rows(
    rows: Iterator[Row], columns: ColumnMapping, location: str, class_names: Mapping[str, list[str]]
) -> Iterator[pd.DataFrame]:
    """Assign roles from all keys read so far, since keys vary by JSON object. A missing key is a blank cell."""
    keys: dict[str, str] = {}  # by normalized name
    names_by_role: dict[str, str] = {}
    while True:
        batch = _collect_batch(rows, columns, keys)
        if not batch:
            return
        all_keys = list(keys.values())
        roles = columns.require_roles(all_keys, location)
        names_by_role = {role: normalize_column_name(all_keys[index]) for role, index in roles.items()} | names_by_role
        indices_by_header: dict[tuple[str, ...], dict[str, int]] = {}
        cells_by_role: dict[str, list[Any]] = {role: [None] * len(batch) for role in names_by_role}
        for row_index, (line_number, header, cells) in enumerate(batch):
            if header not in indices_by_header:
                line_location = f"{location}, line {line_number},"
                indices_by_header[header] = _find_indices(header, names_by_role, columns, line_location)
            for role, index in indices_by_header[header].items():
                value = cells[index]
                if isinstance(value, list | dict):
                    value = _serialize_label(value, role, f"{location}, line {line_number}")
                cells_by_role[role][row_index] = value
        frame = pd.DataFrame(cells_by_role, index=[row.number for row in batch], dtype=object)
        frame = normalize_cells(frame.astype("str"), location)
        if label_names := class_names.get(names_by_role.get("label", "")):
            frame["label"] = _decode_class_indices(frame["label"], label_names)
        yield frame


def _collect_batch(rows: Iterator[Row], columns: ColumnMapping, keys: dict[str, str]) -> list[Row]:
    """Return the next rows with only the cells that may have a role, and add their column names to `keys`."""
    projections: dict[tuple[str, ...], tuple[tuple[str, ...], list[int]]] = {}
    batch = []
    for line_number, header, cells in itertools.islice(rows, raw_rows.ROW_BATCH_SIZE):
        if header not in projections:
            for name in header:
                keys.setdefault(normalize_column_name(name), name)
            indices = [index for index, name in enumerate(header) if columns.may_have_role(name)]
            projections[header] = tuple(header[index] for index in indices), indices
        names, indices = projections[header]
        batch.append(Row(line_number, names, [cells[index] for index in indices]))
    return batch


def _find_indices(
    header: Sequence[str], names_by_role: dict[str, str], columns: ColumnMapping, location: str
) -> dict[str, int]:
    names = [normalize_column_name(name) for name in header]
    indices = {role: names.index(name) for role, name in names_by_role.items() if name in names}
    text_roles = get_text_columns(names_by_role)
    text_indices = {
        role: index for role, index in columns.find_roles(header).items() if role in PAIR_COLUMNS + SINGLE_COLUMNS
    }
    indices = {role: index for role, index in text_indices.items() if role in text_roles} | indices
    missing_roles = [role for role in text_roles if role not in indices]
    if missing_roles and text_indices:
        raise InputError(
            f"{location} has {' and '.join(text_indices)}, but no {' and '.join(missing_roles)}. Add the key."
        )
    for index in indices.values():
        if names.count(names[index]) > 1:
            raise InputError(f"{location} has two columns named {names[index]!r}. Rename or remove one.")
    return indices


def _serialize_label(value: list[Any] | dict[str, Any], role: str, location: str) -> str:
    """Return a list of labels as JSON, its representation in a CSV file."""
    if role != "label" or isinstance(value, dict):
        raise InputError(
            f"{location}: {role} must be one value, not a list or an object. "
            f"Map another column with --data.columns {role}=COLUMN."
        )
    return json.dumps(value, ensure_ascii=False, default=str)


def convert_arrow_tables(tables: Iterable[pa.Table], columns: ColumnMapping, location: str) -> Iterator[pd.DataFrame]:
    first_row_number = 1
    for table in tables:
        if not len(table):
            continue
        roles = columns.require_roles(table.column_names, location)
        cells = {
            role: _cast_to_strings(table.column(index), role, location, first_row_number)
            for role, index in roles.items()
        }
        frame = pa.table(cells).to_pandas().astype("str")
        frame.index = pd.RangeIndex(first_row_number, first_row_number + len(table))
        if "label" in roles and (class_names := get_class_names(table.schema, table.column_names[roles["label"]])):
            frame["label"] = _decode_class_indices(frame["label"], class_names)
        yield normalize_cells(frame, location)
        first_row_number += len(table)


def _decode_class_indices(labels: pd.Series, class_names: Sequence[str]) -> pd.Series:
    names_by_cell = {"-1": ""}  # the datasets library stores -1 for an unlabelled row
    for index, name in enumerate(class_names):
        names_by_cell |= {str(index): name, f"[{index}]": name}
    return labels.map(names_by_cell).fillna(labels).astype("str")


def _cast_to_strings(
    column: pa.ChunkedArray, role: str, location: str, first_row_number: int
) -> pa.ChunkedArray | pa.Array:
    if role == "label" and hasattr(column.type, "value_field"):  # any of Arrow's list types
        serialized_labels = [_serialize_label(value or [], role, location) for value in column.to_pylist()]
        return pa.array(serialized_labels, pa.large_string())
    if pa.types.is_floating(column.type):
        column = pa.chunked_array([pa.array(column.to_numpy(), from_pandas=True)])  # NaN is a blank cell
    try:
        strings = column.cast(pa.large_string())
        strings.validate(full=True)
    except pa.ArrowException as error:
        if "utf8" not in str(error).lower().replace("-", "") or isinstance(error, pa.ArrowNotImplementedError):
            raise InputError(
                f"{location}: {role} must be text or a number, not {column.type}. "
                f"Map another column with --data.columns {role}=COLUMN."
            ) from error
        raise InputError(
            f"{location}, rows {first_row_number} to {first_row_number + len(column) - 1}: "
            f"{role} is not valid UTF-8 ({error}). Save the file again with UTF-8 strings."
        ) from error
    return strings


def get_class_names(schema: pa.Schema, column_name: str) -> list[str]:
    """Return the names of the ClassLabel or ClassLabel list `column_name` from the metadata of `schema`."""
    dataset_info = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {})
    feature = (dataset_info.get("features") or {}).get(column_name)
    return feature.get("feature", feature).get("names", []) if isinstance(feature, dict) else []


def normalize_cells(frame: pd.DataFrame, location: str) -> pd.DataFrame:
    for role in frame.columns:
        frame[role] = frame[role].fillna("").str.strip()
        if role in ("pair_id", "prompt_id"):
            frame[role] = normalize_integers(frame[role])
        oversized_rows = frame.index[frame[role].str.len() > MAX_CELL_LENGTH]
        if len(oversized_rows):
            raise create_length_error(location, oversized_rows[0], role)
    return frame


def create_length_error(location: str, row_number: int, role: str) -> InputError:
    return InputError(
        f"{location}, row {row_number}: {role} is over the limit of {MAX_CELL_LENGTH:,} characters. "
        "Shorten or split it."
    )
