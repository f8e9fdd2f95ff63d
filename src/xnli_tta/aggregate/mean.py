"""The mean of the views' probabilities."""

from collections.abc import Mapping

import numpy as np

from xnli_tta.aggregate.base import BaseMethod
from xnli_tta.aggregate.names import MEAN_METHOD
from xnli_tta.aggregate.scores import ViewLogProbabilities, ViewSubset

UNFITTED_VIEW_WEIGHT = 1e-9  # above zero, because an example may have no other view


class MeanMethod(BaseMethod):
    name = MEAN_METHOD
    is_calibrated = False

    def combine_views(self, scores: ViewLogProbabilities, language: str, views: ViewSubset) -> np.ndarray:
        return compute_mean(scores.select_views(views))


def compute_mean(scores: ViewLogProbabilities) -> np.ndarray:
    """Return probabilities [classes, examples], averaged over the views that are present."""
    return compute_weighted_sum(scores, dict.fromkeys(scores.views, 1.0))


def compute_weighted_sum(scores: ViewLogProbabilities, weights: Mapping[str, float]) -> np.ndarray:
    view_weights = np.array([weights.get(view, UNFITTED_VIEW_WEIGHT) for view in scores.views], dtype=np.float32)
    weighted_sum = np.tensordot(view_weights, np.exp(scores.log_probabilities), 1)
    return weighted_sum / weighted_sum.sum(axis=0)
