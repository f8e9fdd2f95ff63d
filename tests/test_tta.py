"""The `tta-test` command with provided translations."""

import json
import os
import shutil
import signal
import zipfile
from pathlib import Path

import pandas as pd
import pytest
import torch
import toy
from filelock import FileLock
from hooks import build_callback_config

from xnli_tta.aggregate.methods import answer
from xnli_tta.aggregate.scores import ScoreTable
from xnli_tta.errors import Interrupted
from xnli_tta.model.classifier import Classifier, set_class_names
from xnli_tta.model.scoring import Scorer

EXAMPLES, TRANSLATIONS = toy.generate_multilingual_rows(150, ["sw", "ur"])
METHODS = ["original", "en", "mean", "nelder-mead", "best-view", "calibrated", "selected"]


@pytest.fixture
def run_tta_test(run_command, fit_directory, tmp_path):
    """Run `tta-test` into out/, and return its captured output."""

    def run_with_flags(*flags, examples=EXAMPLES, translations=TRANSLATIONS, status=0):
        test_path = toy.write_csv(tmp_path / "test.csv", examples)
        translations_path = toy.write_csv(tmp_path / "mt.csv", translations)
        input_flags = ["--checkpoint", fit_directory, "--data.test", test_path, "--translations", translations_path]
        return run_command(
            "tta-test", *input_flags, "--out", "out", "--trainer.accelerator", "cpu", *flags, status=status
        )

    return run_with_flags


@pytest.fixture
def scored_lengths(monkeypatch):
    """Return a list that records the token count of every text passed to `Scorer.score_tokens`."""
    lengths = []
    score_tokens = Scorer.score_tokens

    def record_lengths_and_score(scorer, tokens):
        lengths.extend(tokens.lengths)
        return score_tokens(scorer, tokens)

    monkeypatch.setattr(Scorer, "score_tokens", record_lengths_and_score)
    return lengths


def read_results(output_directory="out"):
    return json.loads(Path(output_directory, "results.json").read_text())


def test_run_directory_contains_results_predictions_and_report(run_tta_test):
    output = run_tta_test()
    for language_results in read_results()["languages"].values():
        assert language_results["rows"] == 75
        assert language_results["accuracy"]["original"] < 0.5
        assert language_results["accuracy"]["en"] == language_results["accuracy"]["nelder-mead"] == 1
        assert language_results["gain_interval"]["en"][0] > 0.3
    assert output.splitlines()[1].split() == ["language", "rows", *METHODS]

    predictions = pd.read_parquet("out/predictions.parquet")
    assert list(predictions) == ["language", "id", "label", *METHODS]
    assert predictions[["language", "en"]].to_numpy().tolist() == [[row["language"], row["label"]] for row in EXAMPLES]
    scores = ScoreTable.load(Path("out/scores.parquet"))
    assert pd.read_parquet(scores.path)["view"].tolist() == ["original", "en"] * 150
    assert [scores.classes[index] for index in answer(scores).by_method["mean"]] == predictions["mean"].tolist()
    aggregator = json.loads(Path("out/aggregator.json").read_text())
    assert sum(aggregator["weights"]["sw"].values()) == pytest.approx(1)
    assert aggregator["model"]["weights"] == read_results()["settings"]["weights"]
    assert '<th scope="row">sw</th><td>75</td>' in Path("out/report.html").read_text()


def test_saved_config_reproduces_the_run(run_tta_test, run_command):
    run_tta_test("--data.limit", 40, "--seed", 3)
    run_command("tta-test", "--config", "out/config.yaml", "--out", "again")
    assert read_results("again") == read_results()


def test_class_order_is_read_from_the_checkpoint(run_tta_test, fit_directory):
    classifier = Classifier.load(fit_directory)
    for weight in classifier.model.classifier.parameters():
        weight.data = weight.data.flip(0)
    class_names = {"named": ["CONTRADICTION", "NEUTRAL", "ENTAILMENT"], "generic": ["L_0", "L_1", "L_2"]}
    for directory, names in class_names.items():
        set_class_names(classifier.model.config, names)
        classifier.export_model(Path(directory), 128)
    run_tta_test("--checkpoint", "named")
    assert read_results()["average"]["accuracy"]["en"] == 1
    assert "The classes are L_0, L_1, L_2" in run_tta_test("--checkpoint", "generic", status=2)
    run_tta_test("--checkpoint", "generic", "--checkpoint_labels", "contradiction,neutral,entailment", "--overwrite")
    assert read_results()["average"]["accuracy"]["en"] == 1


def test_two_class_checkpoint_is_rejected_for_three_classes(run_tta_test):
    binary_checkpoint = toy.save_tiny_model(Path("binary"), classes=["entailment", "not_entailment"])
    assert "unknown label 'contradiction', 'neutral'" in run_tta_test("--checkpoint", binary_checkpoint, status=2)


def test_missing_view_is_counted_and_other_views_are_used(run_tta_test):
    output = run_tta_test(translations=TRANSLATIONS[6::2])
    predictions = pd.read_parquet("out/predictions.parquet")
    rows_without_view = predictions[(predictions["language"] == "ur") | (predictions.index < 6)]
    assert rows_without_view[["en", "mean", "nelder-mead"]].eq(rows_without_view["original"], axis=0).all(axis=None)
    assert [language_results["missing"] for language_results in read_results()["languages"].values()] == [
        {"en": 3},
        {"en": 75},
    ]
    assert "en" not in read_results()["languages"]["ur"]["accuracy"]
    assert "sw 3, ur 75" in output


def test_repeated_ids_and_pairs_keep_their_rows_and_are_scored_once(run_tta_test, scored_lengths):
    rows = [EXAMPLES[0] | {"id": "007", "label": label} for label in ("entailment", "neutral", "-")]
    run_tta_test(examples=rows)
    assert len(scored_lengths) == 2
    assert pd.read_parquet("out/predictions.parquet")["id"].tolist() == ["007"] * 3
    language_results = read_results()["languages"]["sw"]
    assert (language_results["rows"], language_results["unlabelled"], language_results["accuracy"]["en"]) == (2, 1, 0.5)


def test_truncated_texts_are_counted(run_tta_test):
    run_tta_test("--views", "none", examples=[EXAMPLES[0] | {"premise": "cat " * 99}, EXAMPLES[2]])
    assert read_results()["languages"]["sw"]["cut"] == {"original": 1}


def test_single_text_examples_are_scored(run_tta_test):
    checkpoint = toy.save_tiny_model(Path("model"), classes=toy.CLASSES)  # records no input kind
    examples = [{"language": "sw", "text": row["hypothesis"], "label": row["label"]} for row in EXAMPLES[:12:2]]
    translations = [
        {"language": "sw", "view_language": "id", "source_text": row["source_hypothesis"], "text": row["hypothesis"]}
        for row in TRANSLATIONS[:12:2]
    ]
    run_tta_test("--checkpoint", checkpoint, "--views", "id", examples=examples, translations=translations)
    assert read_results()["languages"]["sw"]["scored"] == {"original": 6, "id": 6}
    assert pd.read_parquet("out/predictions.parquet")["id"].tolist() == list("012345")  # not the Indonesian view


def test_validation_rows_overlapping_test_rows_are_excluded_from_fitting(run_tta_test, tmp_path):
    examples, translations = toy.generate_multilingual_rows(30, ["sw", "ur"], start=150)
    validation_path = toy.write_csv(
        tmp_path / "validation.csv", examples + [row | {"hypothesis": "new"} for row in EXAMPLES[:4]]
    )
    output = run_tta_test("--data.validation", validation_path, translations=TRANSLATIONS + translations)
    assert "4 validation examples share their first text" in output
    assert pd.read_parquet("out/scores.parquet")["split"].value_counts().to_dict() == {"test": 300, "validation": 60}
    assert read_results()["fitting"] == "validation"
    assert "cross-fit" in run_tta_test("--data.validation", "test.csv", status=2)
    swahili_translations = TRANSLATIONS + translations[::2]
    assert "No ur example of" in run_tta_test(
        "--data.validation", validation_path, translations=swahili_translations, status=2
    )
    output = run_tta_test(
        "--data.validation", validation_path, "--overwrite", translations=TRANSLATIONS + translations[3:]
    )
    assert "Views that validation examples lack: en 3" in output


@pytest.fixture
def parallel_rows():
    """Return parallel English and Swahili examples with shared ids, as in XNLI, and the Swahili translations."""
    swahili_rows, translations = toy.generate_multilingual_rows(60, start=3000)
    english_rows = [{"language": "en"} | row for row in toy.generate_english_rows(60, start=3000)]
    return [
        row | {"id": row_id} for rows in (english_rows, swahili_rows) for row_id, row in enumerate(rows)
    ], translations


def test_oracle_is_opt_in_and_excluded_from_regular_methods(run_tta_test, parallel_rows):
    examples, translations = parallel_rows
    translations = [row | {"hypothesis": row["premise"]} for row in translations]  # without the class's cue word
    run_tta_test("--data.languages", "sw", examples=examples, translations=translations)
    baseline_results = read_results()
    assert baseline_results["oracle"] == []
    output = run_tta_test(
        "--data.languages", "sw", "--views", "en,oracle", examples=examples, translations=translations
    )
    accuracy = read_results()["average"]["accuracy"]
    assert accuracy.items() > baseline_results["average"]["accuracy"].items()
    assert accuracy["oracle"] == 1 > accuracy["mean"]
    assert read_results()["oracle"] == ["oracle", "mean+oracle", "nelder-mead+oracle"]
    aggregator = json.loads(Path("out/aggregator.json").read_text())
    del aggregator["model"]["view_sources"]  # lists every view of the run, with or without a weight
    assert "oracle" not in json.dumps(aggregator)
    assert "upper bounds" in output
    assert "upper bounds" in Path("out/report.html").read_text()


def test_human_english_passed_as_a_translation_is_marked_as_oracle(run_tta_test, parallel_rows):
    output = run_tta_test(examples=parallel_rows[0], translations=parallel_rows[1])
    assert read_results()["oracle"] == METHODS[1:]
    assert "mean (oracle)" in output


def test_added_languages_and_views_reuse_existing_scores(run_tta_test, scored_lengths):
    text_counts = []
    for flags in (["--data.languages", "sw", "--views", "none"], ["--views", "none"], [], []):
        scored_lengths.clear()
        run_tta_test(*flags)
        text_counts.append(len(scored_lengths))
    assert text_counts == [75, 75, 150, 0]
    assert read_results()["average"]["accuracy"]["en"] == 1


def test_changed_run_identity_requires_overwrite(run_tta_test, fit_directory):
    run_tta_test()
    initial_results = read_results()
    modified_classifier = Classifier.load(fit_directory)
    torch.nn.init.zeros_(modified_classifier.model.classifier.weight)
    modified_classifier.export_model(Path("modified"), 128)
    assert "differs in: weights" in run_tta_test("--checkpoint", "modified", status=2)
    assert "differs in: max_length" in run_tta_test("--max_length", 9, status=2)
    assert "differs in: test data" in run_tta_test(examples=EXAMPLES[::-1], status=2)
    assert "differs in: test sw en" in run_tta_test(translations=TRANSLATIONS[1:], status=2)
    assert "omits: test sw original" in run_tta_test("--data.languages", "ur", status=2)
    assert "contains the output of fit" in run_tta_test("--out", fit_directory, "--overwrite", status=2)
    with FileLock("out/.lock"):
        assert "Another job" in run_tta_test("--overwrite", status=2)
    assert read_results() == initial_results
    run_tta_test("--checkpoint", "modified", "--overwrite")
    assert read_results()["average"]["accuracy"]["en"] < 0.5


def test_sigterm_stops_scoring_and_the_same_command_resumes(run_tta_test, scored_lengths, monkeypatch):
    flags = ["--trainer.callbacks", json.dumps([build_callback_config("SendSignal")])]
    with monkeypatch.context() as patch, pytest.raises(Interrupted) as exception_info:
        patch.setenv("TEST_SIGNAL_AFTER", "1")
        patch.setenv("TEST_SIGNAL", str(int(signal.SIGTERM)))
        run_tta_test(*flags)
    assert (exception_info.value.code, len(scored_lengths), Path("out/results.json").exists()) == (143, 150, False)
    run_tta_test(*flags)
    assert len(scored_lengths) == 300
    run_tta_test("--out", "uninterrupted")
    assert read_results() == read_results("uninterrupted")


def test_incomplete_run_exits_with_an_error(run_tta_test):
    assert "1 of 2 chunks have no scores" in run_tta_test("--trainer.limit_predict_batches", 1, status=2)


def test_report_escapes_file_names_and_example_texts(run_tta_test, tmp_path):
    rows_with_markup = [row | {"premise": f"{row['premise']} <script>"} for row in TRANSLATIONS]
    run_tta_test("--translations", toy.write_csv(tmp_path / "<script>.csv", rows_with_markup))
    page_html = Path("out/report.html").read_text()
    assert "&lt;script&gt;.csv" in page_html
    assert " &lt;script&gt;</p>" in page_html
    assert "<script>" not in page_html


@pytest.fixture
def checkpoint_directories(fit_directory):
    """Copy `fit_directory` into checkpoints/ as an older, a current and a newer, unfinished checkpoint."""
    for name, age_seconds in {"old": 200, "good": 100, "unfinished": 0}.items():
        metrics_path = Path(shutil.copytree(fit_directory, f"checkpoints/{name}"), "metrics.json")
        modified_time = metrics_path.stat().st_mtime - age_seconds
        os.utime(metrics_path, (modified_time, modified_time))
    Path("checkpoints/unfinished/metrics.json").unlink()


def write_toy_archives(directory):
    for archive_name, path_template in {"XNLI-1.0": "xnli.{}.tsv", "XNLI-MT-1.0": "xnli/xnli.{}.en.tsv"}.items():
        with zipfile.ZipFile(directory / f"{archive_name}.zip", "w") as file:
            for split, start_index in {"test": 0, "dev": 30}.items():
                lines = ["language\tgold_label\tsentence1_binary_parse\tsentence1\tsentence2\tpromptID\tpairID"]
                indexed_rows = list(enumerate(toy.generate_multilingual_rows(30, start=start_index)[0], start_index))
                if "MT" in archive_name:  # reversed, so that only the pair ids can join the two archives
                    indexed_rows = list(enumerate(toy.generate_english_rows(30, start_index), start_index))[::-1]
                for row_id, row in indexed_rows:
                    lines.append(
                        f"sw\t{row['label']}\t\t{row['premise']}\t{row['hypothesis']}\t{row_id // 3}\t{row_id}"
                    )
                file.writestr(f"__MACOSX/{archive_name}/._{path_template.format(split).rpartition('/')[2]}", "")
                file.writestr(f"{archive_name}/{path_template.format(split)}", "\n".join(lines))


@pytest.mark.usefixtures("checkpoint_directories")
def test_experiment_1_reads_a_url_zip_files_or_extracted_files(run_command, http_server):
    directory, url, request_paths = http_server
    write_toy_archives(directory)
    for archive_path in directory.iterdir():
        shutil.unpack_archive(archive_path, "unpacked")
    for archives_location in (url, url, directory, "unpacked"):
        run_command("tta-test", "--data.archives", archives_location, "--overwrite")
        results = read_results("runs/good")
        assert (results["fitting"], results["languages"]["sw"]["accuracy"]["en"]) == ("validation", 1)
    assert request_paths == ["/XNLI-1.0.zip", "/XNLI-MT-1.0.zip"]


@pytest.mark.usefixtures("checkpoint_directories")
def test_experiment_1_runs_on_excerpts_of_the_official_archives(run_command, http_server, real_data):
    directory, url, _ = http_server
    for name in ("XNLI-1.0", "XNLI-MT-1.0"):
        shutil.make_archive(str(directory / name), "zip", real_data / "formats", name)
    run_command("tta-test", "--data.archives", url)
    results = read_results("runs/good")
    assert (len(results["languages"]), results["fitting"], results["oracle"]) == (15, "validation", [])
    assert results["views"]["en"]["sources"] == {"ar": ["xnli.test.en.tsv", "xnli.dev.en.tsv"]}


def test_download_only_fetches_both_archives_before_any_model_is_trained(run_command, http_server):
    directory, url, request_paths = http_server
    write_toy_archives(directory)
    run_command("tta-test", "--data.archives", url, "--download_only")
    assert (request_paths, Path("runs").exists()) == (["/XNLI-1.0.zip", "/XNLI-MT-1.0.zip"], False)


@pytest.mark.usefixtures("checkpoint_directories")
def test_failed_download_is_not_cached(run_command, http_server):
    directory, url, _ = http_server
    assert "Cannot download" in run_command("tta-test", "--data.archives", url, status=2)
    (directory / "XNLI-1.0.zip").write_text("<html>Sign in</html>")
    assert "not a zip file" in run_command("tta-test", "--data.archives", url, status=2)
    write_toy_archives(directory)
    run_command("tta-test", "--data.archives", url)
