"""Classification with exactly one class for each example."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from xnli_tta.options import Metric
from xnli_tta.tasks.protocol import Task


def count_class_outcomes(
    labels: np.ndarray, predictions: np.ndarray, class_count: int = 0, row_weights: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Return each class's true positives, and the sum of its label count and its prediction count."""
    class_count = max(class_count, int(labels.max()) + 1, int(predictions.max()) + 1)
    correct_mask = labels == predictions
    correct_weights = None if row_weights is None else row_weights[correct_mask]
    true_positives = np.bincount(labels[correct_mask], correct_weights, class_count)
    class_totals = np.bincount(labels, row_weights, class_count) + np.bincount(predictions, row_weights, class_count)
    return true_positives, class_totals


class SingleLabelTask:
    """A target or a prediction is a class index. Each example is one unit, so `unit_offsets` is unused."""

    name = "single_label"

    def encode_targets(self, labels: pd.Series, classes: Sequence[str]) -> np.ndarray:
        return pd.Index(classes).get_indexer(labels)

    def normalize_logits(self, logits: np.ndarray, axis: int = -1) -> np.ndarray:
        return logits - np.logaddexp.reduce(logits, axis=axis, keepdims=True)

    def decode_predictions(
        self, scores: np.ndarray, axis: int = -1, unit_offsets: np.ndarray | None = None
    ) -> np.ndarray:
        return scores.argmax(axis)

    def compute_confidence(
        self, scores: np.ndarray, axis: int = -1, unit_offsets: np.ndarray | None = None
    ) -> np.ndarray:
        """Return the difference between the two highest scores."""
        class_scores = np.moveaxis(scores, axis, 0)
        top_scores = class_scores[0]
        second_scores = np.full_like(top_scores, -np.inf)
        for current_scores in class_scores[1:]:  # faster than np.partition, which iterates over the examples
            second_scores = np.maximum(second_scores, np.minimum(top_scores, current_scores))
            top_scores = np.maximum(top_scores, current_scores)
        return top_scores - second_scores

    def compute_metrics(
        self, targets: np.ndarray, predictions: np.ndarray, unit_offsets: np.ndarray | None = None
    ) -> dict[Metric, float]:
        """Return accuracy, and macro F1 over the classes that occur in `targets` or `predictions`."""
        true_positives, class_totals = count_class_outcomes(targets, predictions)
        macro_f1 = np.mean(2 * true_positives[class_totals > 0] / class_totals[class_totals > 0])
        return {"accuracy": float(np.mean(targets == predictions)), "f1": float(macro_f1)}


SINGLE_LABEL_TASK: Task = SingleLabelTask()
