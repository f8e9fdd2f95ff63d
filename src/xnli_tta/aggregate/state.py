"""Validation of the values in aggregator.json. Each function raises a ValueError that names the key and the value."""

import reprlib
from collections.abc import Collection
from typing import Any

import numpy as np

MAX_PARAMETER_VALUE = 1e6  # far above any fitted value, and far below float32 overflow


def require_valid(condition: Any, key: str, value: Any) -> None:
    if not condition:
        raise ValueError(f"{key} has the invalid value {reprlib.repr(value)}")


def parse_names(value: Any, key: str, allowed_names: Collection[str] | None = None) -> tuple[str, ...]:
    """Return a list of distinct strings as a tuple. With `allowed_names`, it must be a non-empty subset of them."""
    require_valid(isinstance(value, list) and all(isinstance(name, str) for name in value), key, value)
    require_valid(len(set(value)) == len(value), key, value)
    require_valid(allowed_names is None or (value and set(value) <= set(allowed_names)), key, value)
    return tuple(value)


def read_numbers(value: Any, key: str, count: int, minimum: float = -MAX_PARAMETER_VALUE) -> np.ndarray:
    require_valid(isinstance(value, list) and len(value) == count, key, value)
    for number in value:
        require_valid(type(number) in (int, float) and minimum <= number <= MAX_PARAMETER_VALUE, key, number)
    return np.array(value, dtype=float)
