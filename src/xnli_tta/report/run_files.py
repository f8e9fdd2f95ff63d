"""The files that `tta-test` and `aggregate` write from the scores."""

from pathlib import Path

import pandas as pd

from xnli_tta.aggregate.methods import MethodPredictions
from xnli_tta.aggregate.saved import AGGREGATOR_FILE, SavedAggregator
from xnli_tta.aggregate.scores import ScoreTable
from xnli_tta.core.storage import write_json, write_table, write_text
from xnli_tta.evaluation.schema import EvaluationResults
from xnli_tta.report.examples import find_changed_examples
from xnli_tta.report.page import format_page
from xnli_tta.report.table import build_text_rows, write_tables


def build_prediction_table(
    scores: ScoreTable, predictions: MethodPredictions, results: EvaluationResults
) -> pd.DataFrame:
    examples = predictions.test.examples
    example_columns = ["language", "id", "label"]
    if examples["seen"].any():
        example_columns.append("seen")
    table = examples[example_columns].copy()
    for method in results["methods"]:
        column = f"view:{method}" if method in example_columns else method  # the view `id` is Indonesian
        table[column] = pd.Categorical.from_codes(predictions.by_method[method], pd.Index(scores.classes))
    return table


def write_run(
    output_directory: Path,
    scores: ScoreTable,
    predictions: MethodPredictions,
    results: EvaluationResults,
    loaded_aggregator: SavedAggregator | None,
) -> None:
    """Write the report files. `loaded_aggregator` is another run's aggregator, or None if this run fitted one."""
    prediction_table = build_prediction_table(scores, predictions, results)
    write_table(output_directory / "predictions.parquet", prediction_table, {"oracle": predictions.oracle_methods})
    settings = scores.settings.copy()
    settings["view_sources"] = scores.view_sources
    provenance = loaded_aggregator.provenance if loaded_aggregator else predictions.provenance
    aggregator = SavedAggregator(predictions.aggregator, scores.classes, settings, provenance)
    aggregator.save(output_directory / AGGREGATOR_FILE)
    write_tables(output_directory, build_text_rows(results))
    write_text(output_directory / "report.html", format_page(results, find_changed_examples(scores, predictions)))
    write_json(output_directory / "results.json", results)
