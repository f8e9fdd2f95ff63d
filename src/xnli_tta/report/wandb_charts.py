"""The tables, charts and summary values that are logged to W&B at the end of a job."""

from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd
lazy import wandb

from xnli_tta.aggregate.names import ADAPTIVE_METHOD, CALIBRATED_METHOD
from xnli_tta.aggregate.scores import ScoreTable
from xnli_tta.evaluation.schema import METRIC_KEYS, EvaluationResults
from xnli_tta.options import Metric
from xnli_tta.report.chart_data import build_gain_rows, select_bar_chart_methods
from xnli_tta.report.page import format_page
from xnli_tta.report.table import METRIC_TITLES, build_header, build_metric_rows, get_method_titles

Rows = Sequence[Sequence[Any]]

MAX_TABLE_ROWS = 10_000  # W&B truncates a longer table
SUMMARY_KEY_PREFIXES: dict[Metric, str] = {"accuracy": "test", "f1": "test/macro_f1"}


def log_confusion(wandb_run: Any, classes: Sequence[str], validation_metrics: Mapping[str, Any]) -> None:
    """Log the best model's validation metrics and confusion matrix."""
    rows = [[name, *counts] for name, counts in zip(classes, validation_metrics["confusion"], strict=True)]
    wandb_run.log({"val/confusion": _build_table(["true class", *(f"predicted {name}" for name in classes)], rows)})
    summary_values = {
        f"best/{key.removeprefix('val/')}": value
        for key, value in validation_metrics.items()
        if key.startswith(("val/", "step"))
    }
    wandb_run.summary.update(summary_values)


def log_results(wandb_run: Any, results: EvaluationResults) -> None:
    """Log the report without examples, its tables and charts, and each metric as a summary value."""
    accuracy_rows = [[row.language, row.row_count, *row.values] for row in build_metric_rows(results, "accuracy")]
    wandb_run.log(
        {
            "test/report": wandb.Html(format_page(results), inject=False, data_is_not_path=True),
            "test/results": _build_table(build_header(results), accuracy_rows),
            "test/methods": _build_method_table(results),
            "charts/cost": _build_cost_chart(results),
            **_build_gain_media(results),
            **_build_view_media(results),
            **_build_accuracy_charts(results),
            **_build_confusion_charts(results),
        }
    )
    wandb_run.summary.update(_build_summary_values(results))


def log_examples(
    wandb_run: Any, scores: ScoreTable, predictions: pd.DataFrame, row_numbers: pd.Series, example_count: int
) -> None:
    """Log a seeded sample of `example_count` predictions with each view's text. `row_numbers` index `scores`."""
    sampled_row_numbers = row_numbers.sample(min(example_count, len(row_numbers)), random_state=0).sort_index()
    texts_by_row = scores.read_texts(sampled_row_numbers.tolist())
    examples = predictions.loc[sampled_row_numbers.index].astype("str").fillna("")
    for view in scores.view_names:
        examples[f"{view} text"] = [
            "\n".join(texts_by_row[row_number].get(view, [])) for row_number in sampled_row_numbers
        ]
    wandb_run.log({"test/examples": _build_table(list(examples.columns), examples.to_numpy().tolist())})


def _build_table(columns: Sequence[str], rows: Rows) -> wandb.Table:
    return wandb.Table(columns=list(columns), data=[list(row) for row in rows])


def _build_bar_chart(title: str, value_column: str, rows: Rows) -> Any:
    return wandb.plot.bar(_build_table(["name", value_column], rows), "name", value_column, title)


def _build_method_table(results: EvaluationResults) -> wandb.Table:
    average = results["average"]
    titles = get_method_titles(results)
    columns: dict[str, Mapping[str, float]] = {
        "accuracy": average["accuracy"],
        "cost": average["cost"],
        "macro_f1": average["macro_f1"],
        "log_loss": average["log_loss"],
        "calibration_error": average["calibration_error"],
        "fixed": average["fixed"],
        "broke": average["broke"],
    }
    rows = [[titles[method], *(values.get(method) for values in columns.values())] for method in average["accuracy"]]
    return _build_table(["method", *columns], rows)


def _build_cost_chart(results: EvaluationResults) -> Any:
    average = results["average"]
    titles = get_method_titles(results)
    metric_key = METRIC_KEYS[results["metric"]]
    rows = [(titles[method], value, average["cost"][method]) for method, value in average[metric_key].items()]
    for point in average["adaptive_curve"]:
        rows.append((f"{ADAPTIVE_METHOD} {point['tolerance']:g}", point[metric_key], point["cost"]))
    table = _build_table(["method", metric_key, "cost"], rows)
    return wandb.plot.scatter(table, "cost", metric_key, f"{METRIC_TITLES[results['metric']]} against cost")


def _build_gain_media(results: EvaluationResults) -> dict[str, Any]:
    gain_rows = [row for rows in build_gain_rows(results).values() for row in rows]
    table_rows = [(row.title, row.gain, *(row.interval or (None, None))) for row in gain_rows]
    chart_rows = [(row.title, row.gain) for row in gain_rows]
    return {
        "test/gains": _build_table(["name", "gain", "low", "high"], table_rows),
        "charts/gains": _build_bar_chart("Gain over the original", "gain", chart_rows),
    }


def _build_view_media(results: EvaluationResults) -> dict[str, Any]:
    table_rows = []
    chart_rows = []
    for language, entry in results["languages"].items():
        for view, weight in entry["weights"][CALIBRATED_METHOD].items():
            marginal_gain = entry["marginal_gain"][view]["gain"] if view in entry["marginal_gain"] else None
            table_rows.append((language, view, weight, marginal_gain, view in entry["selected"]))
            chart_rows.append((f"{language} {view}", weight))
    return {
        "test/views": _build_table(["language", "view", "weight", "marginal gain", "selected"], table_rows),
        "charts/weights": _build_bar_chart("View weights", "weight", chart_rows),
    }


def _build_accuracy_charts(results: EvaluationResults) -> dict[str, Any]:
    titles = get_method_titles(results)
    charts = {}
    for chart_number, (chart_title, methods) in enumerate(select_bar_chart_methods(results).items(), start=1):
        rows = [
            (f"{language} {titles[method]}", entry["accuracy"][method])
            for language, entry in results["languages"].items()
            for method in methods
            if method in entry["accuracy"]
        ]
        charts[f"charts/accuracy_{chart_number}"] = _build_bar_chart(chart_title, "accuracy", rows)
    return charts


def _build_confusion_charts(results: EvaluationResults) -> dict[str, Any]:
    titles = get_method_titles(results)
    classes = results["labels"]
    columns = ["Actual", "Predicted", "nPredictions"]
    charts = {}
    for method, matrix in results["average"]["confusion"].items():
        rows = [
            (label, prediction, count)
            for label, counts in zip(classes, matrix, strict=True)
            for prediction, count in zip(classes, counts, strict=True)
            if count
        ]
        table = _build_table(columns, rows[:MAX_TABLE_ROWS])
        charts[f"charts/confusion_{method}"] = wandb.plot_table(
            "wandb/confusion_matrix/v1", table, {column: column for column in columns}, {"title": titles[method]}
        )
    return charts


def _build_summary_values(results: EvaluationResults) -> dict[str, float | str]:
    titles = get_method_titles(results).values()
    summary_values: dict[str, float | str] = {}
    for metric, prefix in SUMMARY_KEY_PREFIXES.items():
        for row in build_metric_rows(results, metric):
            for title, value in zip(titles, row.values, strict=True):
                if value is not None:
                    summary_values[f"{prefix}/{row.language}/{title}"] = value
    summary_values["test/summary"] = " ".join(results["summary"])
    summary_values["test/notes"] = " ".join(results["notes"])
    summary_values["test/signature"] = results["signature"]
    return summary_values
