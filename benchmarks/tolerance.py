"""Measure the metric loss of `selected` and `--adaptive` on held-out rows, over resampled validation sets.

    python benchmarks/tolerance.py RUN [RUN ...] --rows 100 300 1000

Each resample fits on whole groups, up to `--rows` labelled rows per language, and is evaluated on the run's other
labelled rows. Losses are in points against `calibrated`, with the standard error over the resamples.
"""

import argparse
import tempfile
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from xnli_tta.aggregate.fit_options import FitOptions
from xnli_tta.aggregate.fitting import fit_aggregator
from xnli_tta.aggregate.names import ADAPTIVE_METHOD, CALIBRATED_METHOD, SELECTED_METHOD
from xnli_tta.aggregate.outputs import MethodStatistics, replay_policy
from xnli_tta.aggregate.scores import ScoreTable
from xnli_tta.report.table import align_columns
from xnli_tta.tasks.single_label import SINGLE_LABEL_TASK


def load_rows(scores, split_names):
    """Return the rows of `split_names` as one split."""
    table = pq.read_table(scores.path)
    table = table.filter(pc.is_in(table["split"], pa.array(split_names)))
    table = table.drop_columns("split").append_column("split", pa.repeat("test", len(table)))
    with tempfile.TemporaryDirectory() as directory:
        metadata = {"labels": scores.classes, "views": scores.views}
        return ScoreTable.write(Path(directory, "scores.parquet"), [table], metadata).read_split("test")


def partition_rows(split, group_indices, row_count, generator):
    """Return the fitting rows and the evaluation rows by language. No group is in both."""
    group_ranks = generator.permutation(group_indices.max() + 1)[group_indices]
    fitting_rows = {}
    labelled_rows = {language: rows[split.labels[rows] >= 0] for language, rows in split.group_by_language().items()}
    for language, rows in labelled_rows.items():
        fitting_rows[language] = rows[np.argsort(group_ranks[rows], kind="stable")[:row_count]]
    fitting_mask = np.isin(group_indices, group_indices[np.concatenate(list(fitting_rows.values()))])
    evaluation_rows = {language: rows[~fitting_mask[rows]] for language, rows in labelled_rows.items()}
    if not all(map(len, evaluation_rows.values())):
        raise SystemExit(f"--rows {row_count} leaves no evaluation rows for at least one language. Reduce --rows.")
    return fitting_rows, evaluation_rows


def evaluate_language(aggregator, language, view_scores, labels, costs):
    """Return each method's accuracy loss, macro F1 loss and cost."""
    reference_predictions = aggregator.combine_views(language, view_scores, CALIBRATED_METHOD).argmax(axis=0)
    reference_metrics = SINGLE_LABEL_TASK.compute_metrics(labels, reference_predictions)
    language_fit = aggregator.get_language_fit(language)
    selected_requests = [(view, len(labels)) for view in language_fit.selection.selected]
    outputs = {
        SELECTED_METHOD: (aggregator.combine_views(language, view_scores, SELECTED_METHOD), selected_requests),
        ADAPTIVE_METHOD: replay_policy(
            language_fit.selection.policies[0], view_scores, language_fit.fits, aggregator.views
        ),
    }
    measurements = {}
    for method, (probabilities, requests) in outputs.items():
        statistics = MethodStatistics()
        statistics.add_requests(requests, replace(costs, language=language), len(labels))
        metrics = SINGLE_LABEL_TASK.compute_metrics(labels, statistics.add_probabilities(probabilities, labels))
        losses = [100 * (reference_metrics[metric] - metrics[metric]) for metric in ("accuracy", "f1")]
        measurements[method] = [*losses, statistics.cost / len(labels)]
    return measurements


def measure_losses(split, options, row_count, resample_count):
    """Return each method's measurements as [resamples, languages, (accuracy loss, macro F1 loss, cost)]."""
    generator = np.random.default_rng(0)
    group_indices = pd.factorize(split.examples["group"])[0]
    measurements = defaultdict(list)
    for _ in range(resample_count):
        fitting_rows, evaluation_rows = partition_rows(split, group_indices, row_count, generator)
        aggregator = fit_aggregator(split, fitting_rows, options)
        for language, rows in evaluation_rows.items():
            view_scores = split.view_scores.select_rows(rows)
            method_measurements = evaluate_language(
                aggregator, language, view_scores, split.labels[rows], options.costs
            )
            for method, values in method_measurements.items():
                measurements[method].append(values)
    return {method: np.reshape(values, (resample_count, -1, 3)) for method, values in measurements.items()}


def format_measurements(values):
    averages = values.mean(axis=1)
    standard_errors = averages.std(axis=0) / np.sqrt(len(averages))
    losses = [f"{averages[:, index].mean():.2f} ± {standard_errors[index]:.2f}" for index in (0, 1)]
    return [*losses, f"{values[..., 0].mean(axis=0).max():.2f}", f"{averages[:, 2].mean():.2f}"]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("runs", nargs="+", type=Path, help="tta-test output directories")
    parser.add_argument("--rows", nargs="+", type=int, default=[100, 300], help="labelled rows per language")
    parser.add_argument("--resamples", type=int, default=200)
    parser.add_argument("--splits", nargs="+", default=["validation", "test"])
    parser.add_argument("--tolerance", type=float, help="defaults to the run's setting")
    parser.add_argument("--metric", choices=["accuracy", "f1"], help="defaults to the run's setting")
    arguments = parser.parse_args()

    table = [["run", "rows", "method", "accuracy loss", "macro F1 loss", "worst language's accuracy loss", "cost"]]
    for run_directory in arguments.runs:
        scores = ScoreTable.load(run_directory / "scores.parquet")
        split = load_rows(scores, arguments.splits)
        overrides = {key: value for key in ("tolerance", "metric") if (value := getattr(arguments, key)) is not None}
        options = replace(FitOptions.from_scores(scores), **overrides)
        for row_count in arguments.rows:
            for method, values in measure_losses(split, options, row_count, arguments.resamples).items():
                table.append([run_directory.name, str(row_count), method, *format_measurements(values)])
    print("\n".join(align_columns(table, 3)))


if __name__ == "__main__":
    main()
