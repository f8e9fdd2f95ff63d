"""Parallel rows: translations of one example, which have the same id in several languages."""

import numpy as np
import pandas as pd

from xnli_tta.data.columns import get_text_columns

MIN_LABEL_AGREEMENT = 0.9
MIN_COMPARED_ROWS = 8  # with fewer rows, labels and lengths can agree by chance
MIN_LENGTH_CORRELATION = 0.6  # of log lengths, which for translations is about 0.9
MAX_SAMPLE_SIZE = 500
MAX_LABEL_PREDICTABILITY = 0.8


def find_source_rows(table: pd.DataFrame) -> np.ndarray:
    """Return for each row the index of the row that it translates, or its own index. English rows are the sources.

    Equal ids are insufficient, since unrelated rows of each language may have the same row numbers.
    """
    source_indices = np.arange(len(table))
    if table["language"].nunique() < 2 or table["id"].is_unique:
        return source_indices
    rows = pd.DataFrame({"language": table["language"].to_numpy(), "id": pd.factorize(table["id"])[0]})
    rows = rows[(table["id"] != "").to_numpy() & ~rows.duplicated(keep=False)]
    label_codes = pd.factorize(table["label"])[0]
    corpora: list[pd.Series] = []  # for each set of parallel languages, the source row of each id
    for _, language_rows in sorted(rows.groupby("language"), key=lambda item: (item[0] != "en", item[0])):
        rows_by_id = pd.Series(language_rows.index, language_rows["id"])
        for corpus_index, corpus in enumerate(corpora):
            is_shared = rows_by_id.index.isin(corpus.index)
            shared_rows = rows_by_id[is_shared].to_numpy()
            source_rows = corpus[rows_by_id.index[is_shared]].to_numpy()
            coverage = len(shared_rows) / min(len(rows_by_id), len(corpus))
            if coverage and _are_rows_parallel(table, label_codes, shared_rows, source_rows, coverage):
                source_indices[shared_rows] = source_rows
                corpora[corpus_index] = pd.concat([corpus, rows_by_id[~is_shared]])
                break
        else:
            corpora.append(rows_by_id)
    return source_indices


def _are_rows_parallel(
    table: pd.DataFrame, label_codes: np.ndarray, row_indices: np.ndarray, source_indices: np.ndarray, coverage: float
) -> bool:
    """Return True if the labels agree, and the ids, label order or text lengths exclude chance agreement."""
    is_labelled = (label_codes[row_indices] >= 0) & (label_codes[source_indices] >= 0)
    labels = label_codes[row_indices[is_labelled]]
    source_labels = label_codes[source_indices[is_labelled]]
    if len(labels) and (labels == source_labels).mean() < MIN_LABEL_AGREEMENT:
        return False
    if coverage >= 0.5 and not _are_row_numbers(table["id"].iloc[row_indices]):
        return True
    if len(labels) >= MIN_COMPARED_ROWS and _measure_predictability(labels) < MAX_LABEL_PREDICTABILITY:
        return True
    if len(row_indices) < MIN_COMPARED_ROWS:
        return False
    lengths = _measure_log_lengths(table, row_indices)
    source_lengths = _measure_log_lengths(table, source_indices)
    if not np.ptp(lengths) or not np.ptp(source_lengths):
        return False
    return bool(np.corrcoef(lengths, source_lengths)[0, 1] >= MIN_LENGTH_CORRELATION)


def _are_row_numbers(ids: pd.Series) -> bool:
    """Return True for nearly consecutive numbers, with or without a prefix such as `row-`."""
    digits = ids.iloc[:MAX_SAMPLE_SIZE].str.extract(r"^\D*([0-9]{1,15})(?:\.0+)?$", expand=False)
    if digits.hasnans:
        return False
    numeric_ids = digits.astype("int64")
    return bool(numeric_ids.max() - numeric_ids.min() < 2 * len(ids))


def _measure_predictability(labels: np.ndarray) -> float:
    """Return the fraction of `labels` predictable from the previous label: near 1 if sorted, cyclic or skewed."""
    transition_counts = pd.DataFrame({"previous": labels[:-1], "next": labels[1:]}).value_counts()
    return transition_counts.groupby("previous").max().sum() / (len(labels) - 1)


def _measure_log_lengths(table: pd.DataFrame, row_indices: np.ndarray) -> np.ndarray:
    sample_indices = row_indices[:MAX_SAMPLE_SIZE]
    lengths = [list(map(len, table[name].iloc[sample_indices].tolist())) for name in get_text_columns(table.columns)]
    return np.log1p(np.sum(lengths, axis=0))
