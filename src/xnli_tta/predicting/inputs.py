"""Converting the arguments of a `Predictor` call into texts and language codes."""

import reprlib
from collections.abc import Mapping
from typing import Any

import pandas as pd

from xnli_tta.data.columns import PAIR_COLUMNS, SINGLE_COLUMNS, VIEW_COLUMN, ColumnMapping, get_text_columns
from xnli_tta.data.formats.tables import MAX_CELL_LENGTH, create_length_error
from xnli_tta.data.languages import is_language_placeholder, parse_language_tag
from xnli_tta.data.text import Text
from xnli_tta.errors import InputError


def select_role_columns(data: pd.DataFrame | Mapping[str, Any], columns: ColumnMapping) -> pd.DataFrame:
    """Return the text, translation and language columns of `data`, named by role."""
    if isinstance(data, Mapping):
        raise InputError(
            f"`examples` is a {type(data).__name__}. "
            "Pass a string, a pair in a tuple, a list of either, a DataFrame or one split of a Dataset."
        )
    indices_by_role = columns.require_roles(list(map(str, data.columns)), "The table")
    role_columns = {
        role: data.iloc[:, index].astype("str").fillna("").str.strip().array
        for role, index in indices_by_role.items()
        if role in (*get_text_columns(indices_by_role), "language") or VIEW_COLUMN.fullmatch(role)
    }
    return pd.DataFrame(role_columns)


def parse_text(example: Any, index: int) -> Text:
    segments = example if isinstance(example, tuple | list) else (example,)
    segments = tuple(segment if isinstance(segment, str) or not _is_missing(segment) else "" for segment in segments)
    if len(segments) not in (len(SINGLE_COLUMNS), len(PAIR_COLUMNS)) or not all(
        isinstance(segment, str) for segment in segments
    ):
        raise InputError(f"Example {index} is neither a string nor a pair of strings: {reprlib.repr(example)}.")
    if max(map(len, segments)) > MAX_CELL_LENGTH:
        raise create_length_error("The input", index, "a text")
    try:
        "".join(segments).encode()
    except UnicodeEncodeError as error:
        raise InputError(f"Example {index} is not valid Unicode: {error}.") from error
    return tuple(segment.strip() for segment in segments)


def _is_missing(value: Any) -> bool:
    return pd.api.types.is_scalar(value) and pd.isna(value)


def parse_language(name: Any) -> str:
    """Return the language tag, or "" if `name` is not a string or is a placeholder such as `unknown`."""
    if not isinstance(name, str) or is_language_placeholder(name):
        return ""
    return parse_language_tag(name, "language")
