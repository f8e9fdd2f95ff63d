"""The summary sentences, the metric, the average, and the results by class."""

import json
from pathlib import Path

import numpy as np
import pytest
from simulated import simulate_table, write_score_table

from xnli_tta.aggregate import calibrated
from xnli_tta.aggregate.methods import answer, fit_split
from xnli_tta.report.results import summarise
from xnli_tta.report.table import format_table, write_tables


def compute_results(*tables, **settings):
    scores = write_score_table(*tables, **settings)
    return summarise(scores, answer(scores))


@pytest.mark.parametrize("row_count", [2, 25, 90])
def test_small_language_is_excluded_from_average(row_count):
    large_table = simulate_table(1200, languages=["sw"])
    small_table = simulate_table(row_count, (0, 0), languages=["ur"])
    results = compute_results(
        large_table, small_table.assign(row=small_table["row"] + 1200), simulate_table(60, split="validation")
    )
    assert results["average"]["accuracy"] == results["languages"]["sw"]["accuracy"]
    assert results["average"]["interval"] == results["languages"]["sw"]["interval"]
    assert f"too few rows or an uncertain language: ur {row_count}." in " ".join(results["notes"])


def test_conclusive_loss_recommends_alternative():
    table = simulate_table(600, (1.5, 3), languages=["sw"])
    english_mask = table["view"] == "en"
    table.loc[english_mask, "logits"] = table.loc[english_mask, "logits"].to_numpy()[::-1]
    summary = compute_results(table, method="mean")["summary"]
    assert summary[0].startswith("mean is worse than the original alone.")
    assert "--views none" in summary[1]


@pytest.mark.parametrize(
    ("view_strengths", "expected_source"), [((1.5, 0.01), "calibration"), ((0.01, 1.5), "translation")]
)
def test_gain_is_split_into_calibration_and_translation(view_strengths, expected_source):
    table = simulate_table(900, view_strengths, languages=["sw"], model_priors=(0.9, 0.05, 0.05))
    results = compute_results(table, class_priors="uniform")
    average_results = results["average"]
    gains = {source: average_results[f"{source}_gain"]["gain"] for source in ("calibration", "translation")}
    assert sum(gains.values()) == pytest.approx(
        average_results["accuracy"]["calibrated"] - average_results["accuracy"]["original"]
    )
    assert gains[expected_source] > 0.8 * sum(gains.values()) > 0.05
    assert results["summary"][1].startswith("Calibration of the original gives")


def test_summary_reports_skipping_loss():
    results = compute_results(simulate_table(900, (1.5, 1.5), languages=["sw"]), tolerance=3)
    average_results = results["average"]
    [point] = [point for point in average_results["adaptive_curve"] if point["tolerance"] == 3]
    loss = average_results["skipping_loss"]["adaptive"]["loss"]
    assert loss == average_results["accuracy"]["calibrated"] - point["accuracy"] > 0
    assert f"adaptive {100 * loss:+.1f} points" in " ".join(results["summary"])


def test_note_reports_that_few_labels_prevent_skipping():
    results = compute_results(simulate_table(90, (3, 1), languages=["sw"]), method="selected")
    assert "No view is skipped in sw" in " ".join(results["notes"])


def test_selection_metric_is_default_report_metric():
    results = compute_results(simulate_table(900, (0.3, 0.8), shares=(0.9, 0.05, 0.05)), selection_metric="f1")
    macro_f1 = results["average"]["macro_f1"]["calibrated"]
    lower_bound, upper_bound = results["average"]["interval"]["calibrated"]
    assert lower_bound < macro_f1 < upper_bound < results["average"]["accuracy"]["calibrated"]
    assert f"averages {100 * macro_f1:.1f}% macro F1" in results["summary"][0]
    assert format_table(results).startswith("Macro F1, %")


def test_runs_with_different_metrics_require_metric_flag(run_command):
    write_score_table(simulate_table(60), directory="first", weights="a", selection_metric="f1")
    write_score_table(simulate_table(60), directory="second", weights="b")
    assert "--metric" in run_command("aggregate", "--run", "first,second", status=2)
    assert "Macro F1, %" in run_command("aggregate", "--run", "first,second", "--metric", "f1")


def test_unknown_label_counts_as_error(run_command):
    table = simulate_table(200, (9, 9), languages=["sw"])
    write_score_table(table.assign(label=table["label"].mask(table["row"] < 20, "other")), directory="run")
    run_command("aggregate", "--run", "run", "--out", "out")
    results = json.loads(Path("out/results.json").read_text())
    language_results = results["languages"]["sw"]
    assert set(language_results["accuracy"].values()) == {0.9}
    assert language_results["rows"] == 200
    assert language_results["unknown_labels"] == 20
    assert language_results["recall"]["other"] == 0
    assert language_results["macro_f1"]["calibrated"] < 0.75
    assert "no class for these test labels: other. Their rows count as errors" in " ".join(results["notes"])


def test_output_sizes_are_bounded_with_5000_classes(run_command):
    write_score_table(simulate_table(40, (1, 3), languages=["sw"], shares=np.full(5000, 1 / 5000)), directory="run")
    output = run_command("aggregate", "--run", "run", "--out", "out")
    assert len(output) < 5000
    assert Path("out/report.html").stat().st_size < 100_000
    assert Path("out/results.json").stat().st_size < 1_000_000
    assert "most frequent errors" in Path("out/report.html").read_text()


def test_diagonal_hessian_converges_to_dense_optimum(monkeypatch):
    scores = write_score_table(
        simulate_table(1500, (1, 2), languages=["sw"], shares=np.full(20, 1 / 20), bias=np.linspace(-1, 1, 20))
    )
    split = scores.read_split("test")
    expected = fit_split(scores, split).pooled.fits["original", "en"]
    monkeypatch.setattr(calibrated, "MAX_DENSE_CLASSES", 0)
    actual = fit_split(scores, split).pooled.fits["original", "en"]
    np.testing.assert_allclose(actual.weights, expected.weights, atol=0.03)
    np.testing.assert_allclose(actual.bias, expected.bias, atol=0.05)


def test_csv_table_removes_thousands_separators_only_from_numbers():
    write_tables(Path(), [["system", "rows"], ["run-1,000", "5,010"]])
    assert Path("table.csv").read_text("utf-8-sig").splitlines()[1] == '"run-1,000",5010'
