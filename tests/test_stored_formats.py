"""Backward compatibility: files that stored/record.py recorded with a release load and reproduce its outputs."""

import gzip
import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
import toy

from xnli_tta.model.checkpoints import find_checkpoint

TRAINER_FLAGS = ["--trainer.accelerator", "cpu", "--trainer.precision", "32-true"]
FIT_ARGUMENTS = [
    *("fit", "--model.name", "initial", "--model.dropout", 0, "--data.train", "train.csv", "--data.class_weights"),
    *("--data.batch_size", 16, "--optimizer.lr", 1e-2, "--trainer.max_epochs", 3, *TRAINER_FLAGS),
]
RUN_TRANSLATIONS = {"run": "first.csv", "run_two_files": "first.csv,second.csv"}


@pytest.fixture(autouse=True)
def stored_files(tmp_path, monkeypatch):
    """Copy stored/version_1 into the working directory. Its cache/ subdirectory is the translation cache."""
    shutil.copytree(Path(__file__).with_name("stored") / "version_1", tmp_path, dirs_exist_ok=True)
    head_bytes = gzip.decompress((tmp_path / "bilstm/head.safetensors.gz").read_bytes())
    (tmp_path / "bilstm/head.safetensors").write_bytes(head_bytes)
    monkeypatch.syspath_prepend(tmp_path)


def assert_output_matches(expected_path):
    """Compare output.csv with `expected_path` on the recorded columns only, since a later release may add columns."""
    expected = pd.read_csv(expected_path).drop(columns="format_version", errors="ignore")
    pd.testing.assert_frame_equal(pd.read_csv("output.csv")[expected.columns], expected, atol=1e-4, rtol=0)


def predict_rows(run_command, checkpoint, input_path, *flags):
    run_command(
        "predict", "--checkpoint", checkpoint, "--input", input_path, "--output", "output.csv", *TRAINER_FLAGS, *flags
    )


def read_unfitted_predictions(run_directory):
    """Return the prediction columns of `run_directory` that depend only on the scores, not on a fitted aggregator."""
    return pd.read_parquet(f"{run_directory}/predictions.parquet")[["language", "label", "original", "en", "mean"]]


@pytest.mark.parametrize("checkpoint", ["stock", "bilstm", "interrupted/last.ckpt"])
def test_checkpoint_reproduces_recorded_predictions(run_command, checkpoint):
    predict_rows(run_command, checkpoint, "english.csv", "--views", "none", "--data.language", "en")
    assert_output_matches(f"expected/{checkpoint.partition('/')[0]}.csv")


def test_training_metadata_is_recovered_from_fit_directory():
    checkpoint = find_checkpoint("stock")
    assert checkpoint.class_shares == pytest.approx(dict.fromkeys(toy.CLASSES, 1 / 3))
    assert (checkpoint.class_weights, checkpoint.selection_metric) == (True, "f1")


def test_interrupted_fit_resumes_to_recorded_weights(run_command, caplog):
    caplog.set_level("INFO", "xnli_tta")
    run_command(*FIT_ARGUMENTS, "--out", "interrupted")
    assert "from step 25" in caplog.text
    toy.assert_same_training("interrupted", "stock")


def test_finished_fit_is_not_retrained(run_command):
    weights_path = Path("stock/model/model.safetensors")
    modified_time = weights_path.stat().st_mtime_ns
    run_command("fit", "--config", "stock/config.yaml")
    assert weights_path.stat().st_mtime_ns == modified_time


@pytest.mark.parametrize("adaptive", [False, True])
@pytest.mark.parametrize("run_directory", RUN_TRANSLATIONS)
def test_aggregator_reproduces_recorded_predictions(run_command, run_directory, adaptive):
    flags = [
        "--aggregator",
        run_directory,
        "--translations",
        RUN_TRANSLATIONS[run_directory],
        "--adaptive",
        json.dumps(adaptive),
    ]
    predict_rows(run_command, "stock", "test.csv", *flags)
    assert_output_matches(f"expected/{run_directory}_adaptive.csv" if adaptive else f"expected/{run_directory}.csv")


@pytest.mark.parametrize("run_directory", RUN_TRANSLATIONS)
def test_scores_aggregate_to_recorded_predictions(run_command, run_directory):
    run_command("aggregate", "--run", run_directory, "--out", "aggregated")
    pd.testing.assert_frame_equal(read_unfitted_predictions("aggregated"), read_unfitted_predictions(run_directory))


def test_run_directory_resumes_with_its_recorded_config(run_command):
    expected = read_unfitted_predictions("run")
    run_command("tta-test", "--config", "run/config.yaml")
    pd.testing.assert_frame_equal(read_unfitted_predictions("run"), expected)


def test_run_directory_resumes_with_its_recorded_command_line(run_command):
    """The stored run's config contains `int8: true`, the default of the release that wrote it."""
    expected = read_unfitted_predictions("run")
    data_flags = ["--data.test", "test.csv", "--data.validation", "validation.csv", "--translations", "first.csv"]
    run_command("tta-test", "--checkpoint", "stock", *data_flags, *TRAINER_FLAGS, "--out", "run")
    pd.testing.assert_frame_equal(read_unfitted_predictions("run"), expected)


def test_translations_file_reproduces_recorded_predictions(run_command):
    predict_rows(run_command, "stock", "test.csv", "--translations", "translated.csv")
    assert_output_matches("expected/translated.csv")


@pytest.mark.parametrize(
    ("translator", "expected_path"),
    [("stored_service:translate", "translated.csv"), ("marian/", "expected/marian.csv")],
)
def test_translation_cache_is_warm(run_command, translator, expected_path):
    """Neither translator can run: the function raises, and the model has no weights."""
    run_command(
        "translate", "--input", "test.csv", "--translator", translator, "--output", "output.csv", *TRAINER_FLAGS
    )
    assert_output_matches(expected_path)
