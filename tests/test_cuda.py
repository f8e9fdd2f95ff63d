"""Scoring, training and translation on a GPU, compared with float32 transformers. Run with `make test-gpu`."""

import json
import logging
import os
import signal
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import torch
import toy
import toy_translators
import transformers
from hooks import build_callback_config
from test_beam_search import SIZES, build_translation_model, compare_with_generate

from xnli_tta import Predictor
from xnli_tta.commands.fit import fit
from xnli_tta.commands.tta_test import tta_test
from xnli_tta.errors import Interrupted
from xnli_tta.model.classifier import Classifier
from xnli_tta.model.scoring import Scorer
from xnli_tta.options import FitData, ModelOptions, OptimizerOptions, TtaData
from xnli_tta.training.module import FineTuner
from xnli_tta.translation.translator import Translator

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")]
PAIRS = [
    (row["premise"] + " dog" * (index % 37), row["hypothesis"])
    for index, row in enumerate(toy.generate_english_rows(300))
]
CUDA_OPTIONS = {"accelerator": "cuda", "devices": 1, "logger": False, "enable_progress_bar": False}
TOLERANCES = {torch.float32: 1e-4, torch.float16: 0.02, torch.bfloat16: 0.15}


@torch.no_grad()
def compute_expected_logits(checkpoint, pairs):
    model = transformers.AutoModelForSequenceClassification.from_pretrained(checkpoint)
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint)
    return model(**tokenizer(*zip(*pairs, strict=True), padding=True, return_tensors="pt")).logits.numpy()


@mock.patch.dict(os.environ)  # the ddp strategy sets rank variables
def run_fit(encoder, output_directory, model_options=None, **trainer_options):
    rows = [
        row | {"premise": row["premise"] + " dog" * (index % 31)}
        for index, row in enumerate(toy.generate_english_rows(1530))
    ]  # three length buckets, and a short last batch
    train_path = toy.write_csv(Path("train.csv"), rows)
    validation_path = toy.write_csv(Path("validation.csv"), toy.generate_english_rows(60, start=1800))
    return fit(
        ModelOptions(name=encoder, **(model_options or {})),
        FitData(train=train_path, validation=validation_path),
        OptimizerOptions(lr=3e-3),
        trainer=CUDA_OPTIONS | {"max_epochs": 4} | trainer_options,
        out=output_directory,
    )


def load_weights(directory):
    weights = torch.load(Path(directory, "last.ckpt"), weights_only=True, map_location="cpu")["state_dict"]
    # The key biases' true gradient is zero, and Adam amplifies their rounding noise.
    return {name: weight for name, weight in weights.items() if "key.bias" not in name}


@pytest.mark.parametrize("family", ["bert", "xlm-roberta", "distilbert", "deberta-v2"])
@pytest.mark.parametrize("dtype", TOLERANCES)
def test_logits_equal_float32_transformers(family, dtype):
    checkpoint = toy.save_tiny_model(Path(family), family, toy.CLASSES)
    expected = compute_expected_logits(checkpoint, PAIRS)
    scorer = Scorer(Classifier.load(checkpoint).cuda(), dtype, token_budget=2000)
    actual = scorer.score_texts(PAIRS).logits
    np.testing.assert_allclose(actual, expected, atol=TOLERANCES[dtype])
    assert (actual.argmax(1) == expected.argmax(1)).all()


@pytest.mark.parametrize("head", ["mean", "cnn", "bilstm"])
def test_head_logits_equal_cpu_logits(encoder, head):
    classifier = Classifier.for_training(encoder, toy.CLASSES, head)
    expected = Scorer(classifier, torch.float32).score_texts(PAIRS).logits
    scorer = Scorer(classifier.cuda(), torch.float16)
    np.testing.assert_allclose(scorer.score_texts(PAIRS).logits, expected, atol=0.02)
    np.testing.assert_allclose(scorer.score_texts(PAIRS[:2]).logits, expected[:2], atol=0.02)


def test_float16_overflow_is_rescored_in_float32():
    classifier = Classifier.load(toy.save_tiny_model(Path("model"), classes=toy.CLASSES))
    classifier.model.bert.encoder.layer[0].output.dense.weight.data *= 1e6
    expected = Scorer(classifier, torch.float32).score_texts(PAIRS).logits
    np.testing.assert_allclose(Scorer(classifier.cuda(), torch.float16).score_texts(PAIRS).logits, expected, atol=1e-3)


@pytest.mark.parametrize("trainer_options", [{}, {"accumulate_grad_batches": 3}, {"strategy": "ddp"}], ids=str)
def test_training_equals_cpu_training(encoder, trainer_options, caplog):
    """test_fit.py compares the CPU's weights with those of a plain transformers loop."""
    caplog.set_level(logging.INFO, "xnli_tta")
    options = {"precision": "32-true", "max_steps": 12, "max_epochs": -1}
    expected_directory = run_fit(encoder, "cpu", {"dropout": 0.0}, accelerator="cpu", **options)
    actual_directory = run_fit(encoder, "cuda", {"dropout": 0.0}, **options, **trainer_options)
    assert "Training on cuda:0" in caplog.text
    torch.testing.assert_close(load_weights(actual_directory), load_weights(expected_directory), atol=2e-4, rtol=0)


@pytest.mark.parametrize(
    ("model_options", "precision"),
    [
        ({}, "bf16-mixed"),
        ({}, "16-mixed"),
        ({"gradient_checkpointing": True}, "bf16-mixed"),
        ({"head": "cnn", "schedule": "head-first"}, "bf16-mixed"),
        ({"head": "bilstm", "batch_norm": True}, "bf16-mixed"),
    ],
    ids=str,
)
def test_fit_learns_the_task(encoder, model_options, precision):
    directory = run_fit(encoder, "fit", model_options, precision=precision)
    assert json.loads((directory / "metrics.json").read_text())["best"]["val/acc"] > 0.95


def test_resumed_fit_equals_uninterrupted_fit_exactly(encoder, monkeypatch):
    options = {"max_epochs": 2, "callbacks": [build_callback_config("SendSignal")]}
    expected_directory = run_fit(encoder, "uninterrupted", **options)
    monkeypatch.setenv("TEST_SIGNAL", str(signal.SIGTERM.value))
    monkeypatch.setenv("TEST_SIGNAL_AFTER", "55")
    with pytest.raises(Interrupted):
        run_fit(encoder, "resumed", **options)
    monkeypatch.delenv("TEST_SIGNAL_AFTER")
    torch.testing.assert_close(
        load_weights(run_fit(encoder, "resumed", **options)), load_weights(expected_directory), atol=0, rtol=0
    )


def test_training_steps_do_not_synchronise(encoder, monkeypatch):
    original_hook = FineTuner.on_train_batch_start
    checked_steps = []

    def check_synchronisation(module, batch, batch_index):
        is_checked = module.current_epoch == 1 and 5 <= batch_index < 15 and batch.labels.numel() == 32
        checked_steps.append(is_checked)
        torch.cuda.set_sync_debug_mode("error" if is_checked else "default")
        original_hook(module, batch, batch_index)

    monkeypatch.setattr(FineTuner, "on_train_batch_start", check_synchronisation)
    try:
        run_fit(encoder, "fit", max_epochs=2, log_every_n_steps=1000)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert sum(checked_steps) >= 9


def test_tta_test_matches_cpu_predictions_and_logs_its_device(fit_directory, caplog):
    caplog.set_level(logging.INFO, "xnli_tta")
    examples, translations = toy.generate_multilingual_rows(240, ("sw", "ur"))
    arguments = {"data": TtaData(test=toy.write_csv(Path("test.csv"), examples))}
    arguments["translations"] = toy.write_csv(Path("english.csv"), translations)
    tta_test(str(fit_directory), **arguments, trainer=CUDA_OPTIONS, out="cuda")
    assert f"{torch.cuda.get_device_name()}) in float16" in caplog.text
    tta_test(str(fit_directory), **arguments, trainer=CUDA_OPTIONS | {"accelerator": "cpu", "precision": 32}, out="cpu")
    actual, expected = (pd.read_parquet(f"{name}/predictions.parquet") for name in ("cuda", "cpu"))
    columns = ["original", "en", "mean"]
    pd.testing.assert_frame_equal(actual[columns], expected[columns])


def test_predictor_equals_float32_transformers_and_preserves_torch_settings(fit_directory):
    predictor = Predictor(fit_directory, views="none")
    expected = torch.from_numpy(compute_expected_logits(fit_directory / "model", PAIRS)).softmax(-1)
    actual = [list(prediction.probabilities.values()) for prediction in [predictor(PAIRS[0]), *predictor(PAIRS[1:])]]
    np.testing.assert_allclose(actual, expected, atol=0.01)
    assert torch.get_float32_matmul_precision() == "highest"
    assert torch.backends.cuda.cudnn_sdp_enabled()


@pytest.mark.parametrize("family", SIZES)
def test_beam_search_equals_generate(family):
    compare_with_generate(build_translation_model(family).cuda(), 4, [2])


@pytest.mark.parametrize("has_bfloat16", [True, False])
@pytest.mark.parametrize("family", ["marian", "nllb", "flan_t5"])
def test_translators_run_on_the_gpu(family, has_bfloat16, monkeypatch):
    monkeypatch.setattr("xnli_tta.translation.torch_engine.has_native_bfloat16", lambda _: has_bfloat16)
    arguments = ("fr", {"en": ""}) if family == "marian" else ()
    translator = Translator(getattr(toy_translators, f"train_{family}")(Path(family), *arguments))
    translator.device = "cuda"
    translations = translator.translate_texts(
        toy_translators.list_sentences("fr"), translator.build_recipe(["fr", "en"])
    )
    assert [translation.text for translation in translations] == toy_translators.list_sentences("en")
    [model] = translator.model_pool.models.values()
    assert model.engine.model.device.type == "cuda"


def test_scoring_recovers_from_out_of_memory_error():
    checkpoint = toy.save_tiny_model(Path("wide"), classes=toy.CLASSES, intermediate_size=2**16, initializer_range=0.02)
    scorer = Scorer(Classifier.load(checkpoint).cuda(), torch.float32, token_budget=2**16)
    torch.cuda.empty_cache()
    memory_limit_bytes = torch.cuda.memory_reserved() + 2**30
    torch.cuda.set_per_process_memory_fraction(memory_limit_bytes / torch.cuda.get_device_properties(0).total_memory)
    try:
        actual = scorer.score_texts(PAIRS).logits
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert scorer.token_budget < 2**16
    np.testing.assert_allclose(actual[:20], compute_expected_logits(checkpoint, PAIRS[:20]), atol=1e-4)
