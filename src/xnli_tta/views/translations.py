"""Provided translations, and reading them from view columns such as `premise_en`."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pandas as pd

from xnli_tta.data.columns import VIEW_COLUMN, get_text_columns
from xnli_tta.data.examples import is_text_column, remove_scripts
from xnli_tta.data.languages import find_language
from xnli_tta.data.stored import take_rows
from xnli_tta.views.screening import Rejections

COLUMN_SOURCE = "columns"  # the source name of view columns
FILE_COLUMNS_HINT = (
    "language, view_language, source_premise, source_hypothesis, premise, hypothesis (or source_text and text)"
)


@dataclass(frozen=True)
class ProvidedTranslations:
    """One source's texts in one language."""

    source: str
    language: str
    texts: pd.DataFrame  # indexed by the rows of the examples that they translate
    variant: str = ""  # the view's name, for a round trip or a beam hypothesis
    rejections: Rejections = field(default_factory=Rejections)

    @property
    def stem(self) -> str:
        return get_source_stem(self.source)


def get_source_stem(source: str) -> str:
    return Path(source.removesuffix(".gz")).stem


def find_complete_rows(texts: pd.DataFrame, source_texts: pd.DataFrame) -> np.ndarray:
    """Return a mask of the rows of `texts` with no null cell, and no empty cell where `source_texts` has text."""
    complete_mask = np.ones(len(texts), bool)
    for column, source_column in zip(texts, source_texts, strict=True):
        complete_mask &= texts[column].notna().to_numpy()
        complete_mask &= (texts[column] != "").to_numpy() | (source_texts[source_column] == "").to_numpy()
    return complete_mask


def find_view_columns(examples: pd.DataFrame) -> Iterator[tuple[str, list[str]]]:
    """Yield the language and the column names of each view in columns such as `premise_en`."""
    for suffix in dict.fromkeys(match[2] for name in examples.columns if (match := VIEW_COLUMN.fullmatch(name))):
        column_names = [f"{column}_{suffix}" for column in get_text_columns(examples.columns)]
        language = find_language(suffix)
        if language and set(column_names) <= set(examples.columns):
            yield language, column_names


def read_column_translations(examples: pd.DataFrame) -> Iterator[ProvidedTranslations]:
    source_texts = examples[get_text_columns(examples.columns)]
    for language, column_names in find_view_columns(examples):
        source_languages = remove_scripts(examples["language"])
        texts = examples[column_names].set_axis(source_texts.columns, axis=1)
        complete_mask = find_complete_rows(texts, source_texts)
        screened_mask = complete_mask & (source_languages != language).to_numpy()
        rejections = Rejections()
        rejected_mask = rejections.find_rejected_rows(texts, source_texts, source_languages, language, screened_mask)
        texts = take_rows(texts, np.flatnonzero(complete_mask & ~rejected_mask), is_text_column)
        yield ProvidedTranslations(COLUMN_SOURCE, language, texts, rejections=rejections)
