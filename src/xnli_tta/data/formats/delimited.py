"""CSV and TSV parsing, with RFC 4180 quoting or, as in the official NLI files, without quoting."""

import csv
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import IO, NamedTuple

from xnli_tta.data.columns import ColumnMapping, get_text_columns
from xnli_tta.errors import InputError

SEPARATORS = "\t,;|"
MAX_HEADER_LINES = 50
MAX_LINE_LENGTH = 2_000_000
CODE_FENCE_PATTERN = re.compile(r"```\w*\s*")
ENCODING_ADVICE = (
    'Save the file as UTF-8 ("CSV UTF-8" in a spreadsheet), or for examples pass its encoding, '
    "usually --encoding utf-16 or --encoding cp1252."
)
QUOTED_CELL_PATTERN = re.compile(r'"(?:[^"]|"")*"')
OFFICIAL_HEADER_PATTERN = re.compile(r"\t(sentence1_binary_parse|hypo)\t")


class HeaderScore(NamedTuple):
    """The sort key of a candidate header row. The row with the maximum key is selected."""

    has_text_columns: bool
    role_count: int


@dataclass(frozen=True)
class _Layout:
    header: list[str]
    header_line_number: int
    body_start: int  # the count of lines before the first data row
    separator: str
    is_quoted: bool
    skip_initial_space: bool


def read_bounded_lines(file: IO[str], location: str) -> Iterator[str]:
    """Yield the lines from the start of `file`, without a byte-order mark. Enforce `MAX_LINE_LENGTH`."""
    file.seek(0)
    for line_number, line in enumerate(iter(lambda: file.readline(MAX_LINE_LENGTH + 1), ""), start=1):
        if len(line) > MAX_LINE_LENGTH:
            raise InputError(
                f"{location}, line {line_number} is over the limit of {MAX_LINE_LENGTH:,} characters. "
                "Write one example per line."
            )
        if line_number == 1:
            line = line.removeprefix("\ufeff")
            if CODE_FENCE_PATTERN.fullmatch(line):
                raise InputError(f"{location}, line 1 is a Markdown code fence. Remove it and the closing ``` line.")
            if "\0" in line:
                raise InputError(f"{location}, line 1 contains NUL characters. {ENCODING_ADVICE}")
        yield line


def _split_line(line: str, separator: str) -> list[str]:
    with suppress(csv.Error):
        return next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
    return []


def score_header(cells: Sequence[str], preceding_rows: Iterable[Sequence[str]], columns: ColumnMapping) -> HeaderScore:
    roles = columns.find_roles(cells)
    # After a complete row of at least its width, a row with a single role name is a data row with a cell like "text".
    if len(roles) == 1 and len(cells) > 1 and any(len(row) >= len(cells) and all(row) for row in preceding_rows):
        return HeaderScore(False, 0)
    return HeaderScore(bool(get_text_columns(roles)), len(roles))


def _rank_header(rows: Sequence[Sequence[str]], index: int, columns: ColumnMapping) -> tuple[HeaderScore, int, int]:
    """Return the sort key of `rows[index]`: its score, its negated index (lowest for a title), and its cell count."""
    cells = rows[index]
    score = score_header(cells, rows[:index], columns)
    is_title = len(cells) <= 1 and not score.role_count
    return score, -len(rows) if is_title else -index, len(cells)


def _find_header(lines: list[str], columns: ColumnMapping) -> tuple[int, str]:
    """Return the line index and the separator of the highest-ranking header."""
    rows_by_separator = {separator: [_split_line(line, separator) for line in lines] for separator in SEPARATORS}
    ranks = {
        (index, separator): _rank_header(rows_by_separator[separator], index, columns)
        for index, separator in itertools.product(range(len(lines)), SEPARATORS)
    }
    header_index, separator = max(ranks, key=ranks.__getitem__)
    while header_index and "".join(lines[:header_index]).count('"') % 2 and lines[header_index].count('"') % 2:
        header_index -= 1  # an earlier cell of the header has a line break
    return header_index, separator


def _is_valid_single_column(lines: Iterable[str]) -> bool:
    with suppress(csv.Error):
        return all(len(cells) < 2 for cells in csv.reader(lines, delimiter="\t", strict=True))
    return False


def _uses_quoting(header_line: str, lines: Iterable[str]) -> bool:
    """Return True if the double quotes in a TSV are syntax, and False if they are literal characters.

    Parsed as syntax, an unmatched quote merges the following rows into one cell. Quotes are therefore literal if
    every line is a complete row and any cell violates RFC 4180 quoting.
    """
    is_official = bool(OFFICIAL_HEADER_PATTERN.search(header_line))
    has_literal_quote = False
    has_escaped_quote = False
    for line in lines:
        if not is_official and line.strip() and line.count("\t") != header_line.count("\t"):
            return True  # a cell contains a tab or a line break
        if '"' in line:
            cells = [cell.strip() for cell in line.split("\t") if '"' in cell]
            has_literal_quote = has_literal_quote or not all(QUOTED_CELL_PATTERN.fullmatch(cell) for cell in cells)
            has_escaped_quote = has_escaped_quote or '""' in line
            if is_official and has_literal_quote:
                return False
    # A fully quoted sentence is ambiguous. The official files are unquoted, unless a spreadsheet saved them again.
    return not has_literal_quote and (has_escaped_quote or not is_official)


def _has_initial_spaces(header_line: str, body_lines: Sequence[str], separator: str) -> bool:
    """Return True if a space follows each separator, and False if leading spaces belong to the cells."""
    if f"{separator} " in header_line:
        return True
    with suppress(csv.Error):
        return any(re.match(' +"', cell) for cells in csv.reader(body_lines, delimiter=separator) for cell in cells)
    return False


def _read_body_lines(file: IO[str], body_start: int, location: str) -> Iterator[str]:
    return itertools.islice(read_bounded_lines(file, location), body_start, None)


def _detect_layout(file: IO[str], columns: ColumnMapping, location: str) -> _Layout:
    first_lines = list(itertools.islice(read_bounded_lines(file, location), MAX_HEADER_LINES))
    if not any(line.strip() for line in first_lines):
        raise InputError(f"{location} is empty. Add a header line and at least one example.")
    header_index, separator = _find_header(first_lines, columns)
    header_reader = csv.reader(first_lines[header_index:], delimiter=separator, skipinitialspace=True)
    try:
        header = next(header_reader)
    except csv.Error as error:
        raise InputError(f"{location}, line {header_index + 1}: {error}. Correct the header.") from error
    body_start = header_index + header_reader.line_num
    header_line = first_lines[body_start - 1]
    skip_initial_space = _has_initial_spaces(header_line, first_lines[body_start:], separator)
    csv.field_size_limit(max(MAX_LINE_LENGTH, csv.field_size_limit()))

    # A single column has no separator that identifies the format, so the suffix (.csv or .csv.gz) is used.
    is_single_csv_column = len(header) == 1 and ".csv" in location[-7:].lower()
    is_quoted = (
        separator != "\t"
        or (is_single_csv_column and _is_valid_single_column(_read_body_lines(file, body_start, location)))
        or _uses_quoting(header_line, _read_body_lines(file, body_start, location))
    )
    return _Layout(header, header_index + 1, body_start, separator, is_quoted, skip_initial_space)


def read_delimited(file: IO[str], columns: ColumnMapping, location: str) -> Iterator[tuple[int, list[str]]]:
    """Yield the header and then each row, with the number of the line that it starts on."""
    layout = _detect_layout(file, columns, location)
    header = layout.header
    yield layout.header_line_number, header

    reader = csv.reader(
        _read_body_lines(file, layout.body_start, location),
        delimiter=layout.separator,
        quoting=csv.QUOTE_MINIMAL if layout.is_quoted else csv.QUOTE_NONE,
        skipinitialspace=layout.skip_initial_space,
        strict=True,
    )
    line_number = layout.body_start + 1
    incomplete_line_number = 0
    multiline_line_number = 0
    try:
        for cells in reader:
            last_line_number = layout.body_start + reader.line_num
            if "".join(cells[len(header) :]).strip():
                raise InputError(
                    f"{location}, line {line_number}: {len(cells)} cells under a header of {len(header)}. "
                    f"Enclose any text that contains {layout.separator!r} in double quotes."
                )
            if layout.separator == "\t":  # a writer that quotes never omits cells, so the quotes may be literal
                if not incomplete_line_number and len(cells) < len(header) and "".join(cells).strip():
                    incomplete_line_number = line_number
                if not multiline_line_number and last_line_number > line_number:
                    multiline_line_number = line_number
                if incomplete_line_number and multiline_line_number:
                    raise InputError(
                        f"{location}: line {incomplete_line_number} has too few cells, so the quote on line "
                        f"{multiline_line_number} may be literal or may open a multi-line cell. "
                        f"Add the missing cells to line {incomplete_line_number}."
                    )
            if len(header) == 1 or (cells and cells != header):  # concatenated files repeat the header
                yield line_number, cells + [""] * (len(header) - len(cells))
            line_number = last_line_number + 1
    except csv.Error as error:
        raise InputError(f"{location}, line {line_number}: {error}. Check for an unclosed double quote.") from error
