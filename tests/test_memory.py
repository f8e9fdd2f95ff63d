"""A finished job's model is freed before the next model finishes loading."""

import gc
import weakref
from pathlib import Path

import pytest
import toy

from xnli_tta.model import loading


@pytest.fixture
def live_model_counts(monkeypatch):
    """Yield the number of models in memory after each load, with automatic garbage collection disabled."""
    load_directory = loading.load_directory
    weight_references = []
    counts = []

    def load_and_count_models(*arguments):
        model_parts = load_directory(*arguments)
        weight_references.append(weakref.ref(model_parts.model.get_input_embeddings().weight))
        counts.append(sum(reference() is not None for reference in weight_references))
        return model_parts

    monkeypatch.setattr(loading, "load_directory", load_and_count_models)
    monkeypatch.setattr(loading, "MIN_WEIGHT_COUNT_FOR_GC", 0)
    gc.disable()
    yield counts
    gc.enable()


@pytest.mark.parametrize("schedule", ["full", "frozen"])
def test_folds_keep_at_most_one_model_in_memory(run_command, fit_directory, live_model_counts, schedule):
    data_flags = ["--data.train", toy.write_csv(Path("train.csv"), toy.generate_english_rows(120, start=5000))]
    model_flags = ["--model.name", fit_directory, "--model.schedule", schedule]
    run_command("fit", *data_flags, *model_flags, "--folds", 3, "--trainer.max_epochs", 1, "--out", "out")
    assert live_model_counts == [1, 1, 1]


def test_commands_in_one_process_keep_at_most_one_model_in_memory(run_command, fit_directory, live_model_counts):
    input_path = toy.write_csv(Path("test.csv"), toy.generate_english_rows(12, start=5000))
    flags = ["--checkpoint", fit_directory, "--views", "none"]
    run_command("predict", *flags, "--input", input_path, "--output", "first.csv")
    run_command("tta-test", *flags, "--data.test", input_path)
    run_command("predict", *flags, "--input", input_path, "--output", "second.csv")
    assert live_model_counts == [1, 1, 1]
