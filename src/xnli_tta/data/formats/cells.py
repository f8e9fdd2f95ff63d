"""Columns formatted as the fields of a CSV, TSV or JSON Lines file."""

import json
import math
from collections.abc import Sequence
from decimal import Decimal
from typing import Any, NoReturn

import pyarrow as pa
import pyarrow.compute as pc

from xnli_tta.data.formats.formulas import escape_formula

type Column = pa.Array | Sequence[Any]  # a sequence contains Python values, whose types may differ from row to row
TEXT_TYPE = pa.large_string()
# In RE2 syntax, a superset of the cells that `escape_formula` changes.
FORMULA_CANDIDATE_PATTERN = r"^['\pZ\pC]*[=+@-]"


def _reject_value(value: Any) -> NoReturn:
    raise ValueError(f"{type(value).__name__} is not a JSON type")


_encode_strict_json = json.JSONEncoder(ensure_ascii=False, allow_nan=False, default=_reject_value).encode


def format_json(value: Any) -> str:
    """Return valid JSON: NaN and infinity become null, a Decimal keeps its digits, and other types become strings."""
    if value is None:
        return "null"
    if type(value) is int:  # fast path: the encoder has a high per-call overhead
        return str(value)
    try:
        return _encode_strict_json(value)
    except ValueError, TypeError:
        if isinstance(value, dict):
            members = (f"{format_json(str(key))}: {format_json(item)}" for key, item in value.items())
            return f"{{{', '.join(members)}}}"
        if isinstance(value, list | tuple):
            return f"[{', '.join(map(format_json, value))}]"
        if isinstance(value, Decimal):
            return str(value)
        if isinstance(value, float) and not math.isfinite(value):
            return "null"
        return format_json(str(value))


def format_text(value: Any) -> str:
    if isinstance(value, list | dict):
        return format_json(value)
    return "" if value is None else str(value)


def list_values(column: Column) -> Sequence[Any]:
    return column.to_pylist() if isinstance(column, pa.Array) else column


def concatenate_strings(*parts: pa.Array | str, separator: str = "") -> pa.Array:
    """Join text arrays and constant strings, element by element."""
    operands = [pa.scalar(part, TEXT_TYPE) if isinstance(part, str) else part for part in (*parts, separator)]
    return pc.binary_join_element_wise(*operands)


def _is_numeric(column: Column) -> bool:
    if not isinstance(column, pa.Array):
        return False
    return pa.types.is_integer(column.type) or column.type in (pa.float32(), pa.float64())


def _is_text(column: Column) -> bool:
    return isinstance(column, pa.Array) and column.type in (pa.string(), TEXT_TYPE, pa.string_view())


def _format_numbers(column: pa.Array) -> pa.Array:
    texts = column.cast(TEXT_TYPE)
    if pa.types.is_integer(column.type):
        return texts
    # Arrow writes 1.0 as 1, which readers would parse as an integer.
    integral_mask = pc.ascii_is_decimal(pc.ascii_ltrim(texts, "-"))
    return pc.if_else(integral_mask, concatenate_strings(texts, ".0"), texts)


def format_text_column(column: Column) -> pa.Array:
    """Return the column as strings, in which missing values stay null."""
    if _is_numeric(column):
        return _format_numbers(column)
    if isinstance(column, pa.Array) and _is_text(column):
        return column.cast(TEXT_TYPE)
    values = list_values(column)
    if not set(map(type, values)) <= {str, type(None)}:
        values = [None if value is None else format_text(value) for value in values]
    return pa.array(values, TEXT_TYPE)


def format_delimited_column(column: Column, separator: str) -> pa.Array:
    """Return the column's fields, with formulas escaped and with quotes where RFC 4180 requires them."""
    fields = format_text_column(column).fill_null("")
    if _is_numeric(column):
        return fields
    formula_mask = pc.match_substring_regex(fields, FORMULA_CANDIDATE_PATTERN)
    if formula_mask.true_count:
        escaped_fields = list(map(escape_formula, fields.filter(formula_mask).to_pylist()))
        fields = pc.replace_with_mask(fields, formula_mask, pa.array(escaped_fields, TEXT_TYPE))
    quote_mask = pc.match_substring_regex(fields, f'[{separator}"\r\n]')
    if quote_mask.true_count:
        quoted_fields = concatenate_strings('"', pc.replace_substring(fields, '"', '""'), '"')
        fields = pc.if_else(quote_mask, quoted_fields, fields)
    return fields


def format_json_column(column: Column) -> pa.Array:
    """Return the JSON text of each value."""
    if _is_numeric(column):
        return pc.if_else(pc.is_finite(column), _format_numbers(column), None).fill_null("null")
    return pa.array(list(map(format_json, list_values(column))), TEXT_TYPE)
