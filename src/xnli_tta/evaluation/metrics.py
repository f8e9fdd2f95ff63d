"""Point metrics of each method, on one language and on average over languages."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from xnli_tta.aggregate.methods import MethodPredictions
from xnli_tta.aggregate.names import ResultKey
from xnli_tta.aggregate.scores import ORIGINAL
from xnli_tta.tasks.single_label import SINGLE_LABEL_TASK


@dataclass(frozen=True)
class MethodMetrics:
    accuracy: float
    macro_f1: float
    log_loss: float
    calibration_error: float
    cost: float
    # The counts are None if the original was not scored for every row.
    fixed_count: int | None  # rows where the method is correct and the original is not
    broken_count: int | None  # rows where the original is correct and the method is not


def compute_language_metrics(
    predictions: MethodPredictions, language: str, labelled_rows: np.ndarray, row_count: int
) -> dict[ResultKey, MethodMetrics]:
    """Return the metrics of the methods that predict all `labelled_rows`. `row_count` includes unlabelled rows."""
    labels = predictions.test.labels[labelled_rows]
    original_predictions = predictions.by_method[ORIGINAL][labelled_rows]
    has_original = original_predictions.min() >= 0
    original_correct_mask = original_predictions == labels
    metrics = {}
    for key, class_indices in predictions.by_key.items():
        method_predictions = class_indices[labelled_rows]
        if method_predictions.min() < 0:
            continue
        statistics = predictions.get_statistics(language, key)
        task_metrics = SINGLE_LABEL_TASK.compute_metrics(labels, method_predictions)
        correct_mask = method_predictions == labels
        metrics[key] = MethodMetrics(
            accuracy=task_metrics["accuracy"],
            macro_f1=task_metrics["f1"],
            log_loss=statistics.log_loss / max(statistics.log_loss_row_count, 1),
            calibration_error=float(np.abs(statistics.overconfidence).sum()) / len(labelled_rows),
            cost=statistics.cost / row_count,
            fixed_count=int((correct_mask & ~original_correct_mask).sum()) if has_original else None,
            broken_count=int((~correct_mask & original_correct_mask).sum()) if has_original else None,
        )
    return metrics


def average_metrics(language_metrics: Sequence[dict[ResultKey, MethodMetrics]]) -> dict[ResultKey, MethodMetrics]:
    """Return the means of the metrics and the sums of the counts, for the methods common to all languages."""
    shared_keys = [key for key in language_metrics[0] if all(key in metrics for metrics in language_metrics)]
    return {key: _average_method_metrics([metrics[key] for metrics in language_metrics]) for key in shared_keys}


def _average_method_metrics(language_metrics: Sequence[MethodMetrics]) -> MethodMetrics:
    return MethodMetrics(
        accuracy=sum(metrics.accuracy for metrics in language_metrics) / len(language_metrics),
        macro_f1=sum(metrics.macro_f1 for metrics in language_metrics) / len(language_metrics),
        log_loss=sum(metrics.log_loss for metrics in language_metrics) / len(language_metrics),
        calibration_error=sum(metrics.calibration_error for metrics in language_metrics) / len(language_metrics),
        cost=sum(metrics.cost for metrics in language_metrics) / len(language_metrics),
        fixed_count=_sum_counts([metrics.fixed_count for metrics in language_metrics]),
        broken_count=_sum_counts([metrics.broken_count for metrics in language_metrics]),
    )


def _sum_counts(counts: Sequence[int | None]) -> int | None:
    return None if None in counts else sum(count or 0 for count in counts)
