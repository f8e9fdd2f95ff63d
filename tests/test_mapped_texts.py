"""Tables whose texts are memory-mapped are equivalent to in-memory tables."""

import io
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import toy

from xnli_tta.data import stored
from xnli_tta.data.examples import is_text_column, read_examples


@pytest.fixture
def tables(monkeypatch):
    """Return two tables of the same file: one read in multiple batches, and one read in a single batch."""
    path = toy.write_csv(Path("examples.csv"), toy.generate_multilingual_rows(12, ["sw", "ur"])[0])
    expected = read_examples(path)
    monkeypatch.setattr("xnli_tta.data.formats.rows.ROW_BATCH_SIZE", 5)
    return read_examples(path), expected


def assign_cell(table):
    table.loc[3, "premise"] = "replaced"
    return table


@pytest.mark.parametrize(
    "operation",
    [
        lambda table: table,
        lambda table: table.assign(premise=table["premise"].str.upper() + "!"),
        lambda table: table.sort_values("hypothesis").drop_duplicates("premise"),
        lambda table: pickle.loads(pickle.dumps(table)),
        lambda table: pd.read_parquet(io.BytesIO(table.to_parquet())),
        assign_cell,
    ],
)
def test_pandas_operations_work_on_mapped_texts(tables, operation):
    pd.testing.assert_frame_equal(*map(operation, tables))


def test_concatenate_batches_equals_concat_with_missing_columns_or_rows():
    batch_columns = [{"text": ["été", None]}, {"text": []}, {"text": [""], "text_en": [""], "id": ["7"]}, {"id": ["8"]}]
    batches = [pd.DataFrame(batch, dtype="str") for batch in batch_columns]
    pd.testing.assert_frame_equal(stored.concatenate_batches(batches, is_text_column), pd.concat(batches))


def test_take_rows_equals_iloc_after_pages_are_released(tables, monkeypatch):
    monkeypatch.setattr(stored, "COPY_BATCH_SIZE", 2)
    indices = np.array([7, 0, 0, 11, 3])
    actual = stored.take_rows(tables[0], indices, is_text_column)
    stored.release_mapped_pages()
    pd.testing.assert_frame_equal(actual, tables[1].iloc[indices])
