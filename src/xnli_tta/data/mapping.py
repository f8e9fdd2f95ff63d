"""Element-wise mapping of a low-cardinality string column."""

from collections.abc import Callable

import pandas as pd


def map_distinct(values: pd.Series, convert: Callable[[str], str | None]) -> pd.Series:
    """Call `convert` once for each distinct value. `Series.map` would create a Python object for each row."""
    codes, distinct_values = pd.factorize(values)
    converted_values = pd.array([convert(value) for value in distinct_values], "str")
    return pd.Series(converted_values.take(codes, allow_fill=True), values.index, name=values.name)
