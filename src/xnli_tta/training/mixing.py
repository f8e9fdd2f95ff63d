"""Combining training sets: by concatenation, by weight, or to match a target language distribution."""

import logging
from collections.abc import Sequence

import numpy as np
import pandas as pd

from xnli_tta.errors import InputError
from xnli_tta.options import split_list

log = logging.getLogger(__name__)


def mix_datasets(
    tables: Sequence[pd.DataFrame], weights: str | list[float] | None, language_shares: pd.Series | None, seed: int
) -> pd.DataFrame:
    generator = np.random.default_rng(seed)
    if weights:
        tables = _apply_weights(tables, list(map(float, split_list(weights))), generator)
    if language_shares is not None:
        tables = _match_language_shares(tables, language_shares, generator)
    if len(tables) > 1:
        log.info("Training rows from each data set: %s.", ", ".join(f"{len(table):,}" for table in tables))
    return pd.concat(tables, ignore_index=True)


def _apply_weights(
    tables: Sequence[pd.DataFrame], weights: list[float], generator: np.random.Generator
) -> list[pd.DataFrame]:
    """Return the first table unchanged, and samples of the remaining tables with sizes proportional to `weights`."""
    weighted_tables = [tables[0]]
    for table, weight in zip(tables[1:], weights[1:], strict=True):
        row_count = round(len(tables[0]) * weight / weights[0])
        weighted_tables.append(_sample_rows(table, row_count, generator))
    return weighted_tables


def _sample_rows(table: pd.DataFrame, row_count: int, generator: np.random.Generator) -> pd.DataFrame:
    """Sample without replacement, and repeat the permutation if `row_count` exceeds the table's length."""
    if not len(table):
        return table
    row_indices = np.resize(generator.permutation(len(table)), row_count)
    return table.iloc[np.sort(row_indices)]


def _match_language_shares(
    tables: Sequence[pd.DataFrame], shares: pd.Series, generator: np.random.Generator
) -> list[pd.DataFrame]:
    """Return the largest sample with the language `shares` that repeats no row. Earlier tables have priority."""
    available_counts = pd.concat(table["language"] for table in tables).value_counts()
    missing_languages = [code for code in shares.index if code not in available_counts]
    if len(missing_languages) == len(shares):
        raise InputError(
            f"--data.match has the languages {', '.join(missing_languages)}, and --data.train has none of them. "
            "Add training rows in one of them, or remove --data.match."
        )
    if missing_languages:
        log.info("--data.match ignores %s, in which --data.train has no rows.", ", ".join(missing_languages))
    shares = shares.drop(missing_languages)
    total_count = (available_counts[shares.index] / shares).min()
    remaining_counts = (shares * total_count).round().astype(int)
    summary = ", ".join(f"{code} {count:,}" for code, count in remaining_counts.items())
    log.info("Training rows in each language: %s.", summary)
    samples = []
    for table in tables:
        languages = table["language"].iloc[generator.permutation(len(table))]
        selected_languages = languages[languages.groupby(languages).cumcount() < languages.map(remaining_counts)]
        remaining_counts -= selected_languages.value_counts().reindex(remaining_counts.index, fill_value=0)
        samples.append(table.loc[selected_languages.index.sort_values()])
    return samples
