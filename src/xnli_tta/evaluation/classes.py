"""Per-class results. Confusion matrices are omitted if the class count exceeds MAX_MATRIX_CLASSES."""

import numpy as np

from xnli_tta.aggregate.methods import MethodPredictions
from xnli_tta.aggregate.scores import ORIGINAL
from xnli_tta.evaluation.schema import ClassResults

MAX_MATRIX_CLASSES = 100
MAX_CONFUSIONS = 20


def compute_class_results(predictions: MethodPredictions, row_indices: np.ndarray) -> ClassResults:
    """Return the confusion matrices of the original and the default method, and the default's per-class results."""
    label_names = predictions.test.label_names
    class_count = predictions.test.view_scores.log_probabilities.shape[1]
    labels = predictions.test.labels[row_indices].astype(int)
    predictions_by_method = {
        method: predictions.by_method[method][row_indices] for method in (ORIGINAL, predictions.default)
    }
    matrices = {
        method: _count_confusions(labels, class_indices, class_count).tolist()
        for method, class_indices in predictions_by_method.items()
        if class_count <= MAX_MATRIX_CLASSES and class_indices.min() >= 0
    }
    default_predictions = predictions_by_method[predictions.default]
    correct_mask = labels == default_predictions
    label_counts = np.bincount(labels, minlength=len(label_names))
    correct_counts = np.bincount(labels[correct_mask], minlength=len(label_names))
    prediction_counts = np.bincount(default_predictions, minlength=class_count)
    cell_indices, cell_counts = np.unique(
        (labels * class_count + default_predictions)[~correct_mask], return_counts=True
    )
    top_indices = np.argsort(-cell_counts, kind="stable")[:MAX_CONFUSIONS]
    present_classes = np.flatnonzero(label_counts)
    return {
        "confusion": matrices,
        "top_confusions": [
            {
                "label": label_names[cell_index // class_count],
                "prediction": label_names[cell_index % class_count],
                "rows": row_count,
            }
            for cell_index, row_count in zip(
                cell_indices[top_indices].tolist(), cell_counts[top_indices].tolist(), strict=True
            )
        ],
        "recall": {label_names[index]: float(correct_counts[index] / label_counts[index]) for index in present_classes},
        "never_predicted": [label_names[index] for index in np.flatnonzero(prediction_counts == 0)],
    }


def _count_confusions(labels: np.ndarray, predictions: np.ndarray, class_count: int) -> np.ndarray:
    """Return counts as [label, prediction], excluding the rows whose label is not below `class_count`."""
    cell_indices = (labels * class_count + predictions)[labels < class_count]
    return np.bincount(cell_indices, minlength=class_count**2).reshape(class_count, class_count)
