"""Reading the test and validation splits, and marking the rows that a model or the aggregator was trained on."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from xnli_tta.data.archives import OFFICIAL_XNLI
from xnli_tta.data.directories import SPLIT_KEYWORDS
from xnli_tta.data.examples import filter_rows, load_examples, require_labels, require_same_task, select_examples
from xnli_tta.data.groups import require_group_count
from xnli_tta.data.languages import get_base_language
from xnli_tta.data.overlap import TrainingProvenance, find_xnli_rows, hash_first_texts, hash_rows, mark_parallel_rows
from xnli_tta.data.sources import Source, get_requested_languages
from xnli_tta.errors import InputError
from xnli_tta.options import TtaData

SPLITS = ("test", "validation")
MIN_TEST_GROUPS = 20  # for a bootstrap interval
XNLI_COPY_SHARE = 0.9  # at or above this share, the remaining rows are assumed to be edited XNLI rows


@dataclass(frozen=True)
class LoadedSplits:
    examples: pd.DataFrame  # of all splits, with `split` and `seen` columns
    english_examples: pd.DataFrame  # included even if --data.languages excludes them
    has_detected_languages: bool  # True if the test split's languages were detected
    notes: list[str]


def read_splits(
    sources: Mapping[str, Source],
    data: TtaData,
    provenance: TrainingProvenance,
    classes: Sequence[str],
    labelled_splits: Collection[str],
) -> LoadedSplits:
    """Load `sources`, whose first entry is the test split. Validation rows in `provenance` are dropped."""
    languages = get_requested_languages(data)
    has_detected_languages = False
    split_tables: list[pd.DataFrame] = []
    english_tables = []
    notes = []
    for split, source in sources.items():
        # A row is also seen if the model was trained on its translation, so those languages are read too.
        loaded_languages = languages and [*languages, "en", *provenance.languages]
        loaded_examples = load_examples(source, replace(data, languages=loaded_languages, limit=None), classes=classes)
        all_rows = loaded_examples.table
        if split == "test":
            require_group_count(all_rows, loaded_examples.group_column, MIN_TEST_GROUPS, str(source))
        all_rows["seen"] = find_trained_rows(all_rows, provenance, source, fitting=split == "validation")
        all_rows["split"] = pd.Categorical([split], SPLITS).repeat(len(all_rows))
        examples = select_examples(all_rows, languages, data.limit, str(source))
        if split in labelled_splits:
            require_labels(examples, str(source))
        if split == "test":
            _validate_test_examples(examples, languages, source)
            # Validation rows in other languages are not used.
            languages = list(map(get_base_language, examples["language"].unique()))
            has_detected_languages = loaded_examples.has_detected_languages
        elif _is_fully_seen(examples):
            notes.append(f"The model was trained on rows of {source}, so nothing is fitted on it.")
            continue
        else:
            require_same_task(split_tables[0], examples, str(source))
            if seen_count := examples["seen"].sum():
                notes.append(f"{seen_count:,} validation rows that the model was trained on are excluded from fitting.")
                examples = filter_rows(examples, ~examples["seen"])
        split_tables.append(examples)
        english_tables.append(filter_rows(all_rows, all_rows["language"] == "en"))
    english_examples = pd.concat(english_tables, ignore_index=True)
    return LoadedSplits(pd.concat(split_tables, ignore_index=True), english_examples, has_detected_languages, notes)


def find_trained_rows(
    examples: pd.DataFrame, provenance: TrainingProvenance, source: Source, fitting: bool
) -> np.ndarray:
    """Return a mask of the rows in `provenance` and their translations.

    Raise InputError if `fitting` is False and `source` is a copy of an XNLI split in `provenance`.
    """
    if not len(provenance.hashes) and not provenance.xnli_splits:
        return np.zeros(len(examples), dtype=bool)
    hashes = hash_rows(examples)
    seen_mask = provenance.contains_hashes(hashes)
    is_named_xnli = source.is_hub_xnli or source.name == OFFICIAL_XNLI
    for split in provenance.xnli_splits:
        split_mask = find_xnli_rows(hashes, split)
        is_named_split = is_named_xnli and SPLIT_KEYWORDS.get(str(source.split)) == split
        share = 1.0 if is_named_split else split_mask.mean()
        if share < XNLI_COPY_SHARE:
            seen_mask |= split_mask
        elif fitting:
            return np.ones(len(examples), dtype=bool)
        else:
            raise InputError(
                f"Leak: {share:.0%} of {source} is from XNLI's {split} split, which the model was trained on. "
                "Any accuracy on it would be inflated. Pass other rows as --data.test."
            )
    return mark_parallel_rows(examples, seen_mask)


def find_leaked_validation_rows(examples: pd.DataFrame) -> np.ndarray:
    """Return a mask of the validation rows that share a first text with a test row, and of their translations."""
    hashes = hash_first_texts(examples)
    validation_mask = (examples["split"] != "test").to_numpy()
    leaked_mask = validation_mask & np.isin(hashes, hashes[~validation_mask])
    validation_keys = examples.loc[validation_mask, ["group", "id"]]
    leaked_mask[validation_mask] = mark_parallel_rows(validation_keys, leaked_mask[validation_mask])
    if leaked_mask[validation_mask].all():
        raise InputError(
            "Every validation example shares its text with a test example. Omit --data.validation to cross-fit."
        )
    return leaked_mask


def _is_fully_seen(examples: pd.DataFrame) -> bool:
    """Return True if all labelled examples are seen. Without labels, all examples are checked."""
    labelled_mask = examples["label"].notna()
    seen_flags = examples["seen"][labelled_mask] if labelled_mask.any() else examples["seen"]
    return bool(seen_flags.all())


def _validate_test_examples(examples: pd.DataFrame, requested_languages: Sequence[str], source: Source) -> None:
    language_tags = list(examples["language"].unique())
    present_languages = {*language_tags, *map(get_base_language, language_tags)}
    if missing_languages := [language for language in requested_languages if language not in present_languages]:
        raise InputError(
            f"{source} has no rows in {', '.join(missing_languages)}, which --data.languages lists. "
            "List only languages that the data has."
        )
    if _is_fully_seen(examples):
        raise InputError(
            f"Leak: the model or the aggregator was trained on all {len(examples):,} test rows of {source}, or "
            "on their translations. Any accuracy on them would be inflated. Pass other rows as --data.test."
        )
