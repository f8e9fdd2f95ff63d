"""The `audit` command."""

from dataclasses import replace
from json import dumps
from typing import TypedDict

lazy import numpy as np

from xnli_tta.errors import InputError
from xnli_tta.options import AuditData
lazy from xnli_tta.data.examples import is_blank, read_examples
lazy from xnli_tta.data.overlap import hash_first_texts, hash_rows
lazy from xnli_tta.data.sources import Source
lazy from xnli_tta.report.table import align_columns

COMBINED_TRAIN_NAME = "all of them"  # a released key of the output
COMPARISONS = ("exact", "normalised", "premise")
TABLE_HEADER = ["test", "train", "test rows", "exactly", "normalised", "first text"]
TABLE_NOTE = "Values are test row counts. The last two columns ignore case, spacing and punctuation."


class OverlapCounts(TypedDict):
    """`exact`, `normalised` and `premise` count the test rows that are also in the training set."""

    test: str
    test_rows: int
    train: str
    train_rows: int
    exact: int
    normalised: int
    premise: int


type _RowHashes = dict[str, np.ndarray]  # by name in COMPARISONS


def audit(data: AuditData = AuditData(), json: bool = False) -> list[OverlapCounts]:
    """Count the test rows that are also in training data: exactly, after normalising, and by their first text.

    Args:
        json: Print the counts as JSON.

    Returns:
        The counts for each test set in each training set, and in the union of the training sets.
    """
    if not data.train or not data.test:
        raise InputError("audit needs --data.train and --data.test, each with one or more data sets.")
    train_hashes = {str(source): _hash_source(source, data) for source in Source.parse_list(data.train, "train")}
    test_hashes = {str(source): _hash_source(source, data) for source in Source.parse_list(data.test, "test")}
    if len(train_hashes) > 1:
        train_hashes[COMBINED_TRAIN_NAME] = {
            comparison: np.concatenate([hashes[comparison] for hashes in train_hashes.values()])
            for comparison in COMPARISONS
        }
    overlaps = [
        _count_overlap(test_name, test_hashes[test_name], train_name, train_hashes[train_name])
        for test_name in test_hashes
        for train_name in train_hashes
    ]
    print(dumps(overlaps, indent=2, ensure_ascii=False) if json else _format_overlaps(overlaps))
    return overlaps


def _hash_source(source: Source, data: AuditData) -> _RowHashes:
    # The language is not compared, so set a default language to skip detection.
    examples = read_examples(source, replace(data, language=data.language or "en"), labelled=False)
    examples = examples[~is_blank(examples)]
    return {
        "exact": hash_rows(examples, normalize=False),
        "normalised": hash_rows(examples),
        "premise": hash_first_texts(examples),
    }


def _count_overlap(test_name: str, test_hashes: _RowHashes, train_name: str, train_hashes: _RowHashes) -> OverlapCounts:
    return OverlapCounts(
        test=test_name,
        test_rows=len(test_hashes["exact"]),
        train=train_name,
        train_rows=len(train_hashes["exact"]),
        exact=int(np.isin(test_hashes["exact"], train_hashes["exact"]).sum()),
        normalised=int(np.isin(test_hashes["normalised"], train_hashes["normalised"]).sum()),
        premise=int(np.isin(test_hashes["premise"], train_hashes["premise"]).sum()),
    )


def _format_overlaps(overlaps: list[OverlapCounts]) -> str:
    rows = [TABLE_HEADER]
    for overlap in overlaps:
        counts = (overlap["test_rows"], overlap["exact"], overlap["normalised"], overlap["premise"])
        rows.append([overlap["test"], overlap["train"], *(f"{count:,}" for count in counts)])
    return "\n".join([*align_columns(rows, 2), "", TABLE_NOTE])
