"""Named datasets, read from local directories with the Hugging Face Hub layout."""

import datasets
import pytest
import toy

from xnli_tta.data import sources
from xnli_tta.data.examples import read_examples
from xnli_tta.errors import InputError
from xnli_tta.options import DataOptions, FitData


def write_split(directory, split_name, row_count, classes=toy.CLASSES):
    directory.mkdir(parents=True, exist_ok=True)
    rows = [
        row | {"label": classes.index(row["label"])}
        for row in toy.generate_english_rows(row_count, start=0 if split_name == "train" else 90)
    ]
    rows[-1]["label"] = -1
    dataset = datasets.Dataset.from_list(rows).cast_column("label", datasets.ClassLabel(names=classes))
    dataset.to_parquet(directory / f"{split_name}-00000-of-00001.parquet")


@pytest.fixture
def hub_directory(tmp_path, monkeypatch):
    for name in sources.HUB_NAMES:
        monkeypatch.setitem(sources.HUB_NAMES, name, str(tmp_path / "hub" / name))
    return tmp_path / "hub"


def test_fit_reads_mnli_and_dev_matched_by_default(hub_directory):
    for split, row_count in {"train": 12, "validation_matched": 6, "validation_mismatched": 9}.items():
        write_split(hub_directory / "mnli/data", split, row_count)
    train_examples, validation_examples, classes = toy.read_training_splits(FitData(), seed=0)
    assert (len(train_examples), len(validation_examples), classes) == (11, 5, toy.CLASSES)


def test_class_names_are_read_from_the_dataset(hub_directory):
    write_split(hub_directory / "snli/plain_text", "test", 4, classes=toy.CLASSES[::-1])
    for source in (
        "snli",
        f"{hub_directory}/snli:test",
        hub_directory / "snli/plain_text/test-00000-of-00001.parquet",
    ):
        assert read_examples(source)["label"].fillna("-").tolist() == [*toy.CLASSES, "-"]


def test_xnli_reads_only_the_requested_split(hub_directory):
    for language in ("sw", "fr"):
        write_split(hub_directory / "xnli" / language, "validation", 6)
        (hub_directory / "xnli" / language / "train-00000-of-00001.parquet").write_text("must not be opened")
    examples = read_examples("xnli:validation", DataOptions(languages="fr,sw"))
    assert examples["language"].tolist() == ["fr"] * 6 + ["sw"] * 6
    assert examples["group"].tolist() == ["0", "0", "0", "1", "1", "1"] * 2


def test_fit_on_xnli_defaults_to_english(hub_directory):
    for split in ("train", "validation"):
        write_split(hub_directory / "xnli/en", split, 6)
    train_examples, validation_examples, _ = toy.read_training_splits(FitData(train="xnli"), seed=0)
    assert set(train_examples["language"]) == set(validation_examples["language"]) == {"en"}


def test_missing_validation_split_holds_out_rows(hub_directory):
    write_split(hub_directory / "custom/data", "train", 61)
    assert list(map(len, toy.read_training_splits(FitData(train=str(hub_directory / "custom")), seed=0)[:2])) == [54, 6]
    with pytest.raises(InputError, match="no such split"):
        toy.read_training_splits(
            FitData(train=str(hub_directory / "custom"), validation=f"{hub_directory}/custom:dev"), seed=0
        )


def test_xnli_translations_of_held_out_rows_are_excluded(hub_directory, monkeypatch, tmp_path):
    monkeypatch.setattr(sources, "XNLI_LANGUAGES", ("en", "sw"))
    swahili_rows = toy.generate_multilingual_rows(60, start=90)[0]
    write_split(hub_directory / "xnli/en", "test", 60)
    (hub_directory / "xnli/sw").mkdir()
    datasets.Dataset.from_list(swahili_rows).remove_columns("language").to_parquet(
        hub_directory / "xnli/sw/test-0.parquet"
    )
    train_examples, validation_examples, _ = toy.read_training_splits(
        FitData(train=[toy.write_csv(tmp_path / "a.csv", swahili_rows), "xnli:test"]), 0
    )
    assert "en" in set(train_examples["language"])
    assert not set(train_examples["premise"]) & set(validation_examples["premise"].str.replace("sw", ""))
