"""The objects of a JSON Lines file or of one JSON array, decoded one at a time."""

import json
import re
from collections.abc import Iterator
from decimal import Decimal
from typing import IO, Any

from xnli_tta.data.formats.delimited import MAX_LINE_LENGTH, read_bounded_lines
from xnli_tta.errors import InputError

WHITESPACE_PATTERN = re.compile(r"[ \t\r\n]*")
SURROGATE_ESCAPE_PATTERN = re.compile(r"\\u[dD][89a-fA-F]")
SNIFF_LENGTH = 4096


def read_json_records(file: IO[str], location: str, parse_numbers: bool) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yield each object with its line number or 1-based array index. Numbers are strings unless `parse_numbers`."""
    if parse_numbers:
        decoder = json.JSONDecoder(parse_float=_parse_exact_float, parse_int=_parse_exact_integer)
    else:
        decoder = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=lambda _: None)
    is_array = file.read(SNIFF_LENGTH).removeprefix("\ufeff").lstrip().startswith("[")
    unit = "item" if is_array else "line"
    decode_records = _decode_array if is_array else _decode_lines
    for record_number, record, text in decode_records(file, decoder, location):
        if not isinstance(record, dict):
            raise InputError(f"{location}, {unit} {record_number}: each {unit} must be one JSON object.")
        if SURROGATE_ESCAPE_PATTERN.search(text):
            try:
                json.dumps(record, ensure_ascii=False, default=str).encode()
            except UnicodeEncodeError as error:
                raise InputError(
                    f"{location}, {unit} {record_number}: {error.object[error.start]!a} is half of a surrogate pair, "
                    "which is not valid Unicode. Remove it, or restore the other half."
                ) from error
        yield record_number, record


def _parse_exact_float(text: str) -> float | Decimal:
    value = float(text)
    return value if repr(value) == text else Decimal(text)


def _parse_exact_integer(text: str) -> int | Decimal:
    return int(text) if len(text) < 640 else Decimal(text)  # int() rejects thousands of digits


def _decode_lines(file: IO[str], decoder: json.JSONDecoder, location: str) -> Iterator[tuple[int, Any, str]]:
    for line_number, line in enumerate(read_bounded_lines(file, location), start=1):
        if text := line.strip():
            try:
                record = decoder.decode(text)
            except (ValueError, RecursionError) as error:
                raise _create_syntax_error(location, line_number, getattr(error, "msg", str(error)), text) from error
            yield line_number, record, text


def _create_syntax_error(location: str, line_number: int, reason: str, text: str) -> InputError:
    return InputError(
        f"{location}, line {line_number}: not valid JSON ({reason}) at {text[:40]!r}. "
        "Write one object per line, or one array of objects, with no comments, trailing commas or code fences."
    )


class _TextWindow:
    """A sliding window that contains at least `MAX_LINE_LENGTH` characters after `index`, or the rest of the file."""

    def __init__(self, file: IO[str]) -> None:
        file.seek(0)
        self.file = file
        self.text = file.read(1).removeprefix("\ufeff")
        self.index = 0
        self.discarded_line_count = 0
        self.is_exhausted = False

    def peek_character(self) -> str:
        """Skip whitespace and return the next character, or "" at the end of the file."""
        while True:
            self.index = WHITESPACE_PATTERN.match(self.text, self.index).end()  # type: ignore[union-attr]
            if self.is_exhausted or len(self.text) - self.index >= MAX_LINE_LENGTH:
                return self.text[self.index : self.index + 1]
            chunk = self.file.read(2 * MAX_LINE_LENGTH)
            self.is_exhausted = len(chunk) < 2 * MAX_LINE_LENGTH
            self.discarded_line_count += self.text.count("\n", 0, self.index)
            self.text = self.text[self.index :] + chunk
            self.index = 0

    def create_error(self, location: str, reason: str, index: int) -> InputError:
        line_number = self.discarded_line_count + self.text.count("\n", 0, index) + 1
        return _create_syntax_error(location, line_number, reason, self.text[index : index + 40])


def _decode_array(file: IO[str], decoder: json.JSONDecoder, location: str) -> Iterator[tuple[int, Any, str]]:
    window = _TextWindow(file)
    window.peek_character()
    window.index += 1  # the opening bracket
    item_number = 0
    while window.peek_character() != "]":
        if item_number:
            if window.peek_character() != ",":
                raise window.create_error(location, "Expecting ',' or ']'", window.index)
            window.index += 1
            window.peek_character()
        item_number += 1
        start = window.index
        try:
            record, window.index = decoder.raw_decode(window.text, start)
        except (ValueError, RecursionError) as error:
            reason = getattr(error, "msg", str(error))
            if not window.is_exhausted:
                reason += f", or item {item_number} is over the limit of {MAX_LINE_LENGTH:,} characters"
            raise window.create_error(location, reason, getattr(error, "pos", start)) from error
        yield item_number, record, window.text[start : window.index]
    window.index += 1
    if window.peek_character():
        raise window.create_error(location, "Extra data after the array", window.index)
