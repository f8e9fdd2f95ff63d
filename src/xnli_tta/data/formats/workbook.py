"""The rows of an xlsx file."""

import itertools
import re
import warnings
import zipfile
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

lazy import openpyxl
lazy from openpyxl.cell.read_only import EMPTY_CELL

from xnli_tta.data.columns import ColumnMapping
from xnli_tta.data.formats.delimited import MAX_HEADER_LINES, HeaderScore, score_header
from xnli_tta.data.formats.limits import get_expansion_limit, require_within_limit
from xnli_tta.errors import InputError

MAX_SHEET_ROWS = 1_048_576
CONTROL_ESCAPE_PATTERN = re.compile("_x(00[01][0-9A-F])_")


class _Header(NamedTuple):
    row_number: int
    names: list[str]
    score: HeaderScore


def read_sheet(file: IO[bytes], columns: ColumnMapping, location: str) -> Iterator[tuple[int, list[Any]]]:
    """Yield the header and then each row, with its number, from the only sheet that has text columns."""
    size_limit = get_expansion_limit(file)
    with zipfile.ZipFile(file) as archive:  # zipfile reads no more of a member than its declared size
        require_within_limit(sum(member.file_size for member in archive.infolist()), size_limit, location)
    try:
        sheet, header = _select_sheet(file, columns, size_limit, location)
        names = header.names
        while names and not names[-1]:
            names.pop()
        yield header.row_number, names
        rows = _iterate_rows(file, sheet, size_limit, location)
        for row_number, cells in itertools.islice(rows, header.row_number, None):
            if any(cell is not None for cell in cells[len(names) :]):
                raise InputError(f"{location}, row {row_number} has a cell beyond the header. Add a column name.")
            yield row_number, cells + [None] * (len(names) - len(cells))
    except (KeyError, ValueError, SyntaxError, TypeError) as error:  # raised for a zip that is not a valid workbook
        raise InputError(f"Cannot read {location} as a workbook: {error}. Save it again as xlsx or CSV.") from error


def _select_sheet(file: IO[bytes], columns: ColumnMapping, size_limit: int, location: str) -> tuple[Any, _Header]:
    with warnings.catch_warnings(action="ignore"):  # openpyxl warns of styles and extensions, which are not read
        workbook = openpyxl.load_workbook(file, read_only=True, data_only=True)
        headers = {
            sheet: _find_header(_iterate_rows(file, sheet, size_limit, location), columns)
            for sheet in workbook.worksheets
            if sheet.sheet_state == "visible"
        }
    titles = [sheet.title for sheet, header in headers.items() if header.score.has_text_columns]
    if len(titles) > 1:
        raise InputError(f"{location} has examples on several sheets: {', '.join(titles)}. Save each as a file.")
    sheet = max(headers, key=lambda sheet: _rank_header(headers[sheet]))
    return sheet, headers[sheet]


def _rank_header(header: _Header) -> tuple[HeaderScore, bool]:
    return header.score, any(header.names)


def _find_header(rows: Iterator[tuple[int, list[Any]]], columns: ColumnMapping) -> _Header:
    """Return the highest-ranking of the first `MAX_HEADER_LINES` rows, and the earliest in a tie."""
    first_rows = [
        ["" if cell is None else str(cell) for cell in cells] for _, cells in itertools.islice(rows, MAX_HEADER_LINES)
    ]
    candidates = (
        _Header(index + 1, names, score_header(names, first_rows[:index], columns))
        for index, names in enumerate(first_rows)
    )
    return max(candidates, key=_rank_header, default=_Header(0, [], HeaderScore(False, 0)))


def _iterate_rows(file: IO[bytes], sheet: Any, size_limit: int, location: str) -> Iterator[tuple[int, list[Any]]]:
    sheet.reset_dimensions()  # the stored dimensions may be incorrect
    formula_rows = _iterate_formula_rows(file, sheet.title)
    expanded_size = 0
    for row_number, row in enumerate(sheet.iter_rows(), start=1):
        if row_number > MAX_SHEET_ROWS:
            raise InputError(f"{location} has a row beyond a sheet's limit of {MAX_SHEET_ROWS:,} rows. Save it as CSV.")
        if any(cell.value is None and cell is not EMPTY_CELL and cell.data_type == "n" for cell in row):
            # A script stores the text "=) great" as a formula with no cached value, so read the formula's source.
            formula_row = next(cells for formula_row_number, cells in formula_rows if formula_row_number == row_number)
            row = [formula if cell.value is None else cell for cell, formula in zip(row, formula_row, strict=True)]
        values = list(map(_get_cell_value, row))
        # Repeated shared strings and implicit empty cells are not counted in the zip's declared sizes.
        expanded_size += len(values) + sum(len(value) for value in values if isinstance(value, str))
        require_within_limit(expanded_size, size_limit, location)
        yield row_number, values


def _iterate_formula_rows(file: IO[bytes], sheet_title: str) -> Iterator[tuple[int, Any]]:
    """Yield the rows with formula sources instead of cached values. The workbook is loaded on first use."""
    with warnings.catch_warnings(action="ignore"):
        sheet = openpyxl.load_workbook(file, read_only=True)[sheet_title]
    sheet.reset_dimensions()
    yield from enumerate(sheet.iter_rows(), start=1)


def _get_cell_value(cell: Any) -> Any:
    value = cell.value
    if type(value) is int and re.fullmatch("00+", cell.number_format or ""):  # a zero-padded id, such as 007
        return f"{value:0{len(cell.number_format)}}"
    if isinstance(value, str):
        return CONTROL_ESCAPE_PATTERN.sub(lambda match: chr(int(match[1], 16)), value)
    return value
