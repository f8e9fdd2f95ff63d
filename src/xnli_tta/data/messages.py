"""Formatting of values and locations for error messages."""

import os
from collections.abc import Iterable

from xnli_tta.errors import InputError

MAX_LISTED_VALUES = 10
MAX_VALUE_LENGTH = 40


class RowError(InputError):
    """An invalid value in one row. `row_number` lets a caller that concatenated files report the source file."""

    def __init__(self, location: str, row_number: int, reason: str) -> None:
        super().__init__(f"{location}, row {row_number}: {reason}")
        self.row_number = row_number
        self.reason = reason


def format_values(values: Iterable[str], quote: bool = False) -> str:
    """Join values with commas, truncating both the list and each value."""
    all_values = list(values)
    listed_values = [value[:MAX_VALUE_LENGTH] for value in all_values[:MAX_LISTED_VALUES]]
    text = ", ".join(map(repr, listed_values) if quote else listed_values)
    omitted_count = len(all_values) - len(listed_values)
    return f"{text} and {omitted_count:,} more" if omitted_count else text


def format_path(path: object) -> str:
    """Return a path as valid Unicode, with escapes for the bytes of a file name that is not UTF-8."""
    return os.fsencode(str(path)).decode(errors="backslashreplace")
