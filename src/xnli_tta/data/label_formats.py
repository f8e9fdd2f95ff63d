"""Detection of labels that are not single classes: lists, joined tags and scores."""

import ast
import json
import re
import warnings
from collections.abc import Collection, Iterable

from xnli_tta.data.messages import format_values
from xnli_tta.errors import InputError

MULTI_LABEL_MESSAGE = "Multi-label classification is not supported: keep one label in each row."
ADJACENT_STRINGS_PATTERN = re.compile(r"""(?<=['"])\s+(?=['"])""")  # NumPy prints ['a' 'b']
TAG_SEPARATOR = re.compile(r"\s*[;|#\n]\s*")
# These also occur in class names, such as science/technology.
AMBIGUOUS_TAG_SEPARATOR = re.compile(r"\s*[;|#\n,/+&]\s*")
DECIMAL = re.compile(r"[+-]?(\d*[.,]\d+|\d+)([eE][+-]?\d+)?%?")
THOUSANDS_PATTERN = re.compile(r"[1-9]\d{0,2}(,\d{3})+")
MAX_DECIMAL_CLASSES = 10  # half-star ratings have 10 values


def parse_label_list(cell: str) -> list[str] | None:
    """Return the distinct items of a list in JSON or Python syntax, or None if `cell` is not a list."""
    if not (cell.startswith("[") and cell.endswith("]")):
        return None
    try:
        items = json.loads(cell)
    except ValueError, RecursionError:
        try:
            with warnings.catch_warnings(action="ignore"):  # SyntaxWarning for an invalid escape sequence
                items = ast.literal_eval(ADJACENT_STRINGS_PATTERN.sub(", ", cell))
        except ValueError, SyntaxError, TypeError, RecursionError, MemoryError:
            items = re.split(r"\s*,\s*|(?<=\d)\s+(?=\d)", cell[1:-1])  # [a, b] or [0 1]
            if len(items) < 2:
                return None
    if any(isinstance(item, list | dict) for item in items):  # spans or weighted labels
        return [str(item) for item in items] + [""]
    return list(dict.fromkeys(str(item).strip() for item in items if item is not None))


def find_joined_tags(labels: Iterable[str]) -> tuple[str, list[str]] | None:
    """Return a label such as `billing;shipping` and its tags, if the other labels indicate multiple tags."""
    labels_by_key = {label.casefold(): label for label in labels}
    tag_sets: set[frozenset[str]] = set()
    for key, label in labels_by_key.items():
        tags = AMBIGUOUS_TAG_SEPARATOR.split(key)
        if len(set(tags)) < 2 or not all(tags) or THOUSANDS_PATTERN.fullmatch(key):
            continue
        is_reordered = frozenset(tags) in tag_sets
        tag_sets.add(frozenset(tags))
        has_separate_tag = any(tag in labels_by_key for tag in TAG_SEPARATOR.split(key) if tag != key)
        if is_reordered or has_separate_tag or all(tag in labels_by_key for tag in tags):
            return label, AMBIGUOUS_TAG_SEPARATOR.split(label)
    return None


def require_not_scores(labels: Collection[str], location: str) -> None:
    """Reject decimal `labels` if there are over `MAX_DECIMAL_CLASSES` distinct values, or all are in [-1, 1]."""
    numeric_labels = [label for label in labels if DECIMAL.fullmatch(label)]
    fractional_labels = [label for label in numeric_labels if not _parse_decimal(label).is_integer()]
    if not fractional_labels or 2 * len(numeric_labels) <= len(labels):
        return
    if len(numeric_labels) > MAX_DECIMAL_CLASSES or all(abs(_parse_decimal(label)) <= 1 for label in numeric_labels):
        raise InputError(
            f"{location}: the labels are scores, not classes: {format_values(fractional_labels)}. "
            "Regression is not supported. "
            "Bin the scores into classes, or if each value is a class, list them all in --data.labels."
        )


def _parse_decimal(label: str) -> float:
    if THOUSANDS_PATTERN.fullmatch(label):
        return float(label.replace(",", ""))
    number = float(label.replace(",", ".").removesuffix("%"))
    return number / 100 if label.endswith("%") and not number.is_integer() else number
