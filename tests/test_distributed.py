"""Two CPU processes under Lightning's DDP produce the same results as one process."""

import json
import re
import signal
from pathlib import Path

import pandas as pd
import pytest
import toy
from hooks import build_callback_config, read_recorded_batches
from launchers import start_two_nodes

TRANSLATOR_FLAGS = ["--translator", "services:swap_prefixes"]


def read_metrics(fit_directory):
    return json.loads(Path(fit_directory, "metrics.json").read_text())


@pytest.mark.parametrize("row_count", [1, 61])
def test_two_processes_match_one_process_on_tta_test(run_command, fit_directory, tmp_path, row_count):
    examples, translations = toy.generate_multilingual_rows(row_count, ["sw", "ur", "de"])
    flags = ["tta-test", "--checkpoint", fit_directory, "--trainer.accelerator", "cpu"]
    flags += ["--data.test", toy.write_csv(tmp_path / "test.csv", examples)]
    flags += ["--translations", toy.write_csv(tmp_path / "mt.csv", translations)]
    output = toy.wait_for_exit(toy.start_command(*flags, "--trainer.devices", 2))
    run_command(*flags, "--out", "one")
    assert len(re.findall(r"^language +rows", output, re.M)) == 1
    [two_process_directory] = Path("runs").iterdir()
    assert len(pd.read_parquet(two_process_directory / "predictions.parquet")) == row_count
    for name in ("predictions.parquet", "scores.parquet"):
        pd.testing.assert_frame_equal(
            pd.read_parquet(two_process_directory / name), pd.read_parquet(Path("one", name)), atol=1e-3
        )
    assert (two_process_directory / "results.json").read_text() == Path("one/results.json").read_text()


def test_two_process_training_matches_one_process_after_sigterm(run_command, encoder, tmp_path):
    # The last training batch has one row, and validation has one batch, so one rank is empty in each case.
    flags = ["fit", "--model.name", encoder, "--model.dropout", 0, "--data.batch_size", 12, "--optimizer.lr", 1e-3]
    flags += ["--trainer.max_epochs", 2]
    flags += ["--data.train", toy.write_csv(tmp_path / "train.csv", toy.generate_english_rows(61))]
    flags += ["--data.validation", toy.write_csv(tmp_path / "validation.csv", toy.generate_english_rows(7, start=900))]
    flags += ["--trainer.accelerator", "cpu", "--trainer.precision", "32-true"]
    callbacks = json.dumps(
        [
            build_callback_config("RecordBatches", output_directory=str(tmp_path)),
            build_callback_config("SendSignal"),
            "LearningRateMonitor",
        ]
    )
    two_process_flags = [*flags, "--out", "two", "--trainer.devices", 2, "--trainer.callbacks", callbacks]
    toy.wait_for_exit(
        toy.start_command(*two_process_flags, TEST_SIGNAL_AFTER="8", TEST_SIGNAL=str(int(signal.SIGTERM))), status=143
    )
    assert "from step 8" in toy.wait_for_exit(toy.start_command(*two_process_flags))
    run_command(*flags, "--out", "one")

    assert len(list(tmp_path.glob("batches-*"))) == 2
    for epoch in (0, 1):
        trained_rows = [
            tuple(row) for batch in read_recorded_batches(tmp_path) if batch["epoch"] == epoch for row in batch["rows"]
        ]
        assert len(trained_rows) == len(set(trained_rows)) == 61
    toy.assert_same_training("one", "two")
    expected_metrics = read_metrics("one")["best"]
    actual_metrics = read_metrics("two")["best"]
    assert actual_metrics.pop("confusion") == expected_metrics.pop("confusion")
    assert actual_metrics == pytest.approx(expected_metrics, abs=1e-4)


def test_documented_trainer_script_runs_on_two_processes(fit_directory, tmp_path):
    markdown = (Path(__file__).parents[1] / "docs/python.md").read_text()
    [script] = [block for block in re.findall(r"```python\n(.*?)```", markdown, re.S) if "L.Trainer(" in block]
    script = script.replace("google-bert/bert-base-multilingual-cased", str(fit_directory))
    Path("script.py").write_text(script.replace("L.Trainer(", "L.Trainer(accelerator='cpu', devices=2, "))
    examples, translations = toy.generate_multilingual_rows(61, ["sw", "ur"])
    rows_by_file = {
        "train": toy.generate_english_rows(61),
        "validation": toy.generate_english_rows(9, 900),
        "test": examples,
        "english": translations,
    }
    for name, rows in rows_by_file.items():
        toy.write_csv(tmp_path / f"{name}.csv", rows)
    output = toy.wait_for_exit(toy.start_command(script="script.py"))
    assert re.findall(r"average +(\d+) +\S+ +(\S+)", output) == [("61", "100.0")]


@pytest.mark.slow
def test_launched_ranks_translate_from_a_warm_cache(run_command, tmp_path):
    input_path = toy.write_csv(tmp_path / "test.csv", toy.generate_multilingual_rows(6)[0])
    flags = ["translate", "--input", input_path, *TRANSLATOR_FLAGS]
    run_command(*flags, "--output", "one.csv")
    outputs = [toy.wait_for_exit(process) for process in start_two_nodes(*flags, "--output", "two.csv")]
    assert "".join(outputs).count("Wrote 6 translations") == 1
    assert Path("two.csv").read_bytes() == Path("one.csv").read_bytes()


@pytest.mark.slow
def test_two_node_training_matches_one_process(run_command, encoder):
    train_path = toy.write_csv(Path("train.csv"), toy.generate_english_rows(70))
    flags = ["fit", "--model.name", encoder, "--data.train", train_path, "--model.dropout", 0]
    flags += ["--trainer.precision", "32-true", "--trainer.max_epochs", 2, "--optimizer.lr", 1e-3]
    for process in start_two_nodes(*flags, "--out", "two"):
        toy.wait_for_exit(process)
    run_command(*flags, "--out", "one")
    toy.assert_same_training("one", "two")


@pytest.mark.slow
def test_two_nodes_match_one_process_on_adaptive_run(run_command, fit_directory):
    flags = ["tta-test", "--checkpoint", fit_directory, *TRANSLATOR_FLAGS, "--adaptive"]
    for split, start_index in {"test": 0, "validation": 300}.items():
        examples, _ = toy.generate_multilingual_rows(121, ["sw", "ur", "de"], start_index)
        flags += [f"--data.{split}", toy.write_csv(Path(f"{split}.csv"), examples)]
    for process in start_two_nodes(*flags, "--out", "run two"):
        toy.wait_for_exit(process)
    run_command(*flags, "--out", "run one")
    assert Path("run one/results.json").read_text() == Path("run two/results.json").read_text()


@pytest.mark.slow
def test_two_processes_match_one_process_on_head_first_folds_and_prediction(run_command, encoder):
    device_flags = ["--trainer.devices", 2, "--trainer.accelerator", "cpu"]
    train_path = toy.write_csv(Path("train.csv"), toy.generate_english_rows(120))
    flags = ["fit", "--model.name", encoder, "--data.train", train_path, "--folds", 2]
    flags += ["--model.schedule", "head-first", "--model.head", "mean", "--model.dropout", 0]
    flags += ["--trainer.max_epochs", 2, "--trainer.precision", "32-true"]
    toy.wait_for_exit(toy.start_command(*flags, *device_flags, "--out", "two"))
    run_command(*flags, "--out", "one")
    assert read_metrics("two")["loss"]["folds"] == pytest.approx(read_metrics("one")["loss"]["folds"], abs=1e-3)

    input_path = toy.write_csv(Path("input.csv"), toy.generate_multilingual_rows(61, ["sw", "ur"])[0])
    flags = ["predict", "--checkpoint", "one", *TRANSLATOR_FLAGS, "--input", input_path]
    toy.wait_for_exit(toy.start_command(*flags, *device_flags, "--output", "two.csv"))
    run_command(*flags, "--output", "one.csv")
    pd.testing.assert_frame_equal(pd.read_csv("one.csv"), pd.read_csv("two.csv"), atol=1e-3)
