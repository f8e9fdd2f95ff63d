"""Schedules, memory optimisations, token types, the length limit, class weights and a task's objective."""

import signal
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import toy
import transformers
from fitting import TEST_PAIRS, fit_rows, load_last_weights
from hooks import build_callback_config, read_recorded_batches
from safetensors.torch import load_file

from xnli_tta import InputError, Predictor
from xnli_tta.model import encoder as fused_encoder
from xnli_tta.model.classifier import Classifier
from xnli_tta.training.embedding_subset import EmbeddingSubset
from xnli_tta.training.losses import OBJECTIVES, Objective, SingleLabelMetrics
from xnli_tta.training.module import FineTuner


def find_changed_modules(encoder_directory, fit_directory):
    """Return the names of the encoder's top-level modules whose weights training changed."""
    initial_weights = load_file(Path(encoder_directory, "model.safetensors"))
    final_weights = load_last_weights(fit_directory)
    return {
        name.partition(".")[0]
        for name, weight in initial_weights.items()
        if not torch.equal(weight, final_weights[f"classifier.model.bert.{name}"])
    }


@pytest.fixture
def head_first_fit(encoder):
    """Return a partial of `fit_rows` with two steps per epoch and one frozen epoch."""
    optimizer_options = {"lr": 1e-4, "head_lr": 1e-3, "warmup": 0}
    return partial(fit_rows, encoder, 70, model={"schedule": "head-first"}, optimizer=optimizer_options)


def test_head_first_rejects_max_steps_within_the_frozen_phase(head_first_fit):
    with pytest.raises(InputError, match="before the encoder is unfrozen"):
        head_first_fit(trainer={"max_steps": 2})


def test_head_first_does_not_change_the_encoder_in_the_frozen_phase(head_first_fit, encoder, monkeypatch):
    monkeypatch.setenv("TEST_SIGNAL_AFTER", "2")
    monkeypatch.setenv("TEST_SIGNAL", str(int(signal.SIGTERM)))
    with pytest.raises(SystemExit):
        head_first_fit(trainer={"max_epochs": 2, "callbacks": [build_callback_config("SendSignal")]})
    assert find_changed_modules(encoder, "out") == {"pooler"}


def test_head_first_trains_the_unfrozen_encoder_at_the_lower_learning_rate(head_first_fit, encoder, tmp_path):
    callbacks = [build_callback_config("RecordBatches", output_directory=str(tmp_path))]
    head_first_fit(trainer={"max_epochs": 2, "callbacks": callbacks})
    assert find_changed_modules(encoder, "out") == {"pooler", "encoder", "embeddings"}
    assert [batch["lr"] for batch in read_recorded_batches(tmp_path)] == pytest.approx([1e-3, 5e-4, 1e-4, 5e-5])


def test_embedding_subset_and_gradient_checkpointing_do_not_change_the_weights(encoder, monkeypatch):
    run_fit = partial(fit_rows, encoder, 70, optimizer={"lr": 1e-3}, trainer={"max_epochs": 2, "precision": "32-true"})
    run_fit("default")
    with mock.patch.object(fused_encoder, "checkpoint", wraps=torch.utils.checkpoint.checkpoint) as spy:
        run_fit("checkpointed", model={"gradient_checkpointing": True})
    assert spy.call_count == 8  # two layers in each of four steps
    monkeypatch.setattr(EmbeddingSubset, "supports_model", lambda model: False)
    run_fit("full_table")
    expected = load_last_weights("full_table")
    vocabulary_size = len(expected["classifier.model.bert.embeddings.word_embeddings.weight"])
    for fit_directory in ("default", "checkpointed"):
        actual = load_last_weights(fit_directory)
        assert len(actual.pop("used_rows.weight")) < vocabulary_size
        for name in actual:
            if "key.bias" not in name:
                torch.testing.assert_close(actual[name], expected[name], atol=2e-5, rtol=0)


def test_disabled_token_types_stay_disabled_after_loading(encoder):
    fit_rows(encoder, 60, model={"token_types": False}, optimizer={"lr": 1e-5}, trainer={"max_steps": 1})
    assert "token_type_ids" not in transformers.AutoTokenizer.from_pretrained("out/model")("a", "b")
    for checkpoint in ("out", "out/last.ckpt"):
        assert list(Classifier.load(checkpoint).tokenize_texts(TEST_PAIRS).columns) == ["input_ids"]


def test_user_data_determines_the_length_limit_and_is_selected_by_f1():
    long_rows = [row | {"premise": "cat " * 150 + row["premise"]} for row in toy.generate_english_rows(60)]
    model_directory = toy.save_tiny_model(Path("model"), max_position_embeddings=256)
    metrics = fit_rows(model_directory, long_rows, optimizer={"lr": 1e-5}, trainer={"max_steps": 2})
    assert metrics["max_length"] == 167
    assert metrics["train_rows_cut"] == 0
    assert metrics["chosen_by"] == "val/f1"


@pytest.mark.parametrize(("class_weights", "min_probability", "max_probability"), [(False, 0, 0.2), (True, 0.35, 1)])
def test_class_weights_increase_the_probability_of_a_rare_class(
    encoder, class_weights, min_probability, max_probability
):
    # The tokens are independent of the label, so the optimal probability depends on the class weights only.
    rows = [{"text": f"the cat {index}", "label": "rare" if index % 10 == 0 else "usual"} for index in range(300)]
    metrics = fit_rows(encoder, rows, data={"class_weights": class_weights}, trainer={"max_epochs": 4})
    prediction = Predictor("out/last.ckpt", views="none")("the cat 1")
    assert min_probability < prediction.probabilities["rare"] < max_probability
    assert set(metrics["recall"]) == {"rare", "usual"}
    assert len(metrics["never_predicted"]) == 1


def compute_squared_error(logits, targets, class_weights):
    return (logits - targets).square().sum()


def test_task_name_selects_the_loss(encoder, monkeypatch):
    classifier = Classifier.for_training(encoder, toy.CLASSES)
    monkeypatch.setattr(classifier.task, "name", "regression")
    monkeypatch.setitem(OBJECTIVES, "regression", Objective(compute_squared_error, SingleLabelMetrics))
    inputs = classifier.tokenize_texts(TEST_PAIRS).pad_rows(np.arange(4))
    targets = classifier(inputs) + 2
    assert FineTuner(classifier).compute_loss(inputs, targets).item() == pytest.approx(4 * targets.numel())
