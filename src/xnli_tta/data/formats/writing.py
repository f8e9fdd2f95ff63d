"""Writing batches of columns to a CSV, TSV, JSONL, Parquet or xlsx file."""

import codecs
import datetime
import gzip
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext
from decimal import Decimal
from pathlib import Path
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq
lazy import xlsxwriter

from xnli_tta.data.formats.cells import (
    Column,
    concatenate_strings,
    format_delimited_column,
    format_json,
    format_json_column,
    format_text,
    format_text_column,
    list_values,
)
from xnli_tta.data.formats.rows import ROW_BATCH_SIZE, get_file_format
from xnli_tta.data.stored import get_text_bytes
from xnli_tta.errors import InputError

SEPARATORS = {".csv": ",", ".tsv": "\t"}
WRITABLE_SUFFIXES = (".csv", ".tsv", ".jsonl", ".parquet", ".xlsx")
MAX_SHEET_ROWS = 1_048_575
MAX_SHEET_COLUMNS = 16_384
MAX_SHEET_CELL_LENGTH = 32_767
MAX_SHEET_DIGITS = 15
Batches = Iterable[Sequence[Column]]


def require_writable_format(path: Path, row_count: int = 0, column_count: int = 0) -> None:
    """Reject `path` if its format is unsupported, or has a limit below `row_count` or `column_count`."""
    file_format = get_file_format(path)
    is_gzipped = path.suffix.lower() == ".gz"
    if file_format not in WRITABLE_SUFFIXES or path.is_dir() or (is_gzipped and file_format in (".parquet", ".xlsx")):
        raise InputError(f"--output must be a file that ends in one of {', '.join(WRITABLE_SUFFIXES)}, not {path}.")
    if file_format == ".xlsx":
        _require_sheet_capacity(row_count, column_count)


def _require_sheet_capacity(row_count: int, column_count: int) -> None:
    for unit, count, limit in (("rows", row_count, MAX_SHEET_ROWS), ("columns", column_count, MAX_SHEET_COLUMNS)):
        if count > limit:
            raise InputError(
                f"An xlsx sheet supports at most {limit:,} {unit}, and the output has {count:,}. "
                "Choose a .csv or .parquet --output."
            )


def require_writable_output(path: Path, overwrite: bool) -> None:
    require_writable_format(path)
    if path.exists() and not overwrite:
        raise InputError(f"{path} exists. Choose another --output, or pass --overwrite.")


def write_rows(
    path: Path, file_name: str, header: Sequence[str], rows: Iterable[Sequence[Any]], types: Sequence[pa.DataType] = ()
) -> None:
    """Write rows of Python values as `write_columns` does. Without `types`, every Parquet column is a string."""
    schema = pa.schema(zip(header, types or [pa.string()] * len(header), strict=True))
    batches = (list(zip(*batch, strict=True)) for batch in itertools.batched(rows, ROW_BATCH_SIZE))  # noqa: B911
    write_columns(path, file_name, schema, batches)


def write_columns(
    path: Path, file_name: str, schema: pa.Schema, batches: Batches, byte_order_mark: bool = True
) -> None:
    """Write to `path` in the format of the suffix of `file_name`. Only Parquet applies the types of `schema`.

    `byte_order_mark` prefixes a CSV or TSV with a BOM, which spreadsheets use to detect UTF-8.
    """
    file_format = get_file_format(Path(f"file{file_name}"))
    with path.open("wb") as file:
        if file_format == ".parquet":
            _write_parquet(file, schema, batches)
            return
        if file_format == ".xlsx":
            _write_sheet(file, schema.names, batches, path.parent)
            return
        is_gzipped = file_name.lower().endswith(".gz")
        with gzip.GzipFile("", "wb", 6, file, mtime=0) if is_gzipped else nullcontext(file) as stream:
            if file_format in SEPARATORS:
                if byte_order_mark:
                    stream.write(codecs.BOM_UTF8)
                line_batches = _format_delimited_lines(schema.names, batches, SEPARATORS[file_format])
            else:
                line_batches = _format_json_lines(schema.names, batches)
            for lines in line_batches:
                _, text_bytes = get_text_bytes(lines)
                stream.write(text_bytes)


def _format_delimited_lines(header: Sequence[str], batches: Batches, separator: str) -> Iterator[pa.Array]:
    header_line = separator.join(format_delimited_column(header, separator).to_pylist())
    yield pa.array([f"{header_line}\r\n"], pa.large_string())
    for columns in batches:
        fields = [format_delimited_column(column, separator) for column in columns]
        yield concatenate_strings(concatenate_strings(*fields, separator=separator), "\r\n")


def _format_json_lines(header: Sequence[str], batches: Batches) -> Iterator[pa.Array]:
    prefixes = [f"{', ' if index else '{'}{format_json(name)}: " for index, name in enumerate(header)]
    for columns in batches:
        members = zip(prefixes, map(format_json_column, columns), strict=True)
        yield concatenate_strings(*itertools.chain.from_iterable(members), "}\n")


def _convert_to_arrow(column: Column, arrow_type: pa.DataType) -> pa.Array:
    if isinstance(column, pa.Array):
        return column
    if pa.types.is_string(arrow_type):
        return format_text_column(column).cast(arrow_type)
    if pa.types.is_floating(arrow_type):
        column = [None if value is None else float(value) for value in column]
    return pa.array(column, arrow_type)


def _write_parquet(file: IO[bytes], schema: pa.Schema, batches: Batches) -> None:
    with pq.ParquetWriter(file, schema, write_page_checksum=True) as writer:
        for columns in batches:
            arrays = [_convert_to_arrow(column, field.type) for column, field in zip(columns, schema, strict=True)]
            writer.write_table(pa.table(arrays, schema=schema))


def _is_native_cell_value(value: Any) -> bool:
    """Return True for a value that a sheet stores in its own type without losing digits."""
    if isinstance(value, Decimal) and Decimal(f"{float(value):.{MAX_SHEET_DIGITS}g}") != value:
        return False
    if isinstance(value, int | float | Decimal):
        return abs(value) < 10**MAX_SHEET_DIGITS and not math.isnan(value)
    return isinstance(value, datetime.date | datetime.time)


def _write_sheet_row(sheet: Any, row_index: int, row: Sequence[Any]) -> None:
    for column_index, value in enumerate(row):
        if _is_native_cell_value(value):
            sheet.write(row_index, column_index, value)
            continue
        text = format_text(value)
        if len(text) > MAX_SHEET_CELL_LENGTH:
            raise InputError(
                f"An xlsx cell supports at most {MAX_SHEET_CELL_LENGTH:,} characters, and row {row_index} "
                f"has {len(text):,} in column {column_index + 1}. Choose a .csv or .parquet --output."
            )
        if text:
            sheet.write_string(row_index, column_index, text)


def _write_sheet(file: IO[bytes], header: Sequence[str], batches: Batches, temporary_directory: Path) -> None:
    options = {
        "constant_memory": True,
        "remove_timezone": True,
        "default_date_format": "yyyy-mm-dd hh:mm:ss",
        "tmpdir": temporary_directory,
    }
    rows = (row for columns in batches for row in zip(*map(list_values, columns), strict=True))
    try:
        with xlsxwriter.Workbook(file, options) as workbook:
            workbook.set_properties({"created": datetime.datetime(2000, 1, 1)})  # makes the output deterministic
            sheet = workbook.add_worksheet()
            for row_index, row in enumerate(itertools.chain([header], rows)):
                _require_sheet_capacity(row_index, len(header))
                _write_sheet_row(sheet, row_index, row)
    except xlsxwriter.exceptions.FileCreateError as error:
        raise error.args[0] from error  # the OSError that it wraps
