"""Iteration over the unnormalized rows of any supported file, with every column."""

import codecs
import gzip
import io
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from xnli_tta.data.columns import ColumnMapping, get_text_columns
from xnli_tta.data.formats.delimited import ENCODING_ADVICE, read_delimited
from xnli_tta.data.formats.formulas import is_prediction_header, unescape_formula
from xnli_tta.data.formats.json_records import read_json_records
from xnli_tta.data.formats.limits import READ_SIZE, open_gzip
from xnli_tta.data.formats.workbook import read_sheet
from xnli_tta.data.messages import format_path
from xnli_tta.errors import InputError

File = Path | zipfile.Path
SUFFIXES = (".csv", ".tsv", ".txt", ".jsonl", ".ndjson", ".json", ".parquet", ".xlsx")
JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
ROW_BATCH_SIZE = 20_000
MAX_BATCH_BYTES = 16 << 20


class Row(NamedTuple):
    number: int  # its line number, or its 1-based index in a table that has no lines
    header: tuple[str, ...]  # may differ between JSON objects
    cells: Sequence[Any]


def get_file_format(path: File) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _is_gzipped(path: File) -> bool:
    return path.name.lower().endswith(".gz")


@contextmanager
def open_file(path: File, encoding: str | None = None) -> Iterator[Any]:
    """Yield the file's decompressed bytes, and convert any error in reading them to an InputError."""
    location = format_path(path)
    if path.is_dir():
        raise InputError(f"{location} is a directory, not a file. Pass the path of a file.")
    if not path.is_file():
        raise InputError(f"Invalid path: no file {location} exists. Check the path.")
    if get_file_format(path) not in SUFFIXES:
        raise InputError(f"{location}: unsupported file format. Save it as one of {', '.join(SUFFIXES)}.")
    try:
        with path.open("rb") as file:
            yield open_gzip(file, location) if _is_gzipped(path) else file
    except UnicodeError as error:
        if isinstance(error, UnicodeDecodeError) and get_file_format(path) not in (".parquet", ".xlsx"):
            raise InputError(_describe_decode_error(path, encoding or "UTF-8", error)) from error
        raise InputError(f"{location} contains invalid Unicode: {error}. Save it as UTF-8.") from error
    except (OSError, EOFError, pa.ArrowException, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"Cannot read {location}: {error}") from error


def _describe_decode_error(path: File, encoding: str, error: UnicodeDecodeError) -> str:
    """Decode the file again to find the line, as a text stream reports only an offset in its current chunk."""
    decoder = codecs.getincrementaldecoder(encoding)()
    line_number = 1
    with path.open("rb") as file:
        stream: Any = gzip.GzipFile(fileobj=file) if _is_gzipped(path) else file
        try:
            while chunk := stream.read(READ_SIZE):
                line_number += decoder.decode(chunk).count("\n")
        except UnicodeDecodeError as chunk_error:
            line_number += chunk_error.object[: chunk_error.start].decode(chunk_error.encoding, "ignore").count("\n")
    return (
        f"{format_path(path)}, line {line_number} is not {encoding}: cannot decode byte "
        f"{error.object[error.start]:#04x} ({error.reason}). {ENCODING_ADVICE}"
    )


def open_parquet(stream: IO[bytes]) -> pq.ParquetFile:
    return pq.ParquetFile(stream, pre_buffer=False, buffer_size=1 << 20, page_checksum_verification=True)


def read_arrow_batches(stream: IO[bytes], column_names: Sequence[str] | None = None) -> Iterator[pa.Table]:
    """Yield tables of at most `ROW_BATCH_SIZE` rows and about `MAX_BATCH_BYTES`, with `column_names` if it is set."""
    file = open_parquet(stream)
    row_bytes = _estimate_row_bytes(file.metadata, column_names)
    batch_size = min(ROW_BATCH_SIZE, max(1, MAX_BATCH_BYTES // row_bytes))
    for batch in file.iter_batches(batch_size, columns=column_names, use_threads=False):
        yield pa.Table.from_batches([batch]).replace_schema_metadata(file.schema_arrow.metadata)


def _estimate_row_bytes(metadata: pq.FileMetaData, column_names: Sequence[str] | None) -> int:
    row_bytes = 1
    for row_group in map(metadata.row_group, range(metadata.num_row_groups)):
        chunks = map(row_group.column, range(row_group.num_columns))
        selected_chunks = (chunk for chunk in chunks if column_names is None or chunk.path_in_schema in column_names)
        total_bytes = sum(max(chunk.total_uncompressed_size, 8 * chunk.num_values) for chunk in selected_chunks)
        row_bytes = max(row_bytes, total_bytes // max(row_group.num_rows, 1))
    return row_bytes


def read_rows(
    stream: Any, path: File, columns: ColumnMapping, encoding: str | None, parse_numbers: bool = False
) -> Iterator[Row]:
    """Yield the rows of `stream`. If `parse_numbers` is False, JSON numbers are returned as their source strings."""
    file_format = get_file_format(path)
    location = format_path(path)
    if file_format == ".parquet":
        yield from iterate_table_rows(read_arrow_batches(stream))
    elif file_format == ".xlsx":
        yield from _attach_header(read_sheet(stream, columns, location), columns, location)
    elif file_format in JSON_SUFFIXES:
        records = read_json_records(io.TextIOWrapper(stream, encoding or "utf-8"), location, parse_numbers)
        yield from (
            Row(record_number, tuple(record), list(record.values())) for record_number, record in records if record
        )
    else:
        lines = read_delimited(io.TextIOWrapper(stream, encoding or "utf-8", newline=""), columns, location)
        yield from _attach_header(_unescape_predictions(lines), columns, location)


def _unescape_predictions(lines: Iterator[tuple[int, list[str]]]) -> Iterator[tuple[int, list[str]]]:
    """Remove the apostrophes that `predict` adds. In any other file, an apostrophe is part of the text."""
    header_number, header = next(lines)
    if is_prediction_header(tuple(header)):
        yield header_number, list(map(unescape_formula, header))
        yield from ((line_number, list(map(unescape_formula, cells))) for line_number, cells in lines)
    else:
        yield header_number, header
        yield from lines


def iterate_table_rows(tables: Iterator[pa.Table]) -> Iterator[Row]:
    first_row_number = 1
    for table in tables:
        header = tuple(table.column_names)
        columns = (column.to_pylist() for column in table.columns)
        for row_number, cells in enumerate(zip(*columns, strict=True), first_row_number):
            yield Row(row_number, header, cells)
        first_row_number += len(table)


def _attach_header(lines: Iterator[tuple[int, list[Any]]], columns: ColumnMapping, location: str) -> Iterator[Row]:
    """Yield rows with the header. Skip empty rows, except non-trailing rows of a file with only text columns."""
    _, header_cells = next(lines)
    header = tuple(header_cells)
    text_columns = get_text_columns(columns.require_roles(header, location))
    has_only_text_columns = len(text_columns) == len(header)
    empty_row_numbers: list[int] = []
    for row_number, cells in lines:
        if any(cell is not None and str(cell).strip() for cell in cells):
            if empty_row_numbers:
                yield from (Row(empty_number, header, [""] * len(header)) for empty_number in empty_row_numbers)
                empty_row_numbers.clear()
            yield Row(row_number, header, cells[: len(header)])
        elif has_only_text_columns:
            empty_row_numbers.append(row_number)
