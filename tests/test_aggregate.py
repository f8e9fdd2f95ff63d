import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import minimize
from scipy.special import log_softmax
from simulated import simulate_table, write_score_table

from xnli_tta.aggregate.calibrated import (
    POOLED_PRIOR,
    CalibrationFit,
    build_features,
    compute_calibrated_probabilities,
    fit_calibrated,
)
from xnli_tta.aggregate.mean import compute_mean, compute_weighted_sum
from xnli_tta.aggregate.methods import answer
from xnli_tta.aggregate.names import ReplayKey
from xnli_tta.aggregate.nelder_mead import fit_nelder_mead
from xnli_tta.aggregate.saved import SavedAggregator
from xnli_tta.aggregate.scores import ViewLogProbabilities
from xnli_tta.report.results import summarise
from xnli_tta.tasks.single_label import SINGLE_LABEL_TASK

VIEWS = ("original", "en", "de", "fr")


def build_view_scores(probabilities):
    """Convert probabilities [examples, views, classes], with zeros for an absent view."""
    probabilities = np.array(probabilities, dtype=np.float32).transpose(1, 2, 0)
    with np.errstate(divide="ignore"):
        return ViewLogProbabilities(VIEWS[: len(probabilities)], np.log(probabilities), probabilities.sum(axis=1) > 0)


def compute_results(*tables, **settings):
    scores = write_score_table(*tables, **settings)
    return summarise(scores, answer(scores))


def compute_objective(parameters, features, labels, prior):
    weights, bias = np.split(parameters, [len(prior.weights)])
    log_probabilities = log_softmax(np.tensordot(weights, features, 1) + bias[:, None], axis=0)
    weight_penalty = np.sum(((weights - prior.weights) / POOLED_PRIOR.weight) ** 2)
    bias_penalty = np.sum((bias / POOLED_PRIOR.bias) ** 2)
    return (weight_penalty + bias_penalty) / 2 - log_probabilities[labels, np.arange(len(labels))].sum()


def simulate_opposite_languages(split, seed):
    """Return an sw table whose original view is uninformative, and an fr table where it is the best view."""
    swahili_table = simulate_table(4000, (0.05, 1.5), split, ["sw"], seed)
    french_table = simulate_table(4000, (2.0, 1.2), split, ["fr"], seed)
    return swahili_table, french_table.assign(row=french_table["row"] + 4000)


def test_mean_averages_probabilities_and_skips_an_absent_view():
    view_scores = build_view_scores([[[0.9, 0.1], [0.9, 0.1], [0.001, 0.999]], [[0.4, 0.6], [0, 0], [0, 0]]])
    np.testing.assert_allclose(compute_mean(view_scores).T, [[0.6003, 0.3997], [0.4, 0.6]], atol=1e-4)


def test_nelder_mead_assigns_more_weight_to_the_informative_view():
    table = simulate_table(600, separations=(2, 1), languages=["sw"])
    original_mask = table["view"] == "original"
    # Reversed logits are confident, and independent of the labels.
    table.loc[original_mask, "logits"] = table.loc[original_mask, "logits"].to_numpy()[::-1]
    results = compute_results(table)
    assert results["languages"]["sw"]["weights"]["nelder-mead"]["en"] > 0.7
    assert results["average"]["accuracy"]["nelder-mead"] > results["average"]["accuracy"]["mean"] + 0.05


@given(st.integers(0, 10_000), st.integers(1, 40), st.integers(1, 4))
def test_nelder_mead_weights_sum_to_one_and_are_as_accurate_as_the_mean_on_fitting_rows(seed, row_count, view_count):
    generator = np.random.default_rng(seed)
    view_scores = build_view_scores(generator.dirichlet(np.ones(3), (row_count, view_count)))
    labels = generator.integers(3, size=row_count)
    weights = fit_nelder_mead(view_scores, labels)
    assert min(weights.values()) > 0
    assert sum(weights.values()) == pytest.approx(1)
    assert (compute_weighted_sum(view_scores, weights).argmax(0) == labels).sum() >= (
        compute_mean(view_scores).argmax(0) == labels
    ).sum()


@given(st.integers(0, 10_000), st.integers(30, 200), st.integers(1, 4), st.integers(2, 6))
def test_the_calibrated_fit_is_optimal_and_handles_missing_views(seed, row_count, view_count, class_count):
    generator = np.random.default_rng(seed)
    probabilities = generator.dirichlet(np.full(class_count, 0.5), (row_count, view_count)) + 1e-6
    view_scores = build_view_scores(probabilities)
    labels = generator.integers(class_count, size=row_count)
    prior = CalibrationFit.create_mean(view_count, class_count)
    fit = fit_calibrated(view_scores, labels, prior, POOLED_PRIOR)
    arguments = (build_features(view_scores), labels, prior)
    parameters = np.concatenate([fit.weights, fit.bias])
    assert compute_objective(parameters, *arguments) < minimize(compute_objective, parameters, arguments).fun + 0.1
    probabilities[:, 1:] *= generator.random((row_count, view_count - 1, 1)) < 0.5
    combined_probabilities = compute_calibrated_probabilities(
        build_view_scores(probabilities), {view_scores.views: fit}, view_scores.views
    )
    np.testing.assert_allclose(combined_probabilities.sum(axis=0), 1, atol=1e-5)


def test_calibration_corrects_a_biased_view():
    results = compute_results(simulate_table(1500, separations=(0.2, 1.5), bias=[-2.5, 0, 0]))
    accuracy = results["average"]["accuracy"]
    assert accuracy["best-view"] > accuracy["nelder-mead"] + 0.04
    assert accuracy["calibrated"] == pytest.approx(accuracy["best-view"], abs=0.01)
    assert results["average"]["calibration_error"]["calibrated"] < 0.04 < results["average"]["calibration_error"]["en"]
    assert "the same way" in results["summary"][-1] and "inconclusive" in results["summary"][-1]


def test_cross_fitted_predictions_do_not_depend_on_the_labels_of_their_group():
    table = simulate_table(270, separations=(0.5, 0.5, 0.4))
    baseline_predictions = answer(write_score_table(table))
    affected_keys = set()
    for group in table["group"].unique()[:8]:
        relabelled_table = table.assign(label=table["label"].mask(table["group"] == group, "c0"))
        for method, predictions in answer(write_score_table(relabelled_table)).by_key.items():
            changed_mask = predictions != baseline_predictions.by_key[method]
            assert not changed_mask[baseline_predictions.test.examples["group"] == group].any(), method
            if changed_mask.any():
                affected_keys.add(method)
    assert affected_keys >= {"nelder-mead", "calibrated", "best-view", "selected", ReplayKey(0.3)}


def test_a_validation_fit_ignores_test_labels_and_falls_back_to_the_pooled_fit():
    validation_table = simulate_table(split="validation", languages=["sw"], bias=[-3, 0, 0])
    test_table = simulate_table(bias=[-3, 0, 0], seed=1)
    predictions = answer(write_score_table(test_table, validation_table))
    relabelled_predictions = answer(write_score_table(test_table.assign(label="c0"), validation_table))
    np.testing.assert_equal(predictions.by_key, relabelled_predictions.by_key)
    results = compute_results(test_table, validation_table)
    assert results["languages"]["ur"]["accuracy"]["calibrated"] > results["languages"]["ur"]["accuracy"]["mean"] + 0.03
    assert "use the pooled fit: ur." in " ".join(results["notes"])


def test_a_view_with_too_few_labels_falls_back_to_the_mean():
    english_table = simulate_table(300, separations=(2,), languages=["en"])
    results = compute_results(
        simulate_table(24, (0.1, 3), languages=["sw"]), english_table.assign(row=english_table["row"] + 100)
    )
    accuracy = results["languages"]["sw"]["accuracy"]
    assert accuracy["calibrated"] == accuracy["mean"] > accuracy["original"] + 0.3


def test_default_method_is_the_mean_without_validation_labels():
    results = compute_results(simulate_table(), simulate_table(split="validation").assign(label=None))
    assert results["default"] == "mean"
    assert results["average"]["accuracy"]["calibrated"] == results["average"]["accuracy"]["mean"]


@pytest.mark.parametrize("language_count", [2, 5, 15])
def test_calibration_on_eight_labels_per_language_matches_the_mean(language_count):
    shares = 1 / np.arange(1, 13) ** 1.5
    language_codes = [f"l{index}" for index in range(language_count)]
    losses = []
    simulation_options = {"separations": (1.0, 1.3), "shares": shares / shares.sum()}
    test_split = write_score_table(simulate_table(4000, languages=["l0"], seed=99, **simulation_options)).read_split(
        "test"
    )
    for seed in range(50):
        validation_table = simulate_table(
            8, split="validation", languages=language_codes, seed=seed, **simulation_options
        )
        aggregator = answer(
            write_score_table(validation_table, simulate_table(1, languages=["l0"], **simulation_options))
        ).aggregator
        correct_masks = [
            aggregator.combine_views("l0", test_split.view_scores, method).argmax(0) == test_split.labels
            for method in ("mean", "calibrated")
        ]
        losses.append(100 * (correct_masks[0].mean() - correct_masks[1].mean()))
    print(f"{language_count} languages: calibrated loses {np.mean(losses):.2f} points")
    assert np.mean(losses) < 0.2


def test_an_uninformative_view_is_not_selected_and_has_no_marginal_gain():
    language_results = compute_results(simulate_table(3000, separations=(1.0, 1.2, 0.02), languages=["sw"]))[
        "languages"
    ]["sw"]
    assert language_results["selected"] == ["original", "en"]
    assert (language_results["cost"]["selected"], language_results["cost"]["calibrated"]) == pytest.approx((4, 7))
    assert (
        language_results["marginal_gain"]["de"]["interval"][0]
        <= 0
        < language_results["marginal_gain"]["en"]["interval"][0]
    )


def test_the_policy_orders_views_by_gain_per_cost_and_meets_its_tolerance():
    tables = [*simulate_opposite_languages("test", 0), *simulate_opposite_languages("validation", 1)]
    results = compute_results(*tables, tolerance=1.0)["languages"]
    assert [results[code]["policy"]["order"] for code in ("sw", "fr")] == [["en"], ["original", "en"]]
    [point] = [point for point in results["fr"]["adaptive_curve"] if point["tolerance"] == 1]
    assert point["cost"] < 2
    assert 0 < results["fr"]["accuracy"]["calibrated"] - point["accuracy"] < 0.016


def test_the_average_weights_languages_equally_and_excludes_unlabelled_rows():
    large_table = simulate_table(90, (9, 9), languages=["sw"])
    small_table = simulate_table(18, (9, 9), languages=["ur"])
    incorrect_labels = small_table["label"].map({"c0": "c1", "c1": "c2", "c2": "c0"})
    results = compute_results(
        large_table,
        small_table.assign(row=small_table["row"] + 1000, label=incorrect_labels.mask(small_table["id"] == "0")),
    )
    assert results["average"]["accuracy"]["original"] == 0.5
    assert [results["languages"]["ur"][key] for key in ("rows", "unlabelled", "interval")] == [17, 1, {}]
    assert results["languages"]["sw"]["interval"]["en"] == pytest.approx([0.025 ** (1 / 30), 1], abs=0.002)


def test_metrics_equal_reference_values():
    table = simulate_table(4, languages=["sw"], shares=(0.5, 0.5))
    table["label"] = ["c0", "c0", "c0", "c1"] * 2
    table["logits"] = [
        np.log([probability, 1 - probability], dtype=np.float32)
        for probability in (0.9, 0.3, 0.3, 0.3, 0.3, 0.9, 0.9, 0.1)
    ]
    average_results = compute_results(table, method="mean")["average"]
    assert [average_results[key]["en"] for key in ("accuracy", "fixed", "broke", "cost")] == [0.75, 2, 1, 3]
    assert average_results["log_loss"]["en"] == pytest.approx(-np.log([0.3, 0.9, 0.9, 0.9]).mean(), abs=1e-5)
    assert average_results["calibration_error"]["en"] == pytest.approx((0.7 + 3 * 0.1) / 4, abs=1e-5)
    assert average_results["confusion"]["original"] == [[1, 2], [0, 1]]
    assert SINGLE_LABEL_TASK.compute_metrics(np.array([0, 0, 0, 2]), np.array([0, 0, 2, 2]))["f1"] == pytest.approx(
        (4 / 5 + 2 / 3) / 2
    )


def test_aggregate_refits_a_subset_of_views_without_importing_torch():
    scores = write_score_table(simulate_table(separations=(0.5, 1, 1)), directory="run", views=["en", "de"])
    script = "import sys; from xnli_tta import cli; print(cli.run_arguments(sys.argv[1:]), 'torch' in sys.modules)"
    command = [sys.executable, "-c", script, "aggregate", "--run", "run", "--views", "de", "--out", "out"]
    assert subprocess.check_output(command, text=True).endswith("0 False\n")
    results = json.loads(Path("out/results.json").read_text())
    assert results["methods"] == ["original", "de", "mean", "nelder-mead", "best-view", "calibrated", "selected"]
    assert results["average"]["accuracy"]["de"] == summarise(scores, answer(scores))["average"]["accuracy"]["de"]
    saved_aggregator = SavedAggregator.load("out")
    fitted_aggregator = answer(scores.select_views(["de"])).aggregator
    view_scores = scores.select_views(["de"]).read_split("test").view_scores
    assert saved_aggregator.settings["views"] == ["de"]
    for method in ("calibrated", "nelder-mead", "selected"):
        np.testing.assert_allclose(
            saved_aggregator.aggregator.combine_views("sw", view_scores, method),
            fitted_aggregator.combine_views("sw", view_scores, method),
        )


def test_runs_that_differ_only_by_seed_share_a_row(run_command):
    labels = simulate_table()["label"]
    tables = {}
    for name, recipe, separations in [("a_1", "a", 0.5), ("a_2", "a", 0.7), ("a_3", "a", 0.9), ("b", "b", 3)]:
        tables[name] = simulate_table(separations=(separations, 2))
        assert tables[name]["label"].equals(labels)
        write_score_table(tables[name], directory=name, recipe=recipe, weights=name)
    output = run_command("aggregate", "--run", "a_1,a_2,a_3,b", "--out", "out")
    first_system, second_system = json.loads(Path("out/results.json").read_text())["systems"]
    accuracies = [compute_results(tables[name])["average"]["accuracy"]["original"] for name in first_system["runs"]]
    assert first_system["methods"]["original"]["accuracy"]["average"] == pytest.approx(
        {"mean": np.mean(accuracies), "sd": np.std(accuracies, ddof=1)}
    )
    assert len(accuracies) == 3
    assert 0 < second_system["over_first_system"]["interval"][0] < second_system["over_first_system"]["gain"]
    expected_cell = f"{100 * np.mean(accuracies):.1f} ± {100 * np.std(accuracies, ddof=1):.1f}"
    assert expected_cell in output
    assert expected_cell in Path("out/table.md").read_text()
    assert pd.read_csv("out/table.csv")["average"][0] == expected_cell
    assert r"a\_1 & original & 3" in Path("out/table.tex").read_text()
    assert "the same run" in run_command("aggregate", "--run", "b,b", status=2)
    assert "no view fr" in run_command("aggregate", "--run", "b", "--views", "fr", status=2)
    assert "no scores.parquet" in run_command("aggregate", "--run", "out", status=2)
