"""Removal of provided translations that are error cells, placeholders, outage messages or refusals."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import pandas as pd
import pyarrow as pa

from xnli_tta.core.redaction import redact_secrets
from xnli_tta.data.stored import take_texts
from xnli_tta.translation.non_translations import find_non_translations

SCREENING_BATCH_SIZE = 20_000
MAX_SAMPLE_LENGTH = 70


@dataclass
class Rejections:
    """The rows of one source that are rejected as non-translations."""

    counts: Counter[str] = field(default_factory=Counter)  # by reason
    sample_text: str = ""

    def format_summary(self) -> str:
        reasons = ", ".join(f"{count:,} {reason}" for reason, count in self.counts.most_common())
        return f"{self.counts.total():,} rows contain no translation ({reasons}), such as {self.sample_text!r}"

    def find_rejected_rows(
        self,
        texts: pd.DataFrame,
        source_texts: pd.DataFrame,
        source_languages: pd.Series,
        target_language: str,
        screened_mask: np.ndarray,
    ) -> np.ndarray:
        """Return a mask of the non-translations among the `screened_mask` rows of `texts`, and update `counts`."""
        rejected_mask = np.zeros(len(texts), bool)
        for language, row_indices in _iterate_batches(source_languages, screened_mask):
            outputs = _flatten_cells(texts, row_indices)
            reasons = find_non_translations(
                _flatten_cells(source_texts, row_indices), outputs, language, target_language
            )
            reason_by_row = {row_indices[index % len(row_indices)]: reason for index, reason in reasons.items()}
            rejected_mask[list(reason_by_row)] = True
            self.counts.update(reason_by_row.values())
            if reasons and not self.sample_text:
                self.sample_text = redact_secrets(outputs[min(reasons)].as_py())[:MAX_SAMPLE_LENGTH]
        return rejected_mask


def _iterate_batches(languages: pd.Series, mask: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
    """Yield a language and row indices, for batches of equal size that partition the rows in `mask`."""
    language_indices, distinct_languages = pd.factorize(languages)
    for language_index, language in enumerate(distinct_languages):
        language_rows = np.flatnonzero(mask & (language_indices == language_index))
        if len(language_rows):
            for row_indices in np.array_split(language_rows, math.ceil(len(language_rows) / SCREENING_BATCH_SIZE)):
                yield language, row_indices


def _flatten_cells(table: pd.DataFrame, row_indices: np.ndarray) -> pa.Array:
    """Return the cells at `row_indices` column by column, with an empty string for a missing value."""
    columns = take_texts(table, list(table.columns), row_indices).columns
    return pa.concat_arrays([chunk for column in columns for chunk in column.chunks]).fill_null("")
