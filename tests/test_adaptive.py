"""Experts, early exit, saved aggregators in `tta-test`, and leakage checks."""

import json
from pathlib import Path

import pandas as pd
import pytest
import toy
from services import read_calls

from xnli_tta.data import overlap
from xnli_tta.data.examples import read_examples
from xnli_tta.model.checkpoints import read_checkpoint_metadata
from xnli_tta.model.classifier import Classifier, set_class_names

TRANSLATOR_FLAGS = ["--translator", "services:swap_prefixes"]


def generate_mixed_rows(row_count, start_index):
    """Return French rows, half of which have an English cue, so that their original is classified confidently."""
    rows = toy.generate_multilingual_rows(row_count, ["fr"], start_index)[0]
    for index, row in enumerate(rows):
        if index // 3 % 2:
            row["hypothesis"] = row["hypothesis"].removeprefix("fr")
    return rows


def generate_detectable_french_rows(start_index):
    """Return rows with no language column, whose premises are real French."""
    return [
        {
            "premise": f"{index} nous avons passé une très bonne soirée dans ce restaurant",
            "hypothesis": row["hypothesis"],
            "label": row["label"],
        }
        for index, row in enumerate(toy.generate_multilingual_rows(90, ["fr"], start_index)[0], start_index)
    ]


def count_numbered_translations():
    return sum("number" in text for *_, texts in read_calls() for text in texts)


def read_results(output_directory="out"):
    return json.loads(Path(output_directory, "results.json").read_text())


@pytest.fixture
def run_tta_test(run_command, fit_directory, tmp_path):
    def run_with_flags(*flags, rows=None, status=0):
        test_path = toy.write_csv(tmp_path / "test.csv", rows or toy.generate_multilingual_rows(60, ["sw", "fr"])[0])
        return run_command(
            "tta-test", "--checkpoint", fit_directory, "--data.test", test_path, "--out", "out", *flags, status=status
        )

    return run_with_flags


@pytest.fixture
def expert_checkpoint(fit_directory):
    """Export the trained model with its class names reversed and in uppercase, and return its directory."""
    classifier = Classifier.load(fit_directory)
    for weight in classifier.model.classifier.parameters():
        weight.data = weight.data.flip(0)
    set_class_names(classifier.model.config, [name.upper() for name in reversed(toy.CLASSES)])
    classifier.provenance = overlap.TrainingProvenance()
    classifier.export_model(Path("expert"), 128)
    return "expert"


def test_expert_shares_translations_reorders_classes_and_reports_its_cost(run_tta_test, expert_checkpoint):
    english_rows = [{"language": "en"} | row for row in toy.generate_english_rows(9, start=3000)]
    run_tta_test(
        *TRANSLATOR_FLAGS,
        "--experts",
        f"en={expert_checkpoint}",
        rows=toy.generate_multilingual_rows(30)[0] + english_rows,
    )
    swahili_results, english_results = (read_results()["languages"][code] for code in ("sw", "en"))
    assert swahili_results["accuracy"]["en@expert"] == english_results["accuracy"]["en@expert"] == 1
    assert swahili_results["cost"]["en@expert"] == 3
    assert swahili_results["cost"]["mean"] == 5
    assert english_results["cost"]["mean"] == 2
    requested_texts = [text for *_, texts in read_calls() for text in texts]
    assert len(requested_texts) == len(set(requested_texts))
    run_tta_test(*TRANSLATOR_FLAGS, "--experts", f"en={expert_checkpoint}", "--views", "none", "--overwrite")
    assert list(read_results()["views"]) == ["en@expert"]


def test_incompatible_or_changed_expert_is_rejected(run_tta_test, expert_checkpoint, fit_directory):
    binary_checkpoint = toy.save_tiny_model(Path("binary"), classes=["entailment", "other"])
    assert "has the classes entailment, other" in run_tta_test(
        *TRANSLATOR_FLAGS, "--experts", f"en={binary_checkpoint}", status=2
    )
    assert "LANGUAGE=CHECKPOINT" in run_tta_test(*TRANSLATOR_FLAGS, "--experts", expert_checkpoint, status=2)
    run_tta_test(*TRANSLATOR_FLAGS, "--experts", f"en={expert_checkpoint}")
    assert "en@expert" in run_tta_test(*TRANSLATOR_FLAGS, "--experts", f"en={fit_directory}", status=2)


def test_adaptive_does_not_translate_skipped_views(run_tta_test, run_command, tmp_path):
    validation_path = toy.write_csv(tmp_path / "validation.csv", generate_mixed_rows(300, 600))
    rows = [
        row | {"premise": f"{row['premise']} frnumber{index}"} for index, row in enumerate(generate_mixed_rows(120, 0))
    ]
    output = run_tta_test(
        *TRANSLATOR_FLAGS, "--data.validation", validation_path, "--adaptive", "--translation_cost", 20, rows=rows
    )
    language_results = read_results()["languages"]["fr"]
    translated_count = count_numbered_translations()
    assert 30 < translated_count == language_results["scored"]["en"] == 120 * language_results["asked"]["en"] < 90
    assert list(language_results["accuracy"]) == ["original", "adaptive"]
    assert language_results["accuracy"]["adaptive"] > 0.95
    assert language_results["cost"]["adaptive"] == pytest.approx(1 + 21 * translated_count / 120)
    assert (language_results["missing"], "each view: original 100.0%" in output) == ({"en": 0}, True)

    assert read_results()["average"]["skipping_loss"]["adaptive"]["loss"] == pytest.approx(0, abs=0.01)
    assert "held-out validation rows" in " ".join(read_results()["summary"])

    run_command("aggregate", "--run", "out", "--out", "again")
    assert read_results("again") == read_results()
    assert "only --seed" in run_command("aggregate", "--run", "out", "--tolerance", 1, status=2)
    run_command("predict", "--aggregator", "out", "--adaptive", "--input", "test.csv", "--output", "labels.csv")
    predictions = pd.read_csv("labels.csv")
    assert predictions["prediction"].tolist() == pd.read_parquet("out/predictions.parquet")["adaptive"].tolist()
    assert set(predictions["status"]) == {"ok"}
    assert count_numbered_translations() == translated_count


def test_uninformative_original_is_not_scored_unless_the_translation_fails(run_tta_test, tmp_path):
    validation_path = toy.write_csv(tmp_path / "validation.csv", toy.generate_multilingual_rows(300, start=600)[0])
    rows = toy.generate_multilingual_rows(30)[0]
    rows[0]["premise"] = "swthe swFROG swsees swthe swcat swand swthe swdog swtoo"
    run_tta_test(*TRANSLATOR_FLAGS, "--data.validation", validation_path, "--adaptive", rows=rows)
    language_results = read_results()["languages"]["sw"]
    assert (language_results["rows"], language_results["scored"], language_results["missing"]) == (
        30,
        {"original": 1, "en": 29},
        {"en": 1},
    )
    assert read_results()["methods"] == ["adaptive"]
    assert "needs --data.validation" in run_tta_test(*TRANSLATOR_FLAGS, "--adaptive", status=2)


def test_saved_aggregator_excludes_the_rows_that_it_was_fitted_on(run_tta_test, run_command):
    run_tta_test(*TRANSLATOR_FLAGS, "--aggregator", "selected")
    assert "Leak" in run_tta_test("--aggregator", "out", "--out", "second", status=2)
    run_tta_test("--aggregator", "out", "--out", "second", rows=toy.generate_multilingual_rows(90, ["sw", "fr"])[0])
    results = read_results("second")
    assert (results["default"], results["fitting"]) == ("selected", "another run")
    assert [results["languages"]["sw"][key] for key in ("rows", "seen")] == [15, 30]
    new_rows = toy.generate_multilingual_rows(9, start=900)[0]
    output = run_tta_test("--aggregator", "out", "--out", "third", "--views", "de", rows=new_rows, status=2)
    assert "fitted for original, en, not de" in output
    assert "another --tolerance" in run_tta_test("--aggregator", "out", "--out", "third", "--tolerance", 2, status=2)


def test_undetermined_language_is_excluded_from_the_average(run_tta_test):
    validation_path = toy.write_csv(Path("validation.csv"), generate_detectable_french_rows(900))
    run_tta_test(
        *TRANSLATOR_FLAGS,
        "--data.validation",
        validation_path,
        rows=[*generate_detectable_french_rows(0), {"premise": "12 34", "hypothesis": "56", "label": "neutral"}],
    )
    assert (list(read_results()["languages"]), read_results()["average"]["languages"]) == (["fr", "und"], ["fr"])


def test_signature_depends_on_translations_but_not_on_class_order(run_tta_test, run_command, expert_checkpoint):
    translations = toy.generate_multilingual_rows(60, ["sw", "fr"])[1]
    altered_translations = [row | {"premise": f"cat {row['premise']}"} for row in translations]
    for name, rows in {"exact": translations, "altered": altered_translations}.items():
        Path(name).mkdir()
        run_tta_test("--translations", toy.write_csv(Path(name, "en.csv"), rows), "--out", f"{name} run")
    run_tta_test("--translations", "exact/en.csv", "--checkpoint", expert_checkpoint, "--out", "reversed")
    run_command("aggregate", "--run", "exact run,altered run,reversed", "--out", "table")
    _, altered_system, reversed_system = read_results("table")["systems"]
    assert altered_system["name"] == "altered run"
    assert reversed_system["over_first_system"]["gain"] == pytest.approx(0, abs=0.02)


def test_training_rows_and_their_translations_are_counted_and_excluded(run_tta_test):
    """The model was trained on the first 1,536 English rows. Matching ignores case and punctuation."""
    english_rows = [
        {"language": "en"} | row | {"premise": row["premise"].upper() + "!"}
        for row in toy.generate_english_rows(60, 1506)
    ]
    rows = [
        row | {"id": index}
        for language_rows in (english_rows, toy.generate_multilingual_rows(60, start=1506)[0])
        for index, row in enumerate(language_rows)
    ]
    output = run_tta_test("--views", "none", "--data.languages", "sw", rows=rows)
    assert [read_results()["languages"]["sw"][key] for key in ("rows", "seen", "unlabelled")] == [30, 30, 0]
    assert "Leak" in output
    assert pd.read_parquet("out/predictions.parquet")["seen"].tolist() == [True] * 30 + [False] * 30
    assert "trained on all 30 test rows" in run_tta_test("--views", "none", rows=english_rows[:30], status=2)


@pytest.mark.parametrize(
    ("name", "expected_splits"),
    [
        ("MoritzLaurer/mDeBERTa-v3-base-mnli-xnli", ("validation",)),
        ("cache/models--joeddav--xlm-roberta-large-xnli/snapshots/1", ("validation", "test")),
        ("facebook/bart-large-mnli", ()),
    ],
)
def test_checkpoints_trained_on_xnli_are_identified_by_name(name, expected_splits):
    assert read_checkpoint_metadata(name, {"config.json": b"{ }"}.get).provenance.xnli_splits == expected_splits


def test_nothing_is_fitted_on_a_split_that_the_model_was_trained_on(run_command, real_data):
    model_directory = toy.save_tiny_model(Path("MoritzLaurer/tiny-xnli"), classes=toy.CLASSES)
    test_path, validation_path = (real_data / f"xnli/{split}.parquet" for split in ("test", "validation"))
    flags = [
        "tta-test",
        "--checkpoint",
        model_directory,
        "--views",
        "none",
        "--data.languages",
        "sw",
        "--data.limit",
        30,
    ]
    run_command(*flags, "--data.test", test_path, "--data.validation", validation_path, "--out", "out")
    assert "nothing is fitted on it" in read_results()["notes"][0]
    assert read_results()["fitting"].startswith("cross-fitted")
    assert "Leak" in run_command(*flags, "--data.test", validation_path, status=2)


def test_xnli_share_of_watson_training_rows(real_data):
    watson_hashes = overlap.hash_rows(read_examples(real_data / "watson/train.csv"))
    assert 0.1 < overlap.compute_xnli_share(watson_hashes, "validation") < 0.2
    assert 0.2 < overlap.compute_xnli_share(watson_hashes, "test") < 0.4


def write_pairs(file_name, *pairs):
    return toy.write_csv(
        Path(file_name), [{"premise": premise, "hypothesis": hypothesis} for premise, hypothesis in pairs]
    )


def test_audit_counts_exact_normalised_and_premise_matches(run_command):
    test_path = write_pairs(
        "test.csv", ("A b.", "c"), ("ÉTÉ,  chaud", "oui"), ("A b.", "new"), ("?", "!"), ("ab", "c d"), ("x", "y")
    )
    train_paths = (
        write_pairs("a.csv", ("A b.", "c"), ("e\u0301te\u0301 chaud", "Oui!"), (".", ",")),
        write_pairs("b.csv", ("x", "y")),
    )
    overlaps = json.loads(
        run_command("audit", "--data.train", ",".join(train_paths), "--data.test", test_path, "--json")
    )
    assert [[counts[kind] for kind in ("exact", "normalised", "premise")] for counts in overlaps] == [
        [1, 2, 4],
        [1, 1, 1],
        [2, 3, 5],
    ]


def test_audit_finds_watsons_test_rows_in_xnli_and_mnli(run_command, real_data):
    train_paths = [
        real_data / name for name in ("xnli/validation.parquet", "xnli/test.parquet", "mnli/dev_matched.csv")
    ]
    output = run_command(
        "audit", "--data.train", ",".join(map(str, train_paths)), "--data.test", real_data / "watson/test.csv", "--json"
    )
    assert [counts["exact"] for counts in json.loads(output)] == [746, 1504, 2945, 5195]
