"""Signals, full disks, failed launches, an unreachable hub and out-of-memory errors."""

import errno
import itertools
import json
import os
import resource
import signal
import socket
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
import toy
from hooks import build_callback_config
from huggingface_hub import constants
from launchers import start_two_nodes

from xnli_tta.core import hub, storage
from xnli_tta.errors import InputError
from xnli_tta.model.classifier import Classifier
from xnli_tta.model.scoring import Scorer
from xnli_tta.runtime.trainer import AtomicCheckpointIO

TRANSLATOR_FLAGS = ["--translator", "services:swap_prefixes"]
CALLBACK_FLAGS = [
    "--trainer.callbacks",
    json.dumps([build_callback_config("SendSignal"), build_callback_config("SaveOften")]),
]
TEST_ROW_COUNT = 1600
CHUNK_SIZE = 512
OUTPUT_FILES = {"fit": "metrics.json", "tta-test": "results.json", "predict": "rows.csv", "translate": "rows.csv"}
CI_CASES = {("fit", "SIGKILL", 3), ("tta-test", "SIGKILL", 2), ("predict", "SIGTERM", 2), ("translate", "SIGTERM", 1)}


def build_arguments(command, output_directory, encoder, fit_directory):
    examples, _ = toy.generate_multilingual_rows(TEST_ROW_COUNT)
    unique_rows = [row | {"premise": f"{row['premise']} number{index}"} for index, row in enumerate(examples)]
    test_path = toy.write_csv(Path("test.csv"), unique_rows)
    train_path = toy.write_csv(Path("train.csv"), toy.generate_english_rows(70))
    file_flags = ["--input", test_path, *TRANSLATOR_FLAGS, "--output", f"{output_directory}/rows.csv"]
    output_flags = ["--out", output_directory]
    flags = {
        "fit": ["--model.name", encoder, "--data.train", train_path, "--trainer.max_epochs", 3, *output_flags],
        "tta-test": ["--checkpoint", fit_directory, "--data.test", test_path, *TRANSLATOR_FLAGS, *output_flags],
        "predict": ["--checkpoint", fit_directory, *file_flags],
        "translate": file_flags,
    }
    return [command, *flags[command], *CALLBACK_FLAGS]


def record_scored_batch_sizes(monkeypatch):
    """Return a list that receives the text count of each `Scorer.score_tokens` call."""
    batch_sizes = []
    original_score_tokens = Scorer.score_tokens

    def score_tokens(self, tokens):
        batch_sizes.append(len(tokens.lengths))
        return original_score_tokens(self, tokens)

    monkeypatch.setattr(Scorer, "score_tokens", score_tokens)
    return batch_sizes


def limit_device_memory(monkeypatch, max_token_count):
    original_forward = Classifier.forward

    def forward(self, inputs):
        if inputs["input_ids"].numel() > max_token_count:
            raise torch.OutOfMemoryError
        return original_forward(self, inputs)

    monkeypatch.setattr(Classifier, "forward", forward)


@pytest.fixture
def text_pairs():
    return [(row["premise"], row["hypothesis"]) for row in toy.generate_english_rows(300)]


@pytest.mark.parametrize(
    ("command", "signal_name", "batch_count"),
    [
        pytest.param(*case, marks=[] if case in CI_CASES else pytest.mark.slow)
        for case in itertools.product(OUTPUT_FILES, ("SIGTERM", "SIGKILL"), (1, 2, 3))
    ],
)
def test_killed_command_resumes_to_uninterrupted_result(
    run_command, encoder, fit_directory, monkeypatch, command, signal_name, batch_count
):
    arguments = build_arguments(command, "resumed", encoder, fit_directory)
    signal_number = int(signal.Signals[signal_name])
    process = toy.start_command(*arguments, TEST_SIGNAL_AFTER=str(batch_count), TEST_SIGNAL=str(signal_number))
    toy.wait_for_exit(process, status=143 if signal_name == "SIGTERM" else -9)
    output_file = OUTPUT_FILES[command]
    assert not Path("resumed", output_file).exists()

    batch_sizes = record_scored_batch_sizes(monkeypatch)
    run_command(*arguments)
    remaining_row_count = TEST_ROW_COUNT - CHUNK_SIZE * batch_count
    assert sum(batch_sizes) == (2 * remaining_row_count if command in ("tta-test", "predict") else 0)

    monkeypatch.setenv("XNLI_TTA_CACHE", "second cache")
    run_command(*build_arguments(command, "uninterrupted", encoder, fit_directory))
    if command == "fit":
        actual_weights = torch.load("resumed/last.ckpt")["state_dict"]
        expected_weights = torch.load("uninterrupted/last.ckpt")["state_dict"]
        torch.testing.assert_close(actual_weights, expected_weights, atol=0, rtol=0)
    assert Path("resumed", output_file).read_bytes() == Path("uninterrupted", output_file).read_bytes()


@pytest.mark.slow
def test_killed_rank_fails_every_node(fit_directory):
    test_path = toy.write_csv(Path("test.csv"), toy.generate_multilingual_rows(60, ["sw", "ur"])[0])
    flags = ["--checkpoint", fit_directory, "--data.test", test_path, "--views", "none"]
    flags += ["--trainer.callbacks", json.dumps([build_callback_config("KillRankOne")])]
    for process in start_two_nodes("tta-test", *flags):
        toy.wait_for_exit(process, status=1)


@pytest.mark.filterwarnings("ignore:.*srun")
def test_slurm_task_count_must_equal_device_count(run_command, fit_directory, monkeypatch):
    variables = {"NTASKS": 4, "NTASKS_PER_NODE": 4, "JOB_NAME": "job", "PROCID": 0, "LOCALID": 0, "NODEID": 0}
    for name, value in variables.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    test_path = toy.write_csv(Path("test.csv"), toy.generate_multilingual_rows(3)[0])
    flags = ["--checkpoint", fit_directory, "--data.test", test_path, "--views", "none"]
    assert "SLURM_NTASKS is 4" in run_command("tta-test", *flags, status=2)


def test_full_disk_error_names_path_and_preserves_previous_file(monkeypatch):
    storage.write_text(Path("results.json"), "old")
    monkeypatch.setattr(os, "fsync", Mock(side_effect=OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))))
    with pytest.raises(InputError, match=r"Cannot write results\.json: No space left"):
        storage.write_text(Path("results.json"), "new")
    assert {path.name: path.read_text() for path in Path().iterdir()} == {"results.json": "old"}


def test_file_size_limit_error_names_model_path(fit_directory):
    classifier = Classifier.load(fit_directory)
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, hard_limit))
    try:
        with pytest.raises(InputError, match=r"Cannot write model.*too large"):
            classifier.export_model(Path("model"), 128)
        with pytest.raises(InputError, match=r"Cannot write last.ckpt.*too large"):
            AtomicCheckpointIO().save_checkpoint(classifier.state_dict(), "last.ckpt")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (soft_limit, hard_limit))
    assert not list(Path().iterdir())


def test_unreachable_hub_error_lists_every_missing_model(run_command, monkeypatch):
    test_path = toy.write_csv(Path("test.csv"), toy.generate_multilingual_rows(3)[0])
    flags = ["--checkpoint", "example/model", "--experts", "en=example/expert", "--data.test", test_path]
    with socket.create_server(("127.0.0.1", 0)) as unresponsive_server:
        monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{unresponsive_server.getsockname()[1]}")
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(hub, "CONNECT_TIMEOUT_SECONDS", 0.1)
        hub.is_online.cache_clear()
        message = run_command("tta-test", *flags, status=2)
    assert all(expected in message for expected in ("example/model", "example/expert", "--download_only"))


def test_out_of_memory_error_reduces_batch_size(fit_directory, text_pairs, monkeypatch):
    scorer = Scorer(Classifier.load(fit_directory), torch.float32)
    expected_logits = scorer.score_texts(text_pairs).logits
    limit_device_memory(monkeypatch, max_token_count=300)
    torch.testing.assert_close(scorer.score_texts(text_pairs).logits, expected_logits, atol=1e-4, rtol=0)


def test_out_of_memory_error_on_one_text_raises_input_error(fit_directory, text_pairs, monkeypatch):
    scorer = Scorer(Classifier.load(fit_directory), torch.float32)
    limit_device_memory(monkeypatch, max_token_count=5)
    with pytest.raises(InputError, match="too little memory"):
        scorer.score_texts(text_pairs)
