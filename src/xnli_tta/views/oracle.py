"""XNLI's human English. The other languages were translated from it, so as a view it is an oracle."""

import pandas as pd

from xnli_tta.data.columns import get_text_columns
from xnli_tta.data.overlap import hash_rows

ITEM_KEY_COLUMNS = ["split", "id", "group"]
MIN_COMPARED_ROWS = 20
MIN_ORACLE_MATCH_RATE = 0.9  # a good machine translation reproduces a few percent of the pairs exactly


def find_parallel_english(examples: pd.DataFrame, english_examples: pd.DataFrame) -> pd.DataFrame:
    """Return the English text of each example that has exactly one English row with equal `ITEM_KEY_COLUMNS`."""
    texts = english_examples[get_text_columns(english_examples.columns)]
    if english_examples.empty:
        return texts
    english_keys = pd.util.hash_pandas_object(english_examples[ITEM_KEY_COLUMNS], index=False)
    example_keys = pd.util.hash_pandas_object(examples[ITEM_KEY_COLUMNS], index=False)
    unique_mask = ~english_keys.duplicated(keep=False).to_numpy()
    english_indices = pd.Index(english_keys[unique_mask]).get_indexer(example_keys)
    matched_mask = english_indices >= 0
    return texts[unique_mask].iloc[english_indices[matched_mask]].set_axis(examples.index[matched_mask])


def is_human_english(provided_texts: pd.DataFrame, human_english: pd.DataFrame, languages: pd.Series) -> bool:
    """Return True if `provided_texts` equal `human_english` on `MIN_ORACLE_MATCH_RATE` of one language's rows."""
    row_indices = provided_texts.index.intersection(human_english.index)
    if human_english.empty or row_indices.empty:
        return False
    equal_mask = hash_rows(provided_texts.loc[row_indices], normalize=False) == hash_rows(
        human_english.loc[row_indices], normalize=False
    )
    matches = pd.Series(equal_mask, row_indices).groupby(languages[row_indices])
    return bool(((matches.size() >= MIN_COMPARED_ROWS) & (matches.mean() >= MIN_ORACLE_MATCH_RATE)).any())
