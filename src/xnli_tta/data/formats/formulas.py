"""Escaping and unescaping of CSV and TSV cells that a spreadsheet would evaluate as formulas."""

import re
from typing import Any

FORMULA_START = re.compile(r"'*\s*[=+@-]")
# Numbers and their intervals, ids, telephone numbers and mentions: none can call a function or read another file.
NON_FORMULA_PATTERN = re.compile(r"\s*([+-][\w.,%-]*( (to|±) [+-]?[\d.]+)?|\+[\d -]+|@[^(|!]*)\s*")


def escape_formula(cell: str) -> str:
    """Prefix an apostrophe to a formula, and to an already escaped cell, so that escaping is reversible."""
    return f"'{cell}" if FORMULA_START.match(cell) and not NON_FORMULA_PATTERN.fullmatch(cell) else cell


def unescape_formula(cell: Any) -> Any:
    """Invert `escape_formula`. A value that is not a string is returned unchanged."""
    return cell[1:] if isinstance(cell, str) and cell.startswith("'") and FORMULA_START.match(cell) else cell


def is_prediction_header(header: tuple[str, ...]) -> bool:
    """Return True for a table that `predict` wrote, even if columns were renamed or deleted."""
    has_probabilities = sum(name.startswith("p_") for name in header) > 1
    return "prediction" in header or ("status" in header and has_probabilities)
