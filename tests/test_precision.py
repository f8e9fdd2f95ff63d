"""Scoring in bfloat16 and int8: precision checks, rescoring of low margins, and the choice of precision."""

import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import toy

from xnli_tta import Predictor
from xnli_tta.inference import ensemble
from xnli_tta.model import scoring
from xnli_tta.model.classifier import Classifier
from xnli_tta.model.cpu import int8
from xnli_tta.model.margins import MAX_CHANGED_SHARE, estimate_margin_threshold, is_confident
from xnli_tta.model.projections import is_onednn_supported
from xnli_tta.model.scoring import CALIBRATION_SAMPLE_SIZE, CHECK_SAMPLE_SIZE, Scorer
from xnli_tta.tasks.single_label import SINGLE_LABEL_TASK

PAIRS = [(row["premise"], row["hypothesis"]) for row in toy.generate_english_rows(300)]
DTYPES = [torch.float32, torch.bfloat16]
INT8_OVERFLOW_SCRIPT = """
import torch
from xnli_tta.model.cpu.int8 import Quantizer, quantize_linear

quantizer = Quantizer(scale=torch.ones(256), shift=torch.zeros(256))
projection = quantize_linear(torch.ones(64, 256), torch.zeros(64), quantizer, torch.zeros(256), torch.float32)
max_codes = torch.full((64, 256), 255, dtype=torch.uint8)
print(round(projection(max_codes).min().item()))
"""


@pytest.fixture
def int8_without_size_limits(monkeypatch):
    if not is_onednn_supported(torch.float32):
        pytest.skip("int8 needs an x86 CPU")
    monkeypatch.setattr(scoring, "MIN_INT8_WIDTH", 0)
    monkeypatch.setattr(scoring, "is_onednn_supported", lambda _: True)  # a CPU without bfloat16 emulates it
    monkeypatch.setattr(ensemble, "MIN_TEXTS_FOR_INT8", CHECK_SAMPLE_SIZE + CALIBRATION_SAMPLE_SIZE)


def build_calibrated_scorer(checkpoint, dtype):
    scorer = Scorer(Classifier.load(checkpoint), dtype)
    scorer.check_precision(PAIRS[:CHECK_SAMPLE_SIZE], calibration_texts=PAIRS[-CALIBRATION_SAMPLE_SIZE:])
    return scorer


def compute_float32_logits(checkpoint):
    return Scorer(Classifier.load(checkpoint), torch.float32).score_texts(PAIRS).logits


def save_low_margin_model(family):
    """Save a model whose two highest logits always differ by less than bfloat16's rounding error."""
    classifier = Classifier.load(toy.save_tiny_model(Path(family), family, toy.CLASSES))
    output_layer = classifier.model.classifier
    with torch.no_grad():
        output_layer.weight[1] = output_layer.weight[0] + 0.002 * output_layer.weight[1]
        output_layer.bias[2] = -50
    classifier.export_model(Path("low_margin"), 64)
    return "low_margin"


@pytest.mark.parametrize("family", ["bert", "deberta-v2"])
def test_low_margins_are_rescored_in_float32_without_a_precision_check(family):
    model_directory = save_low_margin_model(family)
    scorer = Scorer(Classifier.load(model_directory), torch.bfloat16)
    expected = compute_float32_logits(model_directory)
    bfloat16_logits = scorer.compute_logits(scorer.converted, scorer.classifier.tokenize_texts(PAIRS))
    assert abs(bfloat16_logits - expected).max() > 1e-3
    np.testing.assert_allclose(scorer.score_texts(PAIRS).logits, expected, atol=1e-4)


@pytest.mark.usefixtures("int8_without_size_limits")
def test_low_margins_fall_back_to_float32():
    assert not build_calibrated_scorer(save_low_margin_model("bert"), torch.bfloat16).lossy_variants


@pytest.mark.usefixtures("int8_without_size_limits")
@pytest.mark.parametrize("dtype", DTYPES)
def test_int8_error_is_small_and_low_margins_are_rescored_in_float32(fit_directory, dtype):
    scorer = build_calibrated_scorer(fit_directory, dtype)
    expected = compute_float32_logits(fit_directory)
    scores = scorer.score_texts(PAIRS)
    assert scores.int8_mask.all()
    assert 1e-4 < abs(scores.logits - expected).max() < 0.2
    mean_margin = float(SINGLE_LABEL_TASK.compute_confidence(scores.logits).mean())
    scorer.lossy_variants = [replace(scorer.lossy_variants[0], margin_threshold=mean_margin)]
    scores = scorer.score_texts(PAIRS)
    assert 0 < scores.int8_mask.sum() < len(PAIRS)
    np.testing.assert_allclose(scores.logits[~scores.int8_mask], expected[~scores.int8_mask], atol=1e-4)


@pytest.mark.usefixtures("int8_without_size_limits")
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("faulty_projection", [torch.neg, lambda inputs: inputs * torch.nan], ids=["negated", "nan"])
def test_int8_is_disabled_if_it_fails_the_precision_check(fit_directory, dtype, faulty_projection, monkeypatch):
    monkeypatch.setattr(int8, "quantize_feed_forward", lambda *_: faulty_projection)
    scorer = build_calibrated_scorer(fit_directory, dtype)
    actual_dtypes = [variant.dtype for variant in (*scorer.lossy_variants, scorer.exact)]
    assert actual_dtypes == list(dict.fromkeys([dtype, torch.float32]))
    assert not scorer.score_texts(PAIRS).int8_mask.any()


@pytest.mark.parametrize(("logit_scale", "noise_scale"), [(0.5, 0.03), (0.5, 0.1), (3, 0.1)])
def test_margin_threshold_keeps_changed_predictions_near_the_target_share(logit_scale, noise_scale):
    generator = np.random.default_rng(0)
    expected = generator.normal(0, logit_scale, (200_000, 2))
    actual = expected + generator.laplace(0, noise_scale, expected.shape)
    thresholds = [estimate_margin_threshold(actual[start::3000], expected[start::3000], 0.015) for start in range(25)]
    confident_mask = SINGLE_LABEL_TASK.compute_confidence(actual) >= np.median(thresholds)
    changed_mask = confident_mask & (actual.argmax(1) != expected.argmax(1))
    assert MAX_CHANGED_SHARE / 3 < changed_mask.mean() < 3 * MAX_CHANGED_SHARE


def compute_relative_quantization_error(linear, inputs):
    ranges = int8.ActivationRanges()
    expected = ranges.observe_projection(linear)(inputs)
    actual = int8.quantize_projection([linear], {linear: ranges}, torch.float32)(inputs)
    return (actual - expected).std() / expected.std()


@pytest.mark.usefixtures("int8_without_size_limits")
def test_repeating_an_outlier_channel_reduces_the_quantization_error(monkeypatch):
    torch.manual_seed(0)
    linear = torch.nn.Linear(240, 64).requires_grad_(False)
    inputs = torch.randn(2000, 240)
    inputs[:, 7] *= 10
    error_with_copies = compute_relative_quantization_error(linear, inputs)
    monkeypatch.setattr(int8, "REPEATED_CHANNEL_SHARE", 1e-9)
    assert error_with_copies < 0.015
    assert error_with_copies < 0.7 * compute_relative_quantization_error(linear, inputs)


@pytest.mark.parametrize("sample_size", [1, 8, CHECK_SAMPLE_SIZE])
def test_precision_check_rejects_only_a_faulty_variant(fit_directory, sample_size):
    scorer = Scorer(Classifier.load(fit_directory), torch.bfloat16)
    scorer.check_precision(PAIRS[:sample_size])
    assert scorer.lossy_variants
    scorer.converted.classifier.register_forward_hook(lambda _, inputs, logits: -logits)
    scorer.check_precision(PAIRS[:sample_size])
    assert not scorer.lossy_variants


def test_margin_threshold_covers_every_change_in_the_sample():
    expected = np.tile(np.float32([9, 0]), (CHECK_SAMPLE_SIZE, 1))
    expected[:3, 0] = 0.01
    actual = expected.copy()
    actual[:3, 1] = [0.31, 0.41, 0.51]
    confident_mask = is_confident(actual, estimate_margin_threshold(actual, expected, 0.015))
    assert confident_mask.tolist() == [False] * 3 + [True] * (CHECK_SAMPLE_SIZE - 3)


def test_concurrent_batches_produce_equal_scores_and_restore_the_thread_count(fit_directory):
    scorer = Scorer(Classifier.load(fit_directory), torch.float32, token_budget=200)
    expected = scorer.score_texts(PAIRS).logits
    observed_thread_counts = set()
    scorer.exact.classifier.register_forward_hook(lambda *_: observed_thread_counts.add(torch.get_num_threads()))
    original_thread_count = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        np.testing.assert_allclose(scorer.score_texts(PAIRS).logits, expected, atol=1e-5)
        assert observed_thread_counts == {1, 2}
        assert torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(original_thread_count)


def test_small_dataset_has_no_int8_calibration_rows():
    assert len(ensemble.choose_calibration_rows(CHECK_SAMPLE_SIZE + 3, 5000, True)) == CHECK_SAMPLE_SIZE


def test_infinite_logits_are_rescored_in_float32(fit_directory):
    scorer = Scorer(Classifier.load(fit_directory), torch.bfloat16)
    overflow_offset = torch.tensor([torch.inf, 0, 0])
    scorer.converted.classifier.register_forward_hook(lambda _, inputs, logits: logits + overflow_offset)
    np.testing.assert_allclose(scorer.score_texts(PAIRS).logits, compute_float32_logits(fit_directory), atol=1e-4)


@pytest.mark.usefixtures("int8_without_size_limits")
def test_int8_products_do_not_overflow_without_vnni():
    environment = os.environ | {"ONEDNN_MAX_CPU_ISA": "AVX2"}
    assert int(subprocess.check_output([sys.executable, "-c", INT8_OVERFLOW_SCRIPT], env=environment)) == 256 * 255


@pytest.mark.parametrize(
    ("text_count", "allow_int8", "expected_size"),
    [(1, True, 1), (999, True, 16), (1000, True, 96), (1000, False, 16), (10**6, False, 64)],
)
def test_calibration_sample_grows_with_the_text_count_and_has_no_duplicates(text_count, allow_int8, expected_size):
    row_indices = ensemble.choose_calibration_rows(text_count, text_count, allow_int8)
    assert len(row_indices) == len(set(row_indices)) == expected_size


@pytest.mark.usefixtures("int8_without_size_limits")
def test_int8_is_in_the_signature_only_if_requested_without_an_explicit_precision(
    run_command, fit_directory, monkeypatch
):
    monkeypatch.setattr("xnli_tta.runtime.trainer.choose_precision", lambda *_: "32-true")  # a CPU without bfloat16
    rows = [{"language": "en"} | row for row in toy.generate_english_rows(120, start=3000)]
    flags = ["tta-test", "--checkpoint", fit_directory, "--data.test", toy.write_csv(Path("test.csv"), rows)]
    assert "arithmetic:32-true|" in run_command(*flags)
    flags += ["--int8", "true"]
    assert "arithmetic:32-true+int8|" in run_command(*flags, "--out", "run")
    assert "arithmetic:32-true|" in run_command(*flags, "--out", "run", "--trainer.precision", "32-true")
    assert not pd.read_parquet("run/scores.parquet")["int8"].any()


@pytest.mark.usefixtures("int8_without_size_limits")
@pytest.mark.parametrize(
    ("options", "expects_int8"), [({"int8": True}, True), ({}, False), ({"int8": True, "precision": "32-true"}, False)]
)
def test_predictor_calibrates_int8_on_its_first_large_call(fit_directory, options, expects_int8):
    predictor = Predictor(fit_directory, views="none", **options)
    first_predictions = predictor(PAIRS)[:50]
    predictor(PAIRS[::-2])
    assert predictor(PAIRS)[:50] == first_predictions
    unquantized_predictions = Predictor(fit_directory, views="none", **options | {"int8": False})(PAIRS)[:50]
    assert (first_predictions != unquantized_predictions) == expects_int8


@pytest.mark.parametrize("precision", ["bf16-true", "16-true", "64-true"])
@pytest.mark.parametrize("head", ["cls", "mean", "cnn", "bilstm"])
def test_every_head_scores_in_every_precision(head, precision):
    encoder_directory = toy.save_tiny_model(Path("encoder"), "distilbert" if head == "cls" else "bert")
    Classifier.for_training(encoder_directory, toy.CLASSES, head, batch_norm=head != "cls").export_model(
        Path("out"), 64
    )
    actual = Predictor("out", views="none", precision=precision)(PAIRS[0])
    expected = Predictor("out", views="none", precision="32-true")(PAIRS[0])
    assert actual.probabilities == pytest.approx(expected.probabilities, abs=0.05)
