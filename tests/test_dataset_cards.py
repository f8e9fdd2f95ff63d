"""Hub data sets and directories with a data set card, whose CSV, TSV and JSON cells must not be type-inferred."""

import shutil
from pathlib import Path

import datasets
import pandas as pd
import pytest
from huggingface_hub import constants

from xnli_tta.data import hub_datasets
from xnli_tta.data.directories import MissingSplitError
from xnli_tta.data.examples import read_examples
from xnli_tta.data.sources import Source, read_raw_rows
from xnli_tta.options import DataOptions

ENGLISH_OPTIONS = DataOptions(language="en")
ROWS = [["00001", "NA", "None"], ["00002", "1.10", "Mild"], ["00003", "null", "Severe"]]
TABLE = pd.DataFrame(ROWS, columns=["id", "text", "label"])
FILE_CONTENTS = {
    "rows.csv": TABLE.to_csv(index=False),
    "rows.tsv": TABLE.to_csv(index=False, sep="\t"),
    "rows.jsonl": TABLE.to_json(orient="records", lines=True),
    "rows.json": TABLE.to_json(orient="records"),
}
FEATURES_TEMPLATE = """dataset_info:
  features:
  - {{name: text, dtype: string}}
  - name: label
    dtype: {{class_label: {{names: {class_names}}}}}
"""
COMMIT_HASH = "a" * 40


def write_dataset(directory, file_name, content, extra_yaml=""):
    directory.mkdir(parents=True)
    (directory / file_name).write_text(content)
    config = f"configs:\n- config_name: default\n  data_files:\n  - split: test\n    path: {file_name}\n"
    (directory / "README.md").write_text(f"---\n{config}{extra_yaml}---\n")
    return directory


def list_rows(examples):
    return examples[TABLE.columns].to_numpy().tolist()


@pytest.fixture
def snapshot_directory(tmp_path, monkeypatch):
    """Return the snapshot path of the data set owner/name in an empty hub cache."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    hub_datasets._fetch_text_files.cache_clear()
    repository_directory = tmp_path / "hub/datasets--owner--name"
    (repository_directory / "refs").mkdir(parents=True)
    (repository_directory / "refs/main").write_text(COMMIT_HASH)
    return repository_directory / "snapshots" / COMMIT_HASH


@pytest.mark.parametrize("file_name", FILE_CONTENTS)
def test_card_directory_equals_its_file(file_name):
    directory = write_dataset(Path("data"), file_name, FILE_CONTENTS[file_name])
    examples = read_examples(directory, ENGLISH_OPTIONS)
    assert list_rows(examples) == ROWS
    pd.testing.assert_frame_equal(examples, read_examples(directory / file_name, ENGLISH_OPTIONS))
    assert [list(row.cells) for row in read_raw_rows(Source.parse(directory, "test"), ENGLISH_OPTIONS)] == ROWS


@pytest.mark.parametrize("has_card", [True, False])
def test_cached_hub_dataset_equals_its_file(snapshot_directory, has_card):
    write_dataset(snapshot_directory, "test.csv", FILE_CONTENTS["rows.csv"])
    blob_path = shutil.move(snapshot_directory / "test.csv", snapshot_directory.parents[1] / "blob")
    (snapshot_directory / "test.csv").symlink_to(blob_path)
    if not has_card:
        (snapshot_directory / "README.md").unlink()
    assert list_rows(read_examples("owner/name", ENGLISH_OPTIONS)) == ROWS


def test_hub_urls_resolve_to_snapshot_files(snapshot_directory, monkeypatch):
    write_dataset(snapshot_directory, "rows.csv", FILE_CONTENTS["rows.csv"])
    builder = datasets.load_dataset_builder(str(snapshot_directory))
    builder.config.data_files = {"test": [f"hf://datasets/owner/name@{COMMIT_HASH}/rows.csv"]}
    monkeypatch.setattr(datasets, "load_dataset_builder", lambda name: builder)
    monkeypatch.setattr(hub_datasets, "is_online", lambda: True)
    assert list_rows(read_examples("owner/name", ENGLISH_OPTIONS)) == ROWS


@pytest.mark.parametrize(
    ("file_name", "content", "class_names"),
    [
        ("rows.csv", "text,label\na,0\nb,1\n", ["None", "Mild"]),
        ("rows.csv", "text,label\na,None\nb,Mild\n", ["None", "Mild"]),
        ("rows.csv", "text,label\na,0\nb,1\n", ["1", "2"]),
        ("rows.csv", "text,label\na,1\nb,2\n", ["1", "2"]),
        ("rows.jsonl", '{"text": "a", "label": 0}\n{"text": "b", "label": 1}\n', ["None", "Mild"]),
        ("rows.jsonl", '{"text": "a", "label": 0}\n{"text": "b", "label": 1}\n', ["1", "2"]),
    ],
)
def test_card_class_names_are_applied(file_name, content, class_names):
    directory = write_dataset(Path("data"), file_name, content, FEATURES_TEMPLATE.format(class_names=class_names))
    assert read_examples(directory, ENGLISH_OPTIONS)["label"].tolist() == class_names


def test_headerless_csv_uses_card_column_names():
    content = TABLE.to_csv(index=False, header=False)
    directory = write_dataset(Path("data"), "rows.csv", content, "  column_names: [id, text, label]\n")
    assert list_rows(read_examples(directory, ENGLISH_OPTIONS)) == ROWS


def test_missing_split_error_lists_the_splits():
    write_dataset(Path("data"), "rows.csv", FILE_CONTENTS["rows.csv"])
    with pytest.raises(MissingSplitError, match=r"no such split: train.*test"):
        read_examples("data:train", ENGLISH_OPTIONS)
