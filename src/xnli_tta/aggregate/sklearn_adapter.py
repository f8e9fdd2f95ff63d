"""A scikit-learn classifier as an aggregation method. This module does not import scikit-learn."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from xnli_tta.aggregate.base import find_language_entry
from xnli_tta.aggregate.calibrated import MIN_FIT_ROWS
from xnli_tta.aggregate.mean import compute_mean
from xnli_tta.aggregate.protocol import FittingData, LabelledScores
from xnli_tta.aggregate.scores import ViewLogProbabilities


def is_estimator_class(candidate: type) -> bool:
    return all(hasattr(candidate, name) for name in ("fit", "predict", "get_params", "__sklearn_tags__"))


@dataclass(frozen=True)
class FittedEstimator:
    estimator: Any
    class_indices: np.ndarray  # of the classes in its sample, which are encoded as 0, 1, 2, ...


class SklearnAdapter:
    """Fits an estimator per language, and a pooled estimator for languages with too few rows or one class."""

    def __init__(self, estimator_class: type) -> None:
        estimator_type = estimator_class().__sklearn_tags__().estimator_type
        if estimator_type != "classifier":
            raise TypeError(f"the estimator type is {estimator_type}. Specify a classifier.")
        self.estimator_class = estimator_class
        self.pooled: FittedEstimator | None = None
        self.languages: dict[str, FittedEstimator] = {}

    def fit_scores(self, data: FittingData) -> None:
        self.pooled = self._fit_estimator(data.pooled, data.options.seed)
        for language, sample in data.languages.items():
            if len(sample.labels) >= MIN_FIT_ROWS and (
                fitted_estimator := self._fit_estimator(sample, data.options.seed)
            ):
                self.languages[language] = fitted_estimator

    def _fit_estimator(self, sample: LabelledScores, seed: int) -> FittedEstimator | None:
        """Return None if `sample` has fewer than two classes."""
        class_indices, targets = np.unique(sample.labels, return_inverse=True)
        if len(class_indices) < 2:
            return None
        estimator = self.estimator_class()
        for name, value in estimator.get_params().items():
            if name.rpartition("__")[2] == "random_state" and value is None:
                estimator.set_params(**{name: seed})
        estimator.fit(_build_feature_matrix(sample.scores), targets)
        return FittedEstimator(estimator, class_indices)

    def predict_probabilities(self, scores: ViewLogProbabilities, language: str) -> np.ndarray:
        fitted_estimator = find_language_entry(self.languages, language) or self.pooled
        if fitted_estimator is None:
            return compute_mean(scores)
        features = _build_feature_matrix(scores)
        probabilities = np.zeros(scores.log_probabilities.shape[1:])
        if hasattr(fitted_estimator.estimator, "predict_proba"):
            probabilities[fitted_estimator.class_indices] = fitted_estimator.estimator.predict_proba(features).T
        else:
            predictions = fitted_estimator.class_indices[fitted_estimator.estimator.predict(features)]
            probabilities[predictions, np.arange(len(scores))] = 1
        return probabilities


def _build_feature_matrix(scores: ViewLogProbabilities) -> np.ndarray:
    """Return log-probabilities [examples, views * classes]. A missing view is imputed as the mean of the others."""
    features = np.where(scores.present_mask[:, None], scores.log_probabilities, np.log(compute_mean(scores)))
    return np.ascontiguousarray(features.reshape(-1, len(scores)).T, dtype=float)
