"""The paper's weighted sum of the views' probabilities, with weights that maximise accuracy in each language."""

from collections.abc import Mapping
from typing import TypedDict

import numpy as np
lazy from scipy.optimize import minimize

from xnli_tta.aggregate.base import BaseMethod, find_language_entry
from xnli_tta.aggregate.mean import compute_mean, compute_weighted_sum
from xnli_tta.aggregate.names import NELDER_MEAD
from xnli_tta.aggregate.protocol import FittingData
from xnli_tta.aggregate.scores import ORACLE, ORIGINAL, ViewLogProbabilities, ViewSubset
from xnli_tta.aggregate.state import parse_names, read_numbers, require_valid

# Accuracy is piecewise constant, so SciPy's default simplex, 0.00025 wide around zero, would never move.
SIMPLEX_STEP = 1.0
MIN_STORED_WEIGHT = 1e-30

SubsetWeights = dict[ViewSubset, dict[str, float]]


class WeightsState(TypedDict):
    views: ViewSubset
    weights: dict[str, float]


class NelderMeadMethod(BaseMethod):
    """Fits view weights per language. A language without labelled rows uses the mean."""

    name = NELDER_MEAD
    is_calibrated = False

    def __init__(self, views: ViewSubset, class_count: int, methods: Mapping[str, BaseMethod]) -> None:
        super().__init__(views, class_count, methods)
        self.language_weights: dict[str, SubsetWeights] = {}

    def get_subset_weights(self, language: str) -> SubsetWeights:
        return find_language_entry(self.language_weights, language) or {}

    def fit_scores(self, data: FittingData) -> None:
        for language, sample in data.languages.items():
            self.language_weights[language] = {
                subset: fit_nelder_mead(sample.scores.select_views(subset), sample.labels)
                for subset in get_paper_subsets(sample.scores.views).values()
            }

    def supports_views(self, language: str, views: ViewSubset) -> bool:
        return ORACLE not in views or views in self.get_subset_weights(language)  # the oracle's weight is not saved

    def combine_views(self, scores: ViewLogProbabilities, language: str, views: ViewSubset) -> np.ndarray:
        subset_weights = self.get_subset_weights(language)
        if not subset_weights:
            return compute_mean(scores.select_views(views))
        return compute_weighted_sum(scores.select_views(views), subset_weights.get(views, subset_weights[self.views]))

    def export_state(self) -> dict[str, list[WeightsState]]:
        return {language: export_weights(weights) for language, weights in self.language_weights.items()}

    def load_state(self, state: dict[str, list[WeightsState]]) -> None:
        self.language_weights = {language: self._read_weights(entries) for language, entries in state.items()}

    def _read_weights(self, entries: list[WeightsState]) -> SubsetWeights:
        subset_weights = {}
        for entry in entries:
            weights = entry["weights"]
            parse_names(list(weights), "weights", self.views)
            read_numbers(list(weights.values()), "weights", len(weights), MIN_STORED_WEIGHT)
            subset_weights[parse_names(entry["views"], "views", self.views)] = weights
        require_valid(not subset_weights or self.views in subset_weights, self.name, list(subset_weights))
        return subset_weights


def export_weights(subset_weights: SubsetWeights) -> list[WeightsState]:
    return [{"views": views, "weights": weights} for views, weights in subset_weights.items() if ORACLE not in views]


def get_paper_subsets(views: ViewSubset) -> dict[str, ViewSubset]:
    """Return the subsets that the uncalibrated methods are evaluated on, by the suffix of their column names."""
    non_oracle_views = tuple(view for view in views if view != ORACLE)
    subsets: dict[str, ViewSubset] = {}
    if "en" in non_oracle_views and len(non_oracle_views) > 2:
        subsets["[en]"] = (ORIGINAL, "en")
    subsets[""] = non_oracle_views
    if ORACLE in views:
        subsets[f"+{ORACLE}"] = views
    return subsets


def fit_nelder_mead(scores: ViewLogProbabilities, labels: np.ndarray) -> dict[str, float]:
    """Return positive weights that sum to one and maximise accuracy. The search starts from equal weights."""
    if len(labels):  # exclude views whose `present_mask` is all False
        scores = scores.select_views(
            view for view, present_mask in zip(scores.views, scores.present_mask, strict=True) if present_mask.any()
        )
    probabilities = np.exp(scores.log_probabilities)
    label_probabilities = probabilities[:, labels, np.arange(len(labels))]
    margins = (probabilities - label_probabilities[:, None]).reshape(len(probabilities), -1)

    point = np.zeros(len(scores.views) - 1)
    if len(point) and len(labels):
        options = {"initial_simplex": np.vstack([point, SIMPLEX_STEP * np.eye(len(point))]), "xatol": 0.01}
        result = minimize(_count_errors, point, (margins, len(labels)), method="Nelder-Mead", options=options)
        if result.fun < _count_errors(point, margins, len(labels)):
            point = result.x
    return dict(zip(scores.views, _compute_weights(point).tolist(), strict=True))


def _compute_weights(point: np.ndarray) -> np.ndarray:
    """Return the softmax of `point`, with a logit of 0 for the first view."""
    weights = np.exp(np.append(0, point).clip(-10, 10))
    return weights / weights.sum()


def _count_errors(point: np.ndarray, margins: np.ndarray, row_count: int) -> int:
    """Return the number of misclassified rows for the weights at `point`.

    `margins` is each class's probability minus the label's, as [views, classes * examples].
    """
    error_mask = (_compute_weights(point).astype(np.float32) @ margins > 0).reshape(-1, row_count)
    return int(np.count_nonzero(error_mask.any(axis=0)))
