"""Loading and splitting of `fit` examples. Does not import torch, so invalid input is rejected early."""

import logging
import math
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from xnli_tta.data.columns import get_text_columns
from xnli_tta.data.directories import MissingSplitError
from xnli_tta.data.examples import LoadedExamples, load_examples, read_examples, require_labels, require_same_task
from xnli_tta.data.groups import compute_stratified_positions, create_group_error, require_group_count
from xnli_tta.data.labels import conform_labels, list_training_classes
from xnli_tta.data.overlap import hash_rows, mark_parallel_rows
from xnli_tta.data.parallel import find_source_rows
from xnli_tta.data.sources import HUB_NAMES, Source
from xnli_tta.errors import InputError
from xnli_tta.options import FitData, split_list
from xnli_tta.training.mixing import mix_datasets

log = logging.getLogger(__name__)

HELD_OUT_SHARE = 0.1
MAX_HELD_OUT_ROWS = 2000
MIN_ROWS_TO_CHECK_SPLIT = 50  # in a smaller file, one row of each class may already exceed the held-out share
UNKNOWN_LABEL_HINT = "To train on other classes, list them all in --data.labels, which also names integers."


@dataclass(frozen=True)
class Splits:
    train: pd.DataFrame
    validation: pd.DataFrame  # for model selection
    fold: pd.DataFrame | None = None  # the test rows of a cross-validation fold
    has_ids: bool = False  # whether all ids are read from the files instead of generated from row indices


@dataclass(frozen=True)
class TrainingSets:
    options: FitData
    sources: list[Source]
    tables: list[pd.DataFrame]  # rows are held out of the first table only
    parallel_tables: list[pd.DataFrame | None]  # for each table, its rows in every language
    validation: pd.DataFrame | None
    classes: list[str]
    language_shares: pd.Series | None  # of --data.match
    group_column: str | None  # of the first source
    has_ids: list[bool]  # for each table, whether its ids are read from the file instead of generated
    validation_has_ids: bool

    @classmethod
    def from_options(cls, options: FitData) -> TrainingSets:
        sources = Source.parse_list(options.train, "train")
        weights = split_list(options.weights)
        if weights and len(weights) != len(sources):
            raise InputError(
                f"--data.weights has {len(weights)} values, but --data.train has {len(sources)} data sets. "
                "Specify one weight per data set."
            )
        language_shares = _read_language_shares(options)
        read_options = replace(options, language=options.language or "en")
        default_xnli_languages = "en" if language_shares is None else list(language_shares.index)
        xnli_options = replace(read_options, languages=options.languages or default_xnli_languages)
        loaded_sets = [
            _read_labelled_rows(source, xnli_options if source.is_hub_xnli else read_options) for source in sources
        ]
        labels = pd.concat(loaded_set.table["label"] for loaded_set in loaded_sets)
        classes = list_training_classes(labels, split_list(options.labels))
        tables = [
            _conform_table(loaded_set.table, source, loaded_sets[0].table, classes, UNKNOWN_LABEL_HINT)
            for loaded_set, source in zip(loaded_sets, sources, strict=True)
        ]
        validation = _read_validation_rows(read_options, sources[0], tables, classes)
        parallel_tables = [None, *(_read_parallel_rows(source, read_options) for source in sources[1:])]
        return cls(
            options=options,
            sources=sources,
            tables=tables,
            parallel_tables=parallel_tables,
            validation=None if validation is None else validation.table,
            classes=classes,
            language_shares=language_shares,
            group_column=loaded_sets[0].group_column,
            has_ids=[loaded_set.has_ids for loaded_set in loaded_sets],
            validation_has_ids=loaded_sets[0].has_ids if validation is None else validation.has_ids,
        )

    @property
    def is_published(self) -> bool:
        """Return True if all sources are named NLI data sets, which use the paper's hyperparameters."""
        return all(source.name in (*HUB_NAMES, *HUB_NAMES.values()) for source in self.sources)

    def create_splits(self, seed: int, fold_index: int = 0, fold_count: int | None = None) -> Splits:
        train = self.tables[0]
        fold = None
        if fold_count:
            fold_mask = self._select_fold_rows(seed, fold_index, fold_count)
            fold = train[fold_mask]
            train = train[~fold_mask]
        validation = self.validation
        if validation is None:
            held_out_mask = self._select_held_out_rows(train, seed)
            validation = train[held_out_mask]
            train = train[~held_out_mask]
            log.info("With no --data.validation, %s rows of %s are held out.", f"{len(validation):,}", self.sources[0])
        held_out_has_ids = self.validation_has_ids and (fold is None or self.has_ids[0])
        splits = Splits(train, validation, fold, has_ids=held_out_has_ids and all(self.has_ids))
        tables = [
            remove_held_out_rows(table, splits, self.parallel_tables[index], held_out_has_ids and self.has_ids[index])
            for index, table in enumerate([train, *self.tables[1:]])
        ]
        if tables[0].empty:
            raise InputError(
                f"Every training example of {self.sources[0]} is also a validation example. "
                "Remove --data.validation to hold out training rows instead."
            )
        return replace(splits, train=mix_datasets(tables, self.options.weights, self.language_shares, seed))

    def _select_fold_rows(self, seed: int, fold_index: int, fold_count: int) -> np.ndarray:
        """Return a mask of the rows of the first table that are in the fold."""
        examples = self.tables[0]
        source_name = str(self.sources[0])
        require_group_count(examples, self.group_column, fold_count, source_name)
        fold_mask = (compute_stratified_positions(examples, seed) * fold_count).astype(int) == fold_index
        if fold_mask.all() or not fold_mask.any():
            raise InputError(
                f"{source_name} has too few groups in each class for {fold_count} folds. Use a lower --folds."
            )
        _require_representative_split(examples, self.group_column, fold_mask, 1 / fold_count, source_name)
        return fold_mask

    def _select_held_out_rows(self, examples: pd.DataFrame, seed: int) -> np.ndarray:
        """Return a mask of the rows of `examples` used for validation. It selects at least one group."""
        source_name = str(self.sources[0])
        share = self.options.held_out or min(HELD_OUT_SHARE, MAX_HELD_OUT_ROWS / len(examples))
        require_group_count(self.tables[0], self.group_column, math.ceil(1 / max(share, HELD_OUT_SHARE)), source_name)
        positions = compute_stratified_positions(examples, seed)
        held_out_mask = positions <= max(share, positions.min())
        if positions.min() == positions.max():
            held_out_mask = (examples["group"] == examples["group"].iloc[0]).to_numpy()
        if held_out_mask.all():
            raise InputError(f"{source_name} is one group, so no rows can be held out. Pass --data.validation.")
        _require_representative_split(examples, self.group_column, held_out_mask, share, source_name)
        return held_out_mask


def _read_labelled_rows(source: Source, options: FitData) -> LoadedExamples:
    loaded_set = load_examples(source, options)
    examples = loaded_set.table
    require_labels(examples, str(source))
    unlabelled_count = examples["label"].isna().sum()
    if unlabelled_count:
        log.info("%s: excluded %s rows with no gold label.", source, f"{unlabelled_count:,}")
    text_columns = get_text_columns(examples.columns)
    examples = examples[["language", "id", "group", "label", *text_columns]].dropna(subset="label")
    return replace(loaded_set, table=examples.astype(dict.fromkeys(text_columns, "str")))


def _read_language_shares(options: FitData) -> pd.Series | None:
    if not options.match:
        return None
    target_examples = read_examples(options.match, replace(options, language=None, limit=None), labelled=False)
    return target_examples["language"].value_counts(normalize=True)


def _read_validation_rows(
    options: FitData, first_source: Source, training_tables: list[pd.DataFrame], classes: list[str]
) -> LoadedExamples | None:
    """Return the rows of --data.validation, or else of the validation split of `first_source` if it has one."""
    if options.validation:
        source = Source.parse(options.validation, "validation")
    elif first_source.split == "train" and options.held_out is None:
        source = Source(first_source.name, "validation")
    else:
        return None
    # Model selection on the target languages would make the test no longer zero-shot.
    training_languages = list(dict.fromkeys(code for table in training_tables for code in table["language"].unique()))
    try:
        loaded_set = _read_labelled_rows(source, replace(options, languages=options.languages or training_languages))
    except MissingSplitError:
        if options.validation:
            raise
        return None
    return replace(loaded_set, table=_conform_table(loaded_set.table, source, training_tables[0], classes))


def _read_parallel_rows(source: Source, options: FitData) -> pd.DataFrame | None:
    """Return an XNLI evaluation split in all languages. It identifies translations of held-out rows."""
    if not source.is_hub_xnli or source.split == "train":
        return None
    return _read_labelled_rows(source, replace(options, languages=None, limit=None)).table


def _conform_table(
    table: pd.DataFrame, source: Source, first_table: pd.DataFrame, classes: list[str], hint: str = ""
) -> pd.DataFrame:
    """Require the text columns of `first_table`, and normalize the labels to the names in `classes`."""
    require_same_task(first_table, table, str(source))
    labels = conform_labels(table["label"], classes, str(source), hint)
    return table.assign(label=labels).dropna(subset="label")


def _require_representative_split(
    examples: pd.DataFrame, group_column: str | None, held_out_mask: np.ndarray, share: float, source_name: str
) -> None:
    """Raise if `group_column` excludes entire classes, or a fraction of rows far above `share`, from training."""
    if group_column is None or len(examples) < MIN_ROWS_TO_CHECK_SPLIT:
        return
    labels = examples["label"]
    training_classes = labels[~held_out_mask].unique()
    if labels[held_out_mask].isin(training_classes).mean() < 0.5:
        reason = "has too few groups in each class: a whole class would be held out"
        raise create_group_error(group_column, reason, source_name)
    if held_out_mask.mean() > 2 * share + HELD_OUT_SHARE:
        held_out_count = held_out_mask.sum()
        reason = f"has too few or too uneven groups: {held_out_count:,} of {len(examples):,} rows would be held out"
        raise create_group_error(group_column, reason, source_name)


def _find_translations(table: pd.DataFrame, held_out: pd.DataFrame) -> np.ndarray:
    """Return a mask of the rows of `table` that are parallel to a held-out row, which may be from another file."""
    source_rows = find_source_rows(pd.concat([table, held_out]))
    return np.isin(source_rows[: len(table)], source_rows[len(table) :])


def remove_held_out_rows(
    table: pd.DataFrame, splits: Splits, parallel_table: pd.DataFrame | None = None, compare_ids: bool = False
) -> pd.DataFrame:
    """Return `table` without the duplicates and translations of the validation rows and the fold's rows.

    With `compare_ids`, ids also identify translations across files.
    """
    held_out = pd.concat([splits.validation, splits.fold])
    candidates = pd.concat([table, parallel_table])
    duplicate_mask = np.isin(hash_rows(candidates), hash_rows(held_out))
    leaked_mask = mark_parallel_rows(candidates, duplicate_mask)[: len(table)]
    if compare_ids:
        leaked_mask |= _find_translations(table, held_out)
    if leaked_mask.any():
        log.info(
            "Excluded %s training examples that are validation examples or their translations.",
            f"{leaked_mask.sum():,}",
        )
    return table[~leaked_mask]
