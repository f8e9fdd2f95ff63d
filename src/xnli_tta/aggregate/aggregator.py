"""An aggregator: every method fitted on the same rows, and the name of the default method."""

from dataclasses import dataclass
from typing import cast

import numpy as np

from xnli_tta.aggregate.base import BaseMethod, find_language_entry
from xnli_tta.aggregate.calibrated_method import CalibratedMethod, get_calibrated_method
from xnli_tta.aggregate.language_fit import LanguageFit
from xnli_tta.aggregate.names import MEAN_METHOD, NELDER_MEAD
from xnli_tta.aggregate.nelder_mead import NelderMeadMethod
from xnli_tta.aggregate.priors import ClassPriors
from xnli_tta.aggregate.registry import create_builtin_methods
from xnli_tta.aggregate.scores import ViewLogProbabilities, ViewSubset
from xnli_tta.aggregate.selection import ViewSelection
from xnli_tta.options import Metric


@dataclass(frozen=True)
class Aggregator:
    method: str  # the name of the default method
    views: ViewSubset  # the original first, and never the oracle
    methods: dict[str, BaseMethod]
    metric: Metric = "accuracy"  # the unit of the tolerance

    @classmethod
    def create_mean(cls, views: ViewSubset) -> Aggregator:
        return cls.create_unfitted(MEAN_METHOD, views, ViewSelection.select_all_views(views, [0.0]))

    @classmethod
    def create_unfitted(cls, method: str, views: ViewSubset, selection: ViewSelection) -> Aggregator:
        """Return an aggregator whose methods all compute the mean, for any number of classes."""
        aggregator = cls(method, views, create_builtin_methods(views, class_count=0))
        aggregator.calibration.pooled = LanguageFit(0, {}, selection)
        return aggregator

    @property
    def calibration(self) -> CalibratedMethod:
        return get_calibrated_method(self.methods)

    @property
    def nelder_mead(self) -> NelderMeadMethod:
        return cast(NelderMeadMethod, self.methods[NELDER_MEAD])

    @property
    def pooled(self) -> LanguageFit:
        return self.calibration.pooled

    @property
    def languages(self) -> dict[str, LanguageFit]:
        return self.calibration.languages

    @property
    def class_priors(self) -> ClassPriors | None:
        return self.calibration.class_priors

    @property
    def tolerance(self) -> float:
        return self.pooled.selection.policies[0].tolerance

    def get_language_fit(self, language: str) -> LanguageFit:
        return self.calibration.get_language_fit(language)

    def find_language_fit(self, language: str) -> LanguageFit | None:
        """Return the fit of `language`, or None if it uses the pooled fit."""
        return find_language_entry(self.languages, language)

    def get_nelder_mead_weights(self, language: str) -> dict[str, float]:
        return self.nelder_mead.get_subset_weights(language).get(self.views, {})

    def get_required_views(self, language: str, method: str) -> ViewSubset:
        return self.methods[method].get_required_views(language)

    def combine_views(self, language: str, scores: ViewLogProbabilities, method: str) -> np.ndarray:
        """Return the probabilities [classes, examples] of `method`."""
        return self.methods[method].predict_probabilities(scores, language)
