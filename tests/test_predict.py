"""`predict`, the Python API, and user-defined tasks."""

import csv
import datetime
import json
import re
import shlex
from concurrent.futures import ThreadPoolExecutor
from functools import partial, partialmethod
from pathlib import Path

import datasets
import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import toy

from xnli_tta import InputError, Predictor
from xnli_tta.data.detection import detect_languages
from xnli_tta.data.examples import read_examples
from xnli_tta.data.formats import rows as row_formats
from xnli_tta.model.scoring import Scorer
from xnli_tta.options import DataOptions
from xnli_tta.predicting import files

EXAMPLES, TRANSLATIONS = toy.generate_multilingual_rows(12, ["sw", "fr"])
LABELS = [row["label"] for row in EXAMPLES]
PAIRS = [(row["premise"], row["hypothesis"]) for row in EXAMPLES]
TRANSLATOR_FLAGS = ["--translator", "services:swap_prefixes"]


@pytest.fixture
def predict_rows(run_command, fit_directory, tmp_path):
    def run_predict(*flags, rows=EXAMPLES, status=0):
        input_path = toy.write_csv(tmp_path / "in.csv", rows)
        return run_command(
            "predict",
            "--checkpoint",
            fit_directory,
            "--input",
            input_path,
            "--output",
            "out.csv",
            *flags,
            status=status,
        )

    return run_predict


@pytest.fixture(scope="module")
def single_text_model_directory(tmp_path_factory):
    return toy.save_tiny_model(tmp_path_factory.mktemp("single_text_model"), classes=["a", "b", "c"])


def read_output(path="out.csv"):
    with Path(path).open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize("batch_size", [5, 1000])
def test_input_rows_and_columns_are_copied_unchanged(predict_rows, monkeypatch, batch_size):
    monkeypatch.setattr(row_formats, "ROW_BATCH_SIZE", batch_size)  # input with multiple batches is memory-mapped
    monkeypatch.setattr("xnli_tta.predicting.passthrough.TEXT_BATCH_SIZE", batch_size)
    notes = [
        "N/A",
        "null",
        "007",
        "1e3",
        "  padded ",
        "-5",
        'a "quote",\r\nand a break',
        "",
        "été",
        "1.50",
        "-Xy3",
        "@bob hi",
    ]
    rows = [{"ID": "007", "Note": note} | row for note, row in zip(notes, EXAMPLES, strict=True)]
    rows[3] |= {"premise": "", "hypothesis": " ", "language": ""}
    predict_rows("--translations", toy.write_csv(Path("mt.csv"), TRANSLATIONS), rows=rows)
    output_rows = read_output()
    assert [{name: row[name] for name in rows[0]} for row in output_rows] == rows
    assert list(output_rows[0])[6:] == ["prediction", "p_entailment", "p_neutral", "p_contradiction", "status"]
    assert [row["prediction"] for row in output_rows] == [*LABELS[:3], "", *LABELS[4:]]
    assert (output_rows[3]["status"], output_rows[3]["p_neutral"], output_rows[0]["status"]) == ("blank", "", "ok")
    assert sum(float(output_rows[0][f"p_{name}"]) for name in toy.CLASSES) == pytest.approx(1, abs=1e-5)
    assert sorted(path.name for path in Path().iterdir()) == ["in.csv", "mt.csv", "out.csv"]


def test_direct_scoring_matches_trainer_output(predict_rows, monkeypatch):
    predict_rows(*TRANSLATOR_FLAGS, "--trainer.precision", "32-true", "--output", "trainer.csv")
    monkeypatch.setattr("xnli_tta.tta.job.build_trainer", lambda *_: pytest.fail("A Trainer was built"))
    predict_rows(*TRANSLATOR_FLAGS)
    pd.testing.assert_frame_equal(pd.read_csv("out.csv"), pd.read_csv("trainer.csv"), atol=1e-5)


def test_class_priors_shift_the_probabilities_independently_of_row_order(predict_rows, monkeypatch):
    monkeypatch.setattr("xnli_tta.predicting.priors.MAX_FITTING_ROWS", 60)
    rows = toy.generate_multilingual_rows(90)[0]
    predict_rows(*TRANSLATOR_FLAGS, "--output", "plain.csv", rows=rows)
    flags = [*TRANSLATOR_FLAGS, "--class_priors", "entailment=0.1,neutral=0.1,contradiction=0.8"]
    predict_rows(*flags, rows=rows)
    predict_rows(*flags, "--output", "reversed.csv", rows=rows[::-1])
    baseline_probabilities, shifted_probabilities, reordered_probabilities = (
        pd.read_csv(f"{name}.csv")["p_contradiction"] for name in ("plain", "out", "reversed")
    )
    assert shifted_probabilities.mean() > baseline_probabilities.mean() + 0.05
    assert shifted_probabilities.tolist() == pytest.approx(reordered_probabilities.tolist()[::-1], abs=0.02)


def record_policy(policies, fit_policy, *arguments):
    policies.append(fit_policy(*arguments))
    return policies[-1]


def count_texts(scorer, text_counts, score_tokens, tokens):
    text_counts.append(len(tokens))
    return score_tokens(scorer, tokens)


def test_low_margins_are_rescored_after_the_prior_shift(predict_rows, monkeypatch):
    """`margin_threshold` is mocked as 0 before the priors are fitted, and as infinity afterwards."""
    rows = toy.generate_multilingual_rows(30)[0]
    flags = [*TRANSLATOR_FLAGS, "--class_priors", "uniform", "--trainer.precision", "32-true"]
    fitted_policies = []
    monkeypatch.setattr(files, "fit_class_priors", partial(record_policy, fitted_policies, files.fit_class_priors))
    monkeypatch.setattr(Scorer, "margin_threshold", property(lambda _: np.inf if fitted_policies else 0.0))
    rescored_counts = []
    monkeypatch.setattr(
        Scorer, "score_reference_tokens", partialmethod(count_texts, rescored_counts, Scorer.score_reference_tokens)
    )
    predict_rows(*flags, rows=rows)
    assert sum(rescored_counts) == 2 * len(rows)


def test_typed_columns_keep_their_types(predict_rows, single_text_model_directory):
    typed_columns = {"n": [2**60, None], "when": [datetime.datetime(2020, 1, 2)] * 2, "tags": [["a"], []]}
    table = pa.table({"premise": ["the cat", None], "hypothesis": ["never", None]} | typed_columns)
    pq.write_table(table, "in.parquet")
    predict_rows("--input", "in.parquet", "--output", "out.parquet", "--views", "none", "--data.language", "en")
    assert pq.read_table("out.parquet").select(table.column_names).equals(table)
    records = [{"id": 7, "text": "never"}, {"text": "maybe", "id": "007", "more": {"a": 1.5}}]
    Path("in.jsonl").write_text("\n".join(map(json.dumps, records)))
    predict_rows(
        "--input", "in.jsonl", "--output", "out.jsonl", "--views", "none", "--checkpoint", single_text_model_directory
    )
    output_rows = list(map(json.loads, Path("out.jsonl").read_text().splitlines()))
    assert all(expected.items() <= actual.items() for expected, actual in zip(records, output_rows, strict=True))


def test_formulas_are_written_as_text(predict_rows):
    rows = [EXAMPLES[0] | {"=note": cell, "prediction": "existing"} for cell in ("=1+1", "@SUM(1)", "-2+3", "007")]
    predict_rows(*TRANSLATOR_FLAGS, rows=rows)
    assert [row["'=note"] for row in read_output()] == ["'=1+1", "'@SUM(1)", "'-2+3", "007"]
    assert (read_output()[0]["prediction"], read_output()[0]["prediction_2"]) == ("existing", "entailment")
    predict_rows(*TRANSLATOR_FLAGS, "--output", "out.xlsx", rows=rows)
    cells = openpyxl.load_workbook("out.xlsx").active["E"]
    assert [(cell.value, cell.data_type) for cell in cells[:2]] == [("=note", "s"), ("=1+1", "s")]
    assert read_examples("out.xlsx")["premise"].tolist() == [EXAMPLES[0]["premise"]] * 4


def test_overwrite_is_required_for_an_output_and_rejected_for_the_input(predict_rows):
    Path("out.csv").write_text("existing")
    assert "--overwrite" in predict_rows(*TRANSLATOR_FLAGS, status=2)
    Path("link.csv").symlink_to("in.csv")
    assert "is the input" in predict_rows(*TRANSLATOR_FLAGS, "--output", "link.csv", "--overwrite", status=2)
    assert "sw 6" in predict_rows(*TRANSLATOR_FLAGS, "--dry_run")
    assert Path("out.csv").read_text() == "existing"
    predict_rows(*TRANSLATOR_FLAGS, "--overwrite")
    assert len(read_output()) == 12


def test_input_modified_during_scoring_produces_no_output(predict_rows, monkeypatch):
    score_reference_tokens = Scorer.score_reference_tokens

    def reverse_input_and_score(*arguments):
        toy.write_csv(Path("in.csv"), EXAMPLES[::-1])
        return score_reference_tokens(*arguments)

    monkeypatch.setattr(Scorer, "score_reference_tokens", reverse_input_and_score)
    assert "changed while" in predict_rows(*TRANSLATOR_FLAGS, status=2)
    assert not Path("out.csv").exists()


def test_blank_records_placeholder_languages_and_unused_list_columns_are_accepted(
    predict_rows, single_text_model_directory
):
    records = [{"text": "never", "labels": ["a"], "language": "N/A"}, {"id": 2}, {"text": "=) never", "language": "en"}]
    Path("in.jsonl").write_text("\n".join(map(json.dumps, records)))
    predict_rows("--input", "in.jsonl", "--views", "none", "--checkpoint", single_text_model_directory)
    assert [row["status"] for row in read_output()] == ["ok", "blank", "ok"]
    pd.DataFrame(records[2:]).to_excel("in.xlsx", engine="openpyxl")
    assert read_examples("in.xlsx")["text"].tolist() == ["=) never"]


def test_kaggle_format_indexes_classes_by_data_labels(predict_rows):
    rows = [{"id": f"00{index}"} | row for index, row in enumerate(EXAMPLES[:2])]
    assert "--data.labels" in predict_rows(*TRANSLATOR_FLAGS, "--format", "kaggle", rows=rows, status=2)
    predict_rows(
        *TRANSLATOR_FLAGS, "--format", "kaggle", "--data.labels", "contradiction,neutral,entailment", rows=rows
    )
    assert Path("out.csv").read_text() == "id,prediction\n000,2\n001,1\n"
    assert "no id column" in predict_rows(
        *TRANSLATOR_FLAGS, "--format", "kaggle", "--data.labels", ",".join(toy.CLASSES), "--overwrite", status=2
    )


def test_unrouted_and_undetected_languages_use_the_original(predict_rows, single_text_model_directory, caplog):
    caplog.set_level("INFO", "xnli_tta")
    texts = ["LE CHAT DORT SUR LE CANAPÉ DU SALON", "O gato está a dormir no sofá da sala de estar", "12 34", ""]
    predict_rows(
        *TRANSLATOR_FLAGS,
        "--views",
        "close",
        "--checkpoint",
        single_text_model_directory,
        rows=[{"id": 1, "text": text} for text in texts],
    )
    assert [(row["detected_language"], row["status"], bool(row["prediction"])) for row in read_output()] == [
        ("fr", "ok", True),
        ("pt", "no route", True),
        ("und", "language uncertain", True),
        ("", "blank", False),
    ]
    assert re.search("1 blank.*1 predicted from the original alone.*1 predicted without", caplog.text)


def test_other_rows_disambiguate_the_language_of_a_short_text():
    french_texts = [("Nous avons passé une très bonne soirée dans ce restaurant.",)] * 20
    assert detect_languages(lambda: [("Très bon produit",)]) == ["und"]
    assert detect_languages(lambda: [("Très bon produit",), ("ok",), *french_texts])[:3] == ["fr", "und", "fr"]


def test_detection_agrees_with_watson_language_column(real_data):
    table = pd.read_csv(real_data / "watson/test.csv")
    table[["premise", "hypothesis"]].to_csv("texts.csv", index=False)
    agreement_rate = (read_examples("texts.csv")["language"] == table["lang_abv"]).mean()
    print(f"{agreement_rate:.2%}")
    assert agreement_rate >= 0.98


def test_saved_aggregator_restores_views_and_rejects_a_different_model(predict_rows, run_command, fit_directory):
    test_path = toy.write_csv(Path("test.csv"), toy.generate_multilingual_rows(90, ["sw", "fr"], start=300)[0])
    run_command(
        "tta-test",
        "--checkpoint",
        fit_directory,
        "--data.test",
        test_path,
        "--views",
        "en,de",
        *TRANSLATOR_FLAGS,
        "--out",
        "run",
    )
    predict_rows("--aggregator", "run")
    output_rows = read_output()
    predictor = Predictor(aggregator="run")
    assert [row["prediction"] for row in output_rows] == LABELS
    prediction = predictor(PAIRS[0], "sw")
    assert list(prediction.views) == ["original", "en", "de"]
    assert prediction.probabilities["entailment"] == pytest.approx(float(output_rows[0]["p_entailment"]), abs=0.01)
    other_checkpoint = toy.save_tiny_model(Path("other"), classes=toy.CLASSES)
    assert "another model" in predict_rows(
        "--aggregator", "run", "--checkpoint", other_checkpoint, "--overwrite", status=2
    )
    assert "Run tta-test" in predict_rows(*TRANSLATOR_FLAGS, "--adaptive", "--overwrite", status=2)


def test_predictor_accepts_pairs_tables_and_datasets_without_side_effects(fit_directory, capfd):
    predictor = Predictor(fit_directory, translator="services:swap_prefixes")
    table = pd.DataFrame(EXAMPLES, index=[7] * 12)
    inputs = [(PAIRS, table["language"]), (table, None), (datasets.Dataset.from_list(EXAMPLES), None)]
    with ThreadPoolExecutor(3) as executor:
        for predictions in executor.map(lambda arguments: predictor(*arguments), inputs):
            assert [prediction.label for prediction in predictions] == LABELS
    prediction = predictor(PAIRS[1], "French")
    assert prediction.language == "fr"
    assert prediction.views["en"].text == (TRANSLATIONS[1]["premise"], TRANSLATIONS[1]["hypothesis"])
    view_probabilities = [view.probabilities["neutral"] for view in prediction.views.values()]
    assert prediction.probabilities["neutral"] == pytest.approx(sum(view_probabilities) / 2, abs=1e-5)
    assert [prediction.status for prediction in predictor([PAIRS[0], " ", None], "en")] == ["ok", "blank", "blank"]
    english_pairs = [(row["premise"], row["hypothesis"]) for row in TRANSLATIONS]
    translated_table = table.assign(
        premise_en=[pair[0] for pair in english_pairs], hypothesis_en=[pair[1] for pair in english_pairs]
    )
    assert [prediction.views["en"].text for prediction in Predictor(fit_directory)(translated_table)] == english_pairs
    assert predictor([]) == []
    assert capfd.readouterr() == ("", "")
    assert sorted(path.name for path in Path().iterdir()) == ["cache", "calls.jsonl"]
    for invalid_input in (
        [1],
        ["a", ("a", "b")],
        ("a", "b", "c"),
        ("a", "a" * 100_001),
        ("a", "\ud83d"),
        pd.DataFrame({"words": ["a"]}),
    ):
        with pytest.raises(InputError):
            predictor(invalid_input)


def test_workbook_is_read_like_csv():
    workbook = openpyxl.Workbook()
    workbook.active.append(["About these data"])
    sheet = workbook.create_sheet("rows")
    for row in (
        ["My reviews"],
        [],
        ["ID", "Text", "Label", "Language"],
        [7, "N/A", 1, "fr-CA"],
        [],
        ["x", 12, 0, "deu"],
    ):
        sheet.append(row)
    sheet["A4"].number_format = "000"
    workbook.save("a.xlsx")
    examples = read_examples("a.xlsx")[["id", "text", "label", "language"]]
    assert examples.to_numpy().tolist() == [["007", "N/A", "1", "fr"], ["x", "12", "0", "de"]]
    workbook.copy_worksheet(sheet)
    workbook.save("a.xlsx")
    with pytest.raises(InputError, match="several sheets"):
        read_examples("a.xlsx")


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_encoding_flag_decodes_the_input(predict_rows, encoding):
    Path("old.csv").write_text("premise;hypothesis;language\nété;oui;fr\n", encoding)
    assert "--encoding" in predict_rows("--input", "old.csv", status=2)
    predict_rows("--input", "old.csv", "--views", "none", "--encoding", encoding)
    assert read_output()[0]["premise"] == "été"


def test_integer_labels_are_classes_and_minus_one_requires_data_labels(run_command, fit_directory):
    rows = [
        {"text": row["hypothesis"] + f" {index}", "label": index % 3 - 1}
        for index, row in enumerate(toy.generate_english_rows(300))
    ]
    flags = [
        "fit",
        "--model.name",
        fit_directory,
        "--data.train",
        toy.write_csv(Path("a.csv"), rows),
        "--optimizer.lr",
        5e-3,
    ]
    assert "--data.labels 0,1,-1" in run_command(*flags, status=2)
    assert read_examples("a.csv", DataOptions(labels="no,yes"))["label"].isna().sum() == 100
    run_command(*flags, "--data.labels", "0,1,-1", "--out", "fit")
    assert Predictor("fit", views="none")("surely the cat runs 3").label == "-1"
    pair_rows = [{"premise": "the cat", "hypothesis": row["text"], "label": row["label"]} for row in rows]
    pairs_path = toy.write_csv(Path("pairs.csv"), pair_rows)
    flags = ["--data.test", pairs_path, "--views", "none"]
    message = run_command("tta-test", "--checkpoint", fit_directory, *flags, status=2)
    assert re.search("Its labels are 0, 1. The classes are entailment.*--checkpoint_labels.*--data.labels", message)


def convert_to_tickets(rows):
    topic_by_class = dict(zip(toy.CLASSES, ["billing", "delivery", "other"], strict=True))
    return [
        {"text": f"{row['hypothesis']} {row['premise']}", "label": topic_by_class[row["label"]]}
        | {"language": row.get("language", "en")}
        for row in rows
    ]


def test_commands_and_python_in_your_data_page_run(run_command, encoder, capsys):
    page_text = (Path(__file__).parents[1] / "docs/your-data.md").read_text()
    toy.write_csv(Path("english.csv"), convert_to_tickets(toy.generate_english_rows(600)))
    toy.write_csv(Path("labelled.csv"), convert_to_tickets(toy.generate_multilingual_rows(90, ["fr", "sw"])[0]))
    new_rows = convert_to_tickets(toy.generate_multilingual_rows(9, ["fr"], start=300)[0])
    toy.write_csv(Path("new.csv"), new_rows)
    extra_flags = {"fit": ["--model.name", encoder, "--optimizer.lr", 5e-3], "tta-test": TRANSLATOR_FLAGS}
    command_lines = re.findall(r"^python -m xnli_tta (.*)$", page_text, re.M)
    for command_name, *flags in (shlex.split(line, comments=True) for line in command_lines):
        run_command(command_name, *flags, *extra_flags.get(command_name, []))
    assert pd.read_excel("predictions.xlsx")["prediction"].tolist() == [row["label"] for row in new_rows]
    [script] = re.findall(r"```python\n(.*?)```", page_text, re.S)
    namespace = {}
    exec(script, namespace)
    assert namespace["tickets"]["prediction"].tolist() == [row["label"] for row in new_rows]
