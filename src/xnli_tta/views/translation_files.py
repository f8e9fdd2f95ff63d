"""Reading a `--translations` file, and joining its rows to the examples that they translate."""

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from xnli_tta.aggregate.view_names import ROUND_TRIP_PREFIX, canonicalize_view_name
from xnli_tta.core.storage import FORMAT_VERSION, check_version
from xnli_tta.data.columns import ColumnMapping, get_text_columns, is_official_xnli
from xnli_tta.data.examples import hash_examples, is_text_column, read_languages, remove_scripts
from xnli_tta.data.formats.formulas import FORMULA_START
from xnli_tta.data.formats.rows import File, get_file_format
from xnli_tta.data.formats.tables import read_batches
from xnli_tta.data.formats.writing import SEPARATORS
from xnli_tta.data.labels import normalize_integers
from xnli_tta.data.mapping import map_distinct
from xnli_tta.data.messages import format_path
from xnli_tta.data.overlap import hash_rows
from xnli_tta.data.stored import concatenate_batches, take_rows
from xnli_tta.errors import InputError
from xnli_tta.views.names import BEAMS_PREFIX
from xnli_tta.views.screening import Rejections
from xnli_tta.views.translations import FILE_COLUMNS_HINT, ProvidedTranslations, find_complete_rows


@dataclass(frozen=True)
class ExampleKeys:
    """The examples, with join keys that are computed once for all files."""

    examples: pd.DataFrame

    @cached_property
    def text_keys(self) -> np.ndarray:
        return hash_examples(self.examples, get_text_columns(self.examples.columns)).to_numpy()

    @cached_property
    def pair_id_keys(self) -> np.ndarray:
        return hash_examples(self.examples, ["pair_id"]).to_numpy()

    @cached_property
    def languages(self) -> list[str]:
        return list(remove_scripts(self.examples["language"]).unique())


class _ViewKind(NamedTuple):
    language: str
    variant: str


@dataclass
class _FileReader:
    """Converts the batches of one file, and accumulates its view kinds and its rejected rows."""

    path: File
    example_keys: ExampleKeys
    is_official: bool = False  # XNLI-MT's format, which has pair ids instead of source texts
    rejections: dict[_ViewKind, Rejections] = field(default_factory=dict)  # in order of first occurrence
    rejected_keys: list[np.ndarray] = field(default_factory=list)
    row_count: int = 0  # rows in the examples' languages in all previous batches

    def convert_batch(self, table: pd.DataFrame) -> pd.DataFrame:
        """Return the valid texts in the examples' languages, with a join `key` and a `kind` index."""
        text_columns = get_text_columns(self.example_keys.examples.columns)
        source_columns = [f"source_{column}" for column in text_columns]
        self.is_official = is_official_xnli(table.columns) and source_columns[0] not in table
        if self.is_official:
            self._require_columns(table, text_columns)
        else:
            self._require_columns(table, ["language", "view_language", *source_columns, *text_columns])
        table = self._select_rows(table)
        kind_indices = self._index_kinds(table)
        keys = self._compute_keys(table, source_columns)
        self.row_count += len(table)
        texts = table[text_columns]
        converted_table = texts.assign(key=keys, kind=kind_indices)
        if self.is_official:  # XNLI's released translations are the published benchmark, and are scored unchanged
            return converted_table
        source_texts = table[source_columns]
        complete_mask = find_complete_rows(texts, source_texts)
        rejected_mask = np.zeros(len(table), bool)
        for kind_index, (kind, rejections) in enumerate(self.rejections.items()):
            screened_mask = complete_mask & (kind_indices == kind_index)
            rejected_mask |= rejections.find_rejected_rows(
                texts, source_texts, table["language"], kind.language, screened_mask
            )
        self.rejected_keys.append(keys[rejected_mask])
        return _filter_rows(converted_table, complete_mask & ~rejected_mask)

    def _compute_keys(self, table: pd.DataFrame, source_columns: list[str]) -> np.ndarray:
        if self.is_official:
            return hash_examples(table, ["pair_id"]).to_numpy()
        # Most files list the examples in order, and comparing texts is much faster than normalizing and hashing them.
        row_slice = slice(self.row_count, self.row_count + len(table))
        if _has_equal_sources(table, self.example_keys.examples.iloc[row_slice]):
            return self.example_keys.text_keys[row_slice]
        return hash_examples(table, source_columns).to_numpy()

    def _require_columns(self, table: pd.DataFrame, required_columns: list[str]) -> None:
        if missing_columns := [name for name in required_columns if name not in table]:
            raise InputError(
                f"{self.path} has no {', '.join(missing_columns)} column. "
                f"A --translations file needs the columns: {FILE_COLUMNS_HINT}."
            )

    def _select_rows(self, table: pd.DataFrame) -> pd.DataFrame:
        """Return the non-empty rows in the examples' languages, with language codes and unescaped cells."""
        if (table["language"] == "").any():
            table = table[(table != "").any(axis=1)]
        if "format_version" in table:
            table = _unescape_formulas(table, self.path)
        table = table.assign(language=read_languages(table["language"], str(self.path)))
        return _filter_rows(table, table["language"].isin(self.example_keys.languages).to_numpy())

    def _index_kinds(self, table: pd.DataFrame) -> np.ndarray:
        """Return the index in `rejections` of each row's view kind, and register new kinds in `rejections`."""
        if self.is_official:
            languages = pd.Series("en", table.index, dtype="str")
        else:
            languages = read_languages(table["view_language"], str(self.path))
        variants = pd.Series("", table.index, dtype="str")
        if "view" in table:
            variants = map_distinct(table["view"], _parse_variant).fillna("")
        language_indices, distinct_languages = pd.factorize(languages)
        variant_indices, distinct_variants = pd.factorize(variants)
        batch_indices, pair_codes = pd.factorize(language_indices * len(distinct_variants) + variant_indices)
        kind_indices = []
        for pair_code in pair_codes:
            language_index, variant_index = divmod(pair_code, len(distinct_variants))
            kind = _ViewKind(distinct_languages[language_index], distinct_variants[variant_index])
            self.rejections.setdefault(kind, Rejections())
            kind_indices.append(list(self.rejections).index(kind))
        return np.array(kind_indices, np.int16)[batch_indices]


def read_file_translations(path: File, example_keys: ExampleKeys) -> list[ProvidedTranslations]:
    """Return the translations of each view kind in the file, or an empty list if it is for other languages."""
    examples = example_keys.examples
    reader = _FileReader(path, example_keys)
    table = concatenate_batches(map(reader.convert_batch, read_batches(path, ColumnMapping())), is_text_column)
    if not len(table.columns):
        raise InputError(f"{path} has no rows. Remove it from --translations, or write it again with translate.")
    if not reader.rejections:
        return []
    if reader.is_official and "pair_id" not in examples:
        raise InputError(
            f"{path} contains no source text, so it can only be joined to XNLI's official files. "
            "Use --data.test xnli-official:test, or the official xnli.test.tsv."
        )
    keys = example_keys.pair_id_keys if reader.is_official else example_keys.text_keys
    translations = []
    for kind_index, (kind, rejections) in enumerate(reader.rejections.items()):
        texts = _join_texts(table, np.flatnonzero(table["kind"] == kind_index), examples, keys)
        translations.append(
            ProvidedTranslations(format_path(path.name), kind.language, texts, kind.variant, rejections)
        )
    has_match = any(len(provided.texts) for provided in translations)
    if not has_match and not any(np.isin(rejected_keys, keys).any() for rejected_keys in reader.rejected_keys):
        join_key = "pairID" if reader.is_official else "the whole source text"
        raise InputError(
            f"{path} matches no example. Rows match by language and {join_key}. "
            "Pass the translations of this split to --translations."
        )
    if reader.is_official:
        _require_translated(translations[0].texts, examples, path)
    return translations


def _join_texts(table: pd.DataFrame, row_indices: np.ndarray, examples: pd.DataFrame, keys: np.ndarray) -> pd.DataFrame:
    """Join `examples` to the first of `row_indices` in `table` with an equal key, and exclude incomplete texts."""
    text_columns = get_text_columns(examples.columns)
    file_keys = pd.Index(table["key"].to_numpy()[row_indices])
    if not file_keys.is_unique:
        first_mask = ~file_keys.duplicated()
        file_keys = file_keys[first_mask]
        row_indices = row_indices[first_mask]
    key_indices = file_keys.get_indexer(pd.Index(keys))
    matched_mask = key_indices >= 0
    texts = take_rows(table[text_columns], row_indices[key_indices[matched_mask]], is_text_column)
    texts = texts.set_axis(examples.index[matched_mask])
    if all((texts[column].fillna("") != "").all() for column in text_columns):
        return texts
    source_texts = take_rows(examples[text_columns], np.flatnonzero(matched_mask), is_text_column)
    return take_rows(texts, np.flatnonzero(find_complete_rows(texts, source_texts)), is_text_column)


def _has_equal_sources(table: pd.DataFrame, examples: pd.DataFrame) -> bool:
    """Return True if each row of `table` has the language and the source text of the same row of `examples`."""
    text_columns = get_text_columns(examples.columns)
    if not all(table[f"source_{column}"].array.equals(examples[column].array) for column in text_columns):
        return False
    return table["language"].array.equals(remove_scripts(examples["language"]).array)


def _filter_rows(table: pd.DataFrame, mask: np.ndarray) -> pd.DataFrame:
    return table if mask.all() else table[mask]


def _parse_variant(view_name: str) -> str:
    """Return the `ViewRequest.variant` of a `view` cell."""
    view_name = view_name.lower()
    return canonicalize_view_name(view_name) if view_name.startswith((ROUND_TRIP_PREFIX, BEAMS_PREFIX)) else ""


def _unescape_formulas(table: pd.DataFrame, path: File) -> pd.DataFrame:
    """Check the format version of a file that `translate` wrote, and remove the apostrophes that it added."""
    versions = normalize_integers(table["format_version"].drop_duplicates())
    for version in set(versions) - {"", str(FORMAT_VERSION)}:
        check_version({"format_version": version}, Path(str(path)))
    if get_file_format(path) not in SEPARATORS:
        return table
    return table.apply(lambda cells: cells.str.replace(f"^'({FORMULA_START.pattern})", r"\1", regex=True))


def _require_translated(texts: pd.DataFrame, examples: pd.DataFrame, path: File) -> None:
    """Raise InputError if over half of the non-English `texts` equal their `examples`.

    XNLI's example files have the same columns as its translation files.
    """
    non_english_examples = examples.loc[texts.index].query("language != 'en'")
    equal_count = (hash_rows(texts.loc[non_english_examples.index]) == hash_rows(non_english_examples)).sum()
    if 2 * equal_count > len(non_english_examples):
        raise InputError(
            f"{path} contains the examples themselves. Pass their translations from XNLI-MT-1.0.zip to --translations."
        )
