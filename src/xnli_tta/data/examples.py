"""The example table: `language`, `id`, `group`, `label`, and `premise` and `hypothesis` or `text`.

View columns such as `premise_en` are preserved, and so is `pair_id` in XNLI's official files.
"""

import logging
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from xnli_tta.core.storage import compute_fingerprint
from xnli_tta.data.columns import PAIR_COLUMNS, SINGLE_COLUMNS, VIEW_COLUMN, get_text_columns, is_official_xnli
from xnli_tta.data.detection import detect_languages
from xnli_tta.data.groups import assign_groups
from xnli_tta.data.label_formats import DECIMAL
from xnli_tta.data.labels import parse_labels
from xnli_tta.data.languages import (
    UNKNOWN_LANGUAGE,
    describe_unknown_language,
    find_language_tag,
    get_base_language,
    is_language_placeholder,
    parse_language_tag,
)
from xnli_tta.data.mapping import map_distinct
from xnli_tta.data.messages import RowError
from xnli_tta.data.overlap import HASH_BATCH_SIZE, hash_columns
from xnli_tta.data.sources import Source, get_column_mapping, get_requested_languages, locate_row, read_source
from xnli_tta.data.stored import concatenate_batches, take_rows
from xnli_tta.data.text import Text
from xnli_tta.errors import InputError
from xnli_tta.options import DataOptions, split_list

log = logging.getLogger(__name__)

# The whitespace of str.split, except a single space, which is the common case and needs no replacement.
IRREGULAR_SPACING_PATTERN = r"[\pZ\t-\r\x1c-\x1f\x85]{2,}|[^\PZ ]|[\t-\r\x1c-\x1f\x85]"
TOTAL_ROW_PATTERN = re.compile(r"(?i)(grand )?(totals?|totale|totaal|sum|summe|gesamt|итого|合[計计]):?")


class Example(NamedTuple):
    row: int
    language: str
    text: Text


@dataclass(frozen=True, eq=False)
class LoadedExamples:
    """An example table, and the origin of its `id`, `language` and `group` columns."""

    table: pd.DataFrame
    has_ids: bool  # False if the source has no id column, so the rows were numbered
    has_detected_languages: bool  # True if the language of any non-blank row was detected from its text
    group_column: str | None  # the name of the source's group column; None if the groups were derived


def read_examples(
    source: Source | str | Path,
    options: DataOptions = DataOptions(),
    labelled: bool = True,
    classes: Sequence[str] = (),
) -> pd.DataFrame:
    """Read a file, a directory or a named data set, and keep the languages and rows that `options` selects.

    If `labelled` is False, the label column is ignored, blank rows are retained, and the index is the line number.
    A label that is one of a model's `classes` is read as that class, even if it is `-` or a decimal number.
    """
    return load_examples(source, options, labelled, classes).table


def load_examples(
    source: Source | str | Path,
    options: DataOptions = DataOptions(),
    labelled: bool = True,
    classes: Sequence[str] = (),
) -> LoadedExamples:
    """Return the table of `read_examples` with its metadata."""
    if not isinstance(source, Source):
        source = Source.parse(source, "test")
    languages = get_requested_languages(options)
    try:
        table = _concatenate_rows(read_source(source, options, labelled), str(source), labelled)
        loaded_examples = _build_examples(table, options, str(source), labelled, classes)
    except RowError as error:
        raise RowError(*locate_row(source, options, error.row_number), error.reason) from None
    table = select_examples(loaded_examples.table, languages, options.limit, str(source))
    if labelled:
        table = table.reset_index(drop=True)
    return replace(loaded_examples, table=table)


def select_examples(examples: pd.DataFrame, languages: Sequence[str], limit: int | None, location: str) -> pd.DataFrame:
    """Keep the first `limit` rows of each of `languages`. A code with no script selects every script."""
    if languages:
        present_tags = list(examples["language"].unique())
        selected_tags = [tag for tag in present_tags if tag in languages or get_base_language(tag) in languages]
        if not selected_tags:
            raise InputError(
                f"{location} has no rows in {', '.join(languages)}. It has {', '.join(present_tags)}. "
                "Pass one of those as --data.languages."
            )
        examples = filter_rows(examples, examples["language"].isin(selected_tags))
    if limit:
        examples = filter_rows(examples, examples.groupby("language").cumcount() < limit)
    return examples


def filter_rows(table: pd.DataFrame, mask: pd.Series | np.ndarray) -> pd.DataFrame:
    """Return `table[mask]` without copying a large table's memory-mapped texts into memory."""
    return take_rows(table, np.flatnonzero(mask), is_text_column)


def is_text_column(name: str) -> bool:
    return name in PAIR_COLUMNS + SINGLE_COLUMNS or bool(VIEW_COLUMN.fullmatch(name))


def is_blank(table: pd.DataFrame) -> np.ndarray:
    return np.logical_and.reduce([(table[name] == "").to_numpy() for name in get_text_columns(table.columns)])


def _has_total_row(table: pd.DataFrame) -> bool:
    """Return True if the last row is a spreadsheet's total, whose sum of the labels would become a class."""
    if "label" not in table or len(table) < 2:
        return False
    last_row = table.iloc[-1]
    texts = [last_row[name] for name in get_text_columns(table.columns)]
    if not TOTAL_ROW_PATTERN.fullmatch("".join(texts)):
        return False
    last_label = last_row["label"]
    is_unique_number = bool(DECIMAL.fullmatch(last_label)) and (table["label"] == last_label).sum() == 1
    return is_unique_number or not all(texts)


def _concatenate_rows(batches: Iterable[pd.DataFrame], location: str, labelled: bool) -> pd.DataFrame:
    """Concatenate and validate `batches`. If `labelled`, drop the rows with no text and a final total."""
    if labelled:
        batches = (batch[(batch != "").any(axis=1)] for batch in batches)
    table = concatenate_batches(batches, is_text_column)
    if table.empty:
        raise InputError(f"{location} has no rows. Add at least one example.")
    table = table.fillna({name: "" for name in table.columns if table[name].hasnans and not is_text_column(name)})
    for name in get_text_columns(table.columns):
        if (table[name] == "").all():
            raise InputError(
                f"{location}: the {name} column is empty in every row. Map another with --data.columns {name}=COLUMN."
            )
    if not labelled:
        return table
    blank_mask = is_blank(table)
    if blank_mask.any():
        first_row_number = table.index[blank_mask][0]
        blank_count = f"{blank_mask.sum():,}"
        log.warning("%s: skipped %s rows with no text, first row %d.", location, blank_count, first_row_number)
        table = filter_rows(table, ~blank_mask)
    if _has_total_row(table):
        log.warning("%s: skipped row %d, which is a total and not an example.", location, table.index[-1])
        table = table.iloc[:-1]
    return table


def _build_examples(
    table: pd.DataFrame, options: DataOptions, location: str, labelled: bool, classes: Sequence[str]
) -> LoadedExamples:
    """Normalize or derive the `language`, `label`, `id` and `group` columns."""
    text_columns = get_text_columns(table.columns)
    if not is_official_xnli(table.columns):
        table = table.drop(columns=["pair_id", "prompt_id"], errors="ignore")
    default_tag = parse_language_tag(options.language, "--data.language") if options.language else ""
    languages = read_language_tags(table["language"], location, default_tag) if "language" in table else default_tag
    labels = table.get("label", pd.Series("", table.index))
    table = table.assign(language=languages, label=parse_labels(labels, split_list(options.labels), location, classes))

    untagged_mask = (table["language"] == "").to_numpy()
    has_detected_languages = False
    if untagged_mask.any():
        detected_languages = detect_languages(lambda: iterate_texts(table.loc[untagged_mask, text_columns]))
        table.loc[untagged_mask, "language"] = detected_languages
        has_detected_languages = bool((untagged_mask & ~is_blank(table)).any())
        log.info("%s: detected the language of %s rows from their text.", location, f"{untagged_mask.sum():,}")

    has_ids = "id" in table
    if not has_ids:
        table["id"] = table.groupby("language").cumcount().astype("int64[pyarrow]").astype("str")
    group_column = get_column_mapping(options).mapped.get("group", "group") if "group" in table else None
    table["group"] = assign_groups(table, has_ids) if labelled else ""
    extra_columns = [name for name in table.columns if name == "pair_id" or VIEW_COLUMN.fullmatch(name)]
    table = table[["language", "id", "group", "label", *text_columns, *extra_columns]]
    return LoadedExamples(table, has_ids, has_detected_languages, group_column)


def read_language_tags(names: pd.Series, location: str, default: str | None = None) -> pd.Series:
    """Return a language tag for each cell. Map blanks and placeholders to `default`, or raise if it is None."""
    tags = {}
    for row_number, name in names.drop_duplicates().items():
        if is_language_placeholder(name):
            tags[name] = default
            reason = f"it has no {names.name}. Enter a code such as fr."
        else:
            tags[name] = UNKNOWN_LANGUAGE if name.lower() == UNKNOWN_LANGUAGE else find_language_tag(name)
            reason = describe_unknown_language(name)
        if tags[name] is None:
            raise RowError(location, row_number, reason)
    return map_distinct(names, tags.get)


def read_languages(names: pd.Series, location: str, default: str | None = None) -> pd.Series:
    """Return `read_language_tags` without the scripts."""
    return remove_scripts(read_language_tags(names, location, default))


def remove_scripts(tags: pd.Series) -> pd.Series:
    return map_distinct(tags, get_base_language)


def require_labels(examples: pd.DataFrame, location: str) -> None:
    if examples["label"].isna().all():
        raise InputError(
            f"{location} has no label column, or no labels in it. Map one with --data.columns label=COLUMN."
        )


def require_same_task(reference: pd.DataFrame, examples: pd.DataFrame, location: str) -> None:
    expected_columns = get_text_columns(reference.columns)
    actual_columns = get_text_columns(examples.columns)
    if actual_columns != expected_columns:
        raise InputError(
            f"{location} has {' and '.join(actual_columns)}, but the other examples have "
            f"{' and '.join(expected_columns)}. Use the same text columns in every file."
        )


def iterate_rows(table: pd.DataFrame, columns: Sequence[str]) -> Iterator[tuple[str, ...]]:
    """Yield the values of `columns` by row, converting one batch at a time to bound memory."""
    for start in range(0, len(table), HASH_BATCH_SIZE):
        yield from zip(*(table[name].array[start : start + HASH_BATCH_SIZE].tolist() for name in columns), strict=True)


def iterate_texts(table: pd.DataFrame) -> Iterator[Text]:
    return iterate_rows(table, get_text_columns(table.columns))


def get_texts(table: pd.DataFrame) -> list[Text]:
    return list(iterate_texts(table))


def get_records(table: pd.DataFrame) -> list[Example]:
    return list(map(Example, table.index.tolist(), table["language"].tolist(), iterate_texts(table), strict=True))


def hash_examples(table: pd.DataFrame, columns: Sequence[str]) -> pd.Series:
    """Return the join keys for translations: a hash of the language and the whitespace-normalized text.

    Unlike `hash_rows`, they preserve case and punctuation, which a translation depends on.
    """
    values = [remove_scripts(table["language"]), *(table[name] for name in columns)]
    return pd.Series(hash_columns(values, _normalize_spacing), table.index)


def _normalize_spacing(texts: pa.Array) -> pa.Array:
    decomposed_texts = pc.utf8_normalize(texts, "NFD")
    return pc.utf8_trim(pc.replace_substring_regex(decomposed_texts, IRREGULAR_SPACING_PATTERN, " "), " ")


def compute_table_fingerprint(table: pd.DataFrame) -> str:
    return compute_fingerprint(iterate_rows(table, list(table.columns)))
