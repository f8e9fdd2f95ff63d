"""The aggregator targets the model's or the given class priors, and not the labelled sample's shares."""

import json
from pathlib import Path

import numpy as np
import pytest
import toy
from simulated import simulate_table, write_score_table

from xnli_tta.aggregate.fitting import fit_unlabelled
from xnli_tta.aggregate.methods import fit_split
from xnli_tta.aggregate.priors import estimate_implied_shares, get_recorded_priors, parse_specified_priors
from xnli_tta.aggregate.saved import SavedAggregator
from xnli_tta.errors import InputError

CLASSES = ["c0", "c1", "c2"]
UNIFORM_SHARES = (1 / 3, 1 / 3, 1 / 3)
SKEWED_SHARES = (0.9, 0.05, 0.05)
TRANSLATION_BIAS = [-1.0, 0, 0]


def simulate_scores(row_count, model_priors, shares, seed, bias=TRANSLATION_BIAS, **settings):
    table = simulate_table(row_count, (1, 1.2), "test", ["sw"], seed, shares, bias, model_priors)
    return write_score_table(table, **settings)


def measure_accuracy(aggregator, split, method):
    return np.mean(aggregator.combine_views("sw", split.view_scores, method).argmax(axis=0) == split.labels)


@pytest.mark.parametrize("is_recorded", [True, False])
@pytest.mark.parametrize(
    ("model_priors", "sample_shares"),
    [
        (UNIFORM_SHARES, (0.8, 0.1, 0.1)),
        (UNIFORM_SHARES, (0.5, 0.5, 0)),
        (UNIFORM_SHARES, (1, 0, 0)),
        (SKEWED_SHARES, UNIFORM_SHARES),
    ],
)
def test_sample_shares_do_not_make_calibrated_worse_than_the_mean(model_priors, sample_shares, is_recorded):
    class_shares = dict(zip(CLASSES, model_priors, strict=True)) if is_recorded else None
    sample_scores = simulate_scores(600, model_priors, sample_shares, 0, class_shares=class_shares)
    aggregator = fit_split(sample_scores, sample_scores.read_split("test"))
    test_split = simulate_scores(4000, model_priors, model_priors, 1).read_split("test")
    assert (
        measure_accuracy(aggregator, test_split, "calibrated") > measure_accuracy(aggregator, test_split, "mean") - 0.01
    )


@pytest.mark.parametrize(
    ("class_priors", "sample_shares"), [("sample", SKEWED_SHARES), ("c0=0.9,c1=0.05,c2=0.05", UNIFORM_SHARES)]
)
def test_requested_priors_adapt_a_uniform_model_to_skewed_data(class_priors, sample_shares):
    sample_scores = simulate_scores(200, UNIFORM_SHARES, sample_shares, 0, class_priors=class_priors)
    aggregator = fit_split(sample_scores, sample_scores.read_split("test"))
    test_split = simulate_scores(4000, UNIFORM_SHARES, SKEWED_SHARES, 1).read_split("test")
    assert measure_accuracy(aggregator, test_split, "calibrated") > 0.91
    assert measure_accuracy(aggregator, test_split, "mean") < 0.8


def test_implied_priors_equal_model_priors_instead_of_sample_shares():
    split = simulate_scores(4000, (0.7, 0.2, 0.1), (0.2, 0.3, 0.5), 0, bias=0).read_split("test")
    np.testing.assert_allclose(estimate_implied_shares(split.view_scores, split.labels), (0.7, 0.2, 0.1), atol=0.03)


@pytest.mark.parametrize(
    ("sample_shares", "expected"), [(UNIFORM_SHARES, (0.5, 0.3, 0.2)), ((0.5, 0.5, 0), (0.68, 0.16, 0.16))]
)
def test_class_weighted_priors_move_from_square_roots_to_implied_priors(sample_shares, expected):
    class_shares = dict(zip(CLASSES, SKEWED_SHARES, strict=True))
    scores = simulate_scores(3000, (0.5, 0.3, 0.2), sample_shares, 0, 0, class_shares=class_shares, class_weights=True)
    np.testing.assert_allclose(fit_split(scores, scores.read_split("test")).class_priors.shares, expected, atol=0.03)


@pytest.mark.parametrize(
    ("settings", "classes", "expected"),
    [
        ({"class_shares": {"b": 0.8, "a": 0.2}}, ["a", "b"], [0.2, 0.8]),
        ({"class_shares": {"b": 0.8, "a": 0.2}, "class_weights": True}, ["a", "b"], [1 / 3, 2 / 3]),
        ({}, ["CONTRADICTION", "NEUTRAL", "ENTAILMENT"], UNIFORM_SHARES),
    ],
)
def test_default_priors_are_derived_from_settings_and_classes(settings, classes, expected):
    np.testing.assert_allclose(get_recorded_priors(settings, classes).shares, expected)


@pytest.mark.parametrize("value", ["b=0.7,a=0.3", "A = 30%, B = 70%", ["a=3", "b=7"]])
def test_given_priors_are_matched_by_name_and_normalized(value):
    np.testing.assert_allclose(parse_specified_priors(value, ["a", "b"]), [0.3, 0.7])


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("even", "must be sample, uniform, or CLASS=SHARE"),
        ("a=1", "no share for b"),
        ("a=1,x=1", "no class x"),
        ("a=1,A=2,b=1", "class A twice"),
        ("a=nan,b=1", "share of a must be a number above 0"),
        ("a=0,b=1", "share of a must be a number above 0"),
        ("sample", "needs labelled rows"),
    ],
)
def test_invalid_priors_are_rejected(value, message):
    with pytest.raises(InputError, match=message):
        parse_specified_priors(value, ["a", "b"])


def test_given_priors_correct_a_class_shift_without_labels():
    split = simulate_scores(4000, UNIFORM_SHARES, UNIFORM_SHARES, 0, bias=[-4, 0, 0]).read_split("test")
    aggregator = fit_unlabelled({"sw": split.view_scores}, np.array(UNIFORM_SHARES))
    np.testing.assert_allclose(
        aggregator.combine_views("sw", split.view_scores, "calibrated").mean(axis=1), UNIFORM_SHARES, atol=0.01
    )
    assert measure_accuracy(aggregator, split, "calibrated") > measure_accuracy(aggregator, split, "mean") + 0.03


def test_aggregate_stores_the_priors_and_the_metric(run_command):
    write_score_table(simulate_table(60), directory="run")
    run_command("aggregate", "--run", "run", "--class_priors", "c0=2,c1=1,c2=1", "--metric", "f1", "--out", "out")
    aggregator = SavedAggregator.load("out").aggregator
    assert (aggregator.metric, aggregator.class_priors.shares.tolist()) == ("f1", [0.5, 0.25, 0.25])


def test_tta_test_fits_given_priors_on_unlabelled_validation_rows(run_command, fit_directory):
    test_path = toy.write_csv(Path("test.csv"), toy.generate_multilingual_rows(30)[0])
    unlabelled_rows = [row | {"label": ""} for row in toy.generate_multilingual_rows(60, start=600)[0]]
    validation_path = toy.write_csv(Path("validation.csv"), unlabelled_rows)
    flags = ["--checkpoint", fit_directory, "--data.test", test_path, "--data.validation", validation_path]
    flags += ["--out", "out"]
    run_command(
        "tta-test",
        *flags,
        "--translator",
        "services:swap_prefixes",
        "--class_priors",
        "uniform",
        "--metric",
        "accuracy",
    )
    results = json.loads(Path("out/results.json").read_text())
    assert (results["default"], results["metric"]) == ("calibrated", "accuracy")
    assert "No row to fit on has a label" in " ".join(results["notes"])
