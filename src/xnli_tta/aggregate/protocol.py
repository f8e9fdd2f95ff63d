"""The interface of an aggregation method, and the data that it is fitted on."""

from dataclasses import dataclass, replace
from typing import Any, Protocol, runtime_checkable

import numpy as np

from xnli_tta.aggregate.fit_options import FitOptions
from xnli_tta.aggregate.priors import ClassPriors
from xnli_tta.aggregate.scores import ViewLogProbabilities, ViewSubset


@dataclass(frozen=True)
class LabelledScores:
    scores: ViewLogProbabilities
    labels: np.ndarray  # [examples], class indices

    def select_views(self, views: ViewSubset) -> LabelledScores:
        """Return a copy that has only `views`."""
        return LabelledScores(self.scores.select_views(views), self.labels.copy())


@dataclass(frozen=True)
class FittingData:
    """Bounded samples of the rows that a method may be fitted on. Classes or views can be missing from a sample."""

    languages: dict[str, LabelledScores]  # only the languages that have labelled rows
    pooled: LabelledScores  # a sample of all languages; empty if no row has a label
    class_priors: ClassPriors  # the class shares to fit for, which can differ from those of the labels
    prior_bias: np.ndarray  # [classes]; moves logits from the model's priors to `class_priors`
    options: FitOptions

    def select_views(self, views: ViewSubset) -> FittingData:
        languages = {language: sample.select_views(views) for language, sample in self.languages.items()}
        return replace(self, languages=languages, pooled=self.pooled.select_views(views))


@runtime_checkable
class AggregationMethod(Protocol):
    """Combines the scores of an example's views. A new instance is constructed for each fit.

    A user's class takes no constructor argument. If it omits `export_state` and `load_state`, it is evaluated but
    cannot be saved.
    """

    def fit_scores(self, data: FittingData) -> None:
        """Fit the parameters for all languages."""

    def predict_probabilities(self, scores: ViewLogProbabilities, language: str) -> np.ndarray:
        """Return probabilities [classes, examples]. `language` may be absent from the fitting data."""

    def export_state(self) -> Any:
        """Return the fitted parameters as a JSON value, or None if there is no exportable state."""

    def load_state(self, state: Any) -> None:
        """Restore the result of `export_state`, instead of fitting."""
