"""Intervals have 95% coverage at any sample size. `pytest -s` prints the simulated coverage."""

import numpy as np
import pandas as pd
import pytest
from scipy.stats import binomtest
from simulated import simulate_table, write_score_table

from xnli_tta.aggregate.methods import answer
from xnli_tta.evaluation.bootstrap import Bootstrap, compute_interval
from xnli_tta.report.results import summarise
from xnli_tta.tasks.single_label import SINGLE_LABEL_TASK


def compute_average(scores):
    return summarise(scores, answer(scores))["average"]


def compute_intervals(groups, labels, baseline_predictions, predictions, metric="accuracy", seed=0):
    """Return the intervals of the baseline's value and of the gain over it."""
    bootstrap = Bootstrap(pd.Series(groups.astype(str)), labels, metric, seed)
    row_indices = np.arange(len(labels))
    group_count = bootstrap.count_groups(row_indices)
    baseline_samples = bootstrap.resample_metric(row_indices, baseline_predictions, group_count)
    gain_samples = bootstrap.resample_metric(row_indices, predictions, group_count) - baseline_samples
    effective_count = bootstrap.count_effective_groups([row_indices])
    return compute_interval(baseline_samples, effective_count), compute_interval(gain_samples, effective_count, -1)


def simulate_predictions(generator, group_count, group_size, accuracy, fixed_share, broken_share):
    """Return groups, labels, and baseline and second-method predictions, whose errors are correlated per group."""
    groups = np.repeat(np.arange(group_count), group_size)
    labels = generator.choice(3, len(groups), p=(0.6, 0.3, 0.1))
    incorrect_labels = (labels + generator.integers(1, 3, len(groups))) % 3
    correct_mask = generator.random(len(groups)) < generator.beta(2 * accuracy, 2 - 2 * accuracy, group_count)[groups]
    draws = generator.random(group_count)[groups]
    second_correct_mask = np.where(correct_mask, draws >= broken_share, draws > 1 - fixed_share)
    return (
        groups,
        labels,
        np.where(correct_mask, labels, incorrect_labels),
        np.where(second_correct_mask, labels, incorrect_labels),
    )


@pytest.mark.parametrize(
    ("metric", "group_count", "group_size", "rates"),
    [
        ("accuracy", 30, 1, (0.7, 0.28, 0.12)),  # no true gain
        ("accuracy", 30, 1, (0.95, 0.5, 0.0)),  # a rare gain
        ("accuracy", 200, 6, (0.7, 0.2, 0.0)),
        ("f1", 30, 1, (0.7, 0.28, 0.12)),
        ("f1", 100, 1, (0.9, 0.5, 0.01)),
    ],
)
def test_intervals_cover_true_value(metric, group_count, group_size, rates):
    generator = np.random.default_rng(0)
    _, labels, *population = simulate_predictions(generator, 300_000, 1, *rates)
    baseline_value, value = (
        SINGLE_LABEL_TASK.compute_metrics(labels, predictions)[metric] for predictions in population
    )
    coverage_flags = []
    for seed in range(300):
        sample = simulate_predictions(generator, group_count, group_size, *rates)
        if metric == "f1" and len(set(sample[1])) < 3:
            continue  # macro F1 is defined over the classes that occur
        pairs = zip(compute_intervals(*sample, metric, seed), (baseline_value, value - baseline_value), strict=True)
        coverage_flags.append([lower <= expected <= upper for (lower, upper), expected in pairs])
    print(f"{metric}, {group_count} groups: coverage of a value and of a gain is {np.mean(coverage_flags, axis=0)}")
    assert np.mean(coverage_flags, axis=0).min() >= 0.93  # 0.95 minus the Monte Carlo error


@pytest.mark.parametrize(("correct_count", "row_count"), [(30, 30), (21, 30), (700, 1000), (7000, 10_000)])
def test_accuracy_interval_matches_clopper_pearson(correct_count, row_count):
    row_indices = np.arange(row_count)
    predictions = (row_indices >= correct_count).astype(int)
    lower, upper = compute_intervals(row_indices, np.zeros(row_count, int), predictions, predictions)[0]
    expected = binomtest(correct_count, row_count).proportion_ci()
    assert [lower, upper] == pytest.approx(expected, abs=0.08 * (expected.high - expected.low))


@pytest.mark.parametrize("class_count", [40, 1000])
def test_macro_f1_interval_width_with_few_rows_per_class(class_count):
    generator = np.random.default_rng(0)
    labels, incorrect_labels = generator.integers(class_count, size=(2, 1000, 200))
    predictions = np.where(generator.random(labels.shape) < 0.6, labels, incorrect_labels)
    values = [SINGLE_LABEL_TASK.compute_metrics(*pair)["f1"] for pair in zip(labels, predictions, strict=True)]
    samples = zip(labels[:10], predictions[:10], predictions[:10], strict=True)
    intervals = [compute_intervals(np.arange(200), *sample, "f1")[0] for sample in samples]
    assert 0.95 < np.diff(intervals).mean() / (2 * 1.96 * np.std(values)) < 1.4


def test_parallel_rows_do_not_narrow_interval():
    table = simulate_table(300, languages=["sw"])
    parallel_table = table.assign(language="ur", row=table["row"] + 300)
    expected_interval = compute_average(write_score_table(table))["interval"]["mean"]
    assert compute_average(write_score_table(table, parallel_table))["interval"]["mean"] == pytest.approx(
        expected_interval
    )


def test_intervals_do_not_depend_on_the_translation_cost():
    table = simulate_table(450, (1.5, 2, 1, 1.5), languages=["sw"])
    table = table[(table["view"] == "original") | (np.random.default_rng(0).random(len(table)) < 0.8)]
    low_cost_average = compute_average(write_score_table(table, translation_cost=0, tolerance=2))
    high_cost_average = compute_average(write_score_table(table, translation_cost=100, tolerance=2))
    assert low_cost_average["adaptive_curve"][0]["accuracy"] != high_cost_average["adaptive_curve"][0]["accuracy"]
    for key in ("interval", "gain_interval"):
        assert low_cost_average[key] | {"selected": None} == high_cost_average[key] | {"selected": None}


def test_best_view_is_selected_from_30_cross_fitted_rows():
    table = simulate_table(30, (0.05, 3), languages=["sw"])
    scores = write_score_table(table.assign(group=table["id"]))
    average = compute_average(scores)
    assert average["accuracy"]["best-view"] == average["accuracy"]["en"]
    assert average["over_best_view"]["interval"][0] < 0


def test_gain_over_misselected_best_view_is_inconclusive():
    validation_table = simulate_table(12, (3, 0.05), "validation", ["sw"])
    scores = write_score_table(simulate_table(600, (0.05, 2), languages=["sw"]), validation_table)
    comparison = compute_average(scores)["over_best_view"]
    assert comparison["gain"] > 0.3
    assert comparison["interval"][0] < 0
