"""Label parsing, and matching labels to a checkpoint's classes."""

import json
from pathlib import Path

import pandas as pd
import pytest
import toy

from xnli_tta.data.examples import read_examples
from xnli_tta.data.labels import conform_labels, list_training_classes
from xnli_tta.errors import InputError
from xnli_tta.options import DataOptions


def read_labels(labels, /, classes=(), **options):
    rows = [{"text": f"text {index}", "label": label} for index, label in enumerate(labels)]
    path = toy.write_csv(Path("data.csv"), rows)
    return read_examples(path, DataOptions(**options), classes=classes)["label"].fillna("<none>").tolist()


@pytest.mark.parametrize(
    ("labels", "expected", "message"),
    [
        (["A", "a", "a", "B"], ["A", "A", "A", "B"], "'A' (1 rows) and 'a' (2 rows) as 'A'"),
        (["1", "1", "1.0", "1.1"], ["1", "1", "1", "1.1"], "'1' (2 rows) and '1.0' (1 rows) as '1'"),
    ],
)
def test_merged_labels_are_reported_with_row_counts(labels, expected, message, caplog):
    assert read_labels(labels) == expected
    assert message in caplog.text


def test_spellings_from_two_files_are_one_training_class(caplog):
    assert list_training_classes(pd.Series(["Spam", "ham", "spam"]), []) == ["Spam", "ham"]
    assert "'Spam' (1 rows) and 'spam' (1 rows)" in caplog.text


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        (['["a"]', "['b']", "[]", "[1]", '["a", "a"]', "[spam]"], ["a", "b", "<none>", "1", "a", "[spam]"]),
        (["1", "500", "1,000", "1,500"], ["1", "500", "1,000", "1,500"]),
        (["0,000", "1,000", "2,000"], ["0", "1", "2"]),
        (["+", "-", "0"], ["+", "-", "0"]),
        (["spam", "ham", "-"], ["spam", "ham", "<none>"]),
        (["science/technology", "travel", "food, drink"], ["science/technology", "travel", "food, drink"]),
        (["1", "1.5", "2", "2.5"], ["1", "1.5", "2", "2.5"]),
    ],
)
def test_label_spellings_are_normalized(labels, expected):
    assert read_labels(labels) == expected


@pytest.mark.parametrize("labels", [["ok", "-"], ["0", "0.5", "1"], ["a", "b", "a;b"]])
def test_declared_labels_are_classes(labels):
    assert read_labels(labels, labels=labels) == labels
    assert read_labels(labels, classes=labels) == labels


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (["a", '["a", "b"]'], "row 3: .* is a list of several"),
        (["['a' 'b']"], "list of several"),
        (["[0 1]"], "list of several"),
        (["billing", "billing;login"], "joins several labels: billing, login"),
        (["a, b", "b, a"], "joins several labels"),
        (["0.1", "0.85", "1"], "scores, not classes"),
        ([str(index / 5) for index in range(26)], "scores, not classes"),
    ],
)
def test_multiple_labels_and_scores_are_rejected(labels, message):
    with pytest.raises(InputError, match=message):
        read_labels(labels)


@pytest.mark.parametrize("name", ["data.jsonl", "data.parquet"])
def test_single_item_list_is_unwrapped(name):
    table = pd.DataFrame({"text": ["a", "b", "c"], "labels": [["x"], [], ["y"]]})
    table.to_parquet("data.parquet")
    table.to_json("data.jsonl", orient="records", lines=True)
    assert read_examples(name)["label"].fillna("<none>").tolist() == ["x", "<none>", "y"]


@pytest.mark.parametrize("header", ["text,note,label", "premise,hypothesis,label"])
def test_total_row_is_not_a_class(header):
    Path("data.csv").write_text(f"{header}\na,b,1\nc,d,2\nTotal,,3\n")
    assert read_examples("data.csv", DataOptions(language="en"))["label"].tolist() == ["1", "2"]


def test_ambiguous_label_columns_require_a_mapping():
    Path("data.csv").write_text("text,category,target\na,news,spam\n")
    with pytest.raises(InputError, match=r"'category' and 'target'.*--data.columns label=target"):
        read_examples("data.csv")
    assert read_examples("data.csv", DataOptions(columns="label=target"))["label"].tolist() == ["spam"]
    assert len(read_examples("data.csv", labelled=False)) == 1


def test_extra_class_is_allowed_if_model_classes_match():
    labels = conform_labels(pd.Series(["A", "b", "new"]), ["a", "b"], "test", allow_extra=True)
    assert labels.tolist() == ["a", "b", "new"]


@pytest.mark.parametrize(
    ("labels", "classes"),
    [
        (["positive", "negative", "neutrall"], ["positive", "negative", "neutral"]),
        (list("01234"), list("12345")),
        ([f"label {index}" for index in range(500)], [f"class {index}" for index in range(500)]),
    ],
)
def test_mismatched_classes_raise_a_truncated_error(labels, classes):
    with pytest.raises(InputError, match="unknown label") as exception_info:
        conform_labels(pd.Series(labels), classes, "test", allow_extra=True)
    assert len(str(exception_info.value)) < 600


def test_label_order_mismatch_adds_a_note(run_command, fit_directory):
    rows = [row | {"label": toy.CLASSES[::-1].index(row["label"])} for row in toy.generate_english_rows(30, start=3000)]
    flags = ["--data.test", toy.write_csv(Path("test.csv"), rows), "--data.labels", ",".join(toy.CLASSES[::-1])]
    run_command(
        "tta-test", "--checkpoint", fit_directory, "--views", "none", "--data.language", "en", "--out", "out", *flags
    )
    results = json.loads(Path("out/results.json").read_text())
    assert results["average"]["accuracy"]["original"] == 1
    assert any("0 as contradiction" in note for note in results["notes"])


def test_two_class_data_is_tested_on_merged_classes(run_command, fit_directory):
    rows = toy.generate_english_rows(30, start=3000)
    rows = [row if row["label"] == "entailment" else row | {"label": "not_entailment"} for row in rows]
    path = toy.write_csv(Path("test.csv"), rows)
    flags = [
        "--checkpoint",
        fit_directory,
        "--views",
        "none",
        "--data.language",
        "en",
        "--data.test",
        path,
        "--out",
        "out",
    ]
    assert "--checkpoint_labels" in run_command("tta-test", *flags, status=2)
    run_command("tta-test", *flags, "--checkpoint_labels", "entailment,not_entailment,not_entailment")
    assert json.loads(Path("out/results.json").read_text())["average"]["accuracy"]["original"] == 1
    run_command("predict", "--aggregator", "out", "--input", path, "--output", "out.csv", "--data.language", "en")
    assert pd.read_csv("out.csv")["prediction"].tolist() == [row["label"] for row in rows]
