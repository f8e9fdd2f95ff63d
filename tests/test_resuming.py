"""Reuse of part files when a scoring job resumes."""

from pathlib import Path

import pandas as pd
import pytest
import toy

from xnli_tta.tta import datamodule

EXAMPLES, TRANSLATIONS = toy.generate_multilingual_rows(12, ["sw", "ur"])
ONE_CHUNK_FLAGS = ["--trainer.limit_predict_batches", 1]


@pytest.fixture
def tta_flags(fit_directory):
    test_path = toy.write_csv(Path("test.csv"), EXAMPLES)
    return ["tta-test", "--checkpoint", fit_directory, "--data.test", test_path, "--views", "none", "--out", "run"]


def test_corrupt_part_is_rescored(run_command, tta_flags):
    run_command(*tta_flags)
    expected = pd.read_parquet("run/scores.parquet")
    part_path = min(Path("run/parts").glob("*/*.parquet"))
    content = part_path.read_bytes()
    part_path.write_bytes(content.replace(b"swcat", b"swcar", 1))
    run_command(*tta_flags, *ONE_CHUNK_FLAGS)
    assert part_path.read_bytes() == content
    pd.testing.assert_frame_equal(pd.read_parquet("run/scores.parquet"), expected)


def test_outdated_part_is_not_merged(run_command, tta_flags):
    run_command(*tta_flags)
    flags = [*tta_flags, "--views", "en", "--translations", toy.write_csv(Path("english.csv"), TRANSLATIONS)]
    assert "1 of 2 chunks have no scores" in run_command(*flags, *ONE_CHUNK_FLAGS, status=2)


def test_expert_scores_follow_reordered_checkpoint_labels(run_command, fit_directory):
    flags = ["predict", "--checkpoint", fit_directory, "--input", toy.write_csv(Path("input.csv"), EXAMPLES)]
    flags += ["--translations", toy.write_csv(Path("english.csv"), TRANSLATIONS), "--experts", f"en={fit_directory}"]
    flags += ["--trainer.accelerator", "cpu"]
    run_command(*flags, "--output", "resumed.csv", *ONE_CHUNK_FLAGS, status=2)
    flags += ["--checkpoint_labels", ",".join(reversed(toy.CLASSES))]
    run_command(*flags, "--output", "resumed.csv")
    run_command(*flags, "--output", "fresh.csv")
    pd.testing.assert_frame_equal(pd.read_csv("resumed.csv"), pd.read_csv("fresh.csv"), atol=1e-5)


def test_accelerator_batching_produces_identical_scores(run_command, tta_flags, monkeypatch):
    run_command(*tta_flags)
    monkeypatch.setattr(datamodule.ViewData, "_is_on_cpu", lambda self: False)
    run_command(*tta_flags, "--out", "background")
    pd.testing.assert_frame_equal(pd.read_parquet("background/scores.parquet"), pd.read_parquet("run/scores.parquet"))
