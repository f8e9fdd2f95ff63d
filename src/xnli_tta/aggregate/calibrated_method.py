"""The calibrated method: a pooled fit and per-language fits, with their selected views and thresholds."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import combinations
from typing import TypedDict, cast, get_args

import numpy as np

from xnli_tta.aggregate.base import BaseMethod, find_language_entry
from xnli_tta.aggregate.calibrated import (
    LANGUAGE_PRIOR,
    MIN_FIT_ROWS,
    POOLED_PRIOR,
    CalibrationFit,
    compute_calibrated_probabilities,
    fit_bias,
    fit_calibrated,
)
from xnli_tta.aggregate.language_fit import LanguageFit, LanguageFitState
from xnli_tta.aggregate.names import CALIBRATED_METHOD
from xnli_tta.aggregate.priors import ClassPriors, PriorSource
from xnli_tta.aggregate.protocol import FittingData, LabelledScores
from xnli_tta.aggregate.scores import ORIGINAL, ViewLogProbabilities, ViewSubset
from xnli_tta.aggregate.selection import ViewSelection, choose_best_view, choose_views
from xnli_tta.aggregate.state import read_numbers, require_valid
from xnli_tta.aggregate.tolerance import LossEstimator

MAX_EXHAUSTIVE_VIEWS = 5

FitSubset = Callable[[ViewSubset], CalibrationFit]


class PriorsState(TypedDict):
    source: PriorSource
    shares: list[float]


class CalibrationState(TypedDict):
    class_priors: PriorsState | None
    pooled: LanguageFitState
    languages: dict[str, LanguageFitState]


class CalibratedMethod(BaseMethod):
    """Calibrates and combines the views. Before fitting, it returns their mean."""

    name = CALIBRATED_METHOD

    def __init__(self, views: ViewSubset, class_count: int, methods: Mapping[str, BaseMethod]) -> None:
        super().__init__(views, class_count, methods)
        self.pooled = LanguageFit(0, {}, ViewSelection.select_all_views(views, [0.0]))
        self.languages: dict[str, LanguageFit] = {}
        self.class_priors: ClassPriors | None = None

    def get_language_fit(self, language: str) -> LanguageFit:
        return find_language_entry(self.languages, language) or self.pooled

    def combine_views(self, scores: ViewLogProbabilities, language: str, views: ViewSubset) -> np.ndarray:
        return compute_calibrated_probabilities(scores, self.get_language_fit(language).fits, views)

    def fit_scores(self, data: FittingData) -> None:
        self.class_priors = data.class_priors
        fit_pooled_subset = cache(partial(_fit_pooled_subset, data))
        pooled_fits = _fit_subsets(data.pooled.scores, self.views, fit_pooled_subset)
        labels = data.pooled.labels
        best_view = choose_best_view(pooled_fits.views, pooled_fits.combine_views, labels, data.class_priors.shares)
        # Other languages' rows do not bound a language's loss, so the pooled selection skips no view.
        selection = replace(ViewSelection.select_all_views(self.views, data.options.tolerances), best_view=best_view)
        self.pooled = LanguageFit(len(labels), pooled_fits.fits, selection)
        self.languages = {
            language: self._fit_language(data, language, fit_pooled_subset) for language in data.languages
        }

    def _fit_language(self, data: FittingData, language: str, fit_pooled_subset: FitSubset) -> LanguageFit:
        sample = data.languages[language]
        if len(sample.labels) < MIN_FIT_ROWS:
            return replace(self.pooled, row_count=len(sample.labels))
        fits = _fit_subsets(sample.scores, self.views, partial(_fit_language_subset, data, sample, fit_pooled_subset))
        shares = data.class_priors.shares
        estimator = LossEstimator(fits.combine_views(fits.views), sample.labels, shares, data.options.metric)
        costs = replace(data.options.costs, language=language)
        selection = choose_views(fits.views, fits.combine_views, estimator, shares, costs, data.options.tolerances)
        return LanguageFit(len(sample.labels), fits.fits, selection)

    def fit_class_priors(
        self, samples: Mapping[str, ViewLogProbabilities], class_priors: np.ndarray, tolerance: float
    ) -> None:
        """Fit only a bias, which moves the mean probabilities of each unlabelled sample to `class_priors`."""
        selection = ViewSelection.select_all_views(self.views, [tolerance])
        self.class_priors = ClassPriors(class_priors, "given")
        self.pooled = LanguageFit(0, {}, selection)
        for language, scores in samples.items():
            fits = _fit_subsets(scores, self.views, partial(_fit_subset_bias, scores, class_priors))
            self.languages[language] = LanguageFit(0, fits.fits, selection)

    def export_state(self) -> CalibrationState:
        priors = self.class_priors
        return {
            "class_priors": {"source": priors.source, "shares": priors.shares.tolist()} if priors else None,
            "pooled": self.pooled.export_state(),
            "languages": {language: fit.export_state() for language, fit in self.languages.items()},
        }

    def load_state(self, state: CalibrationState) -> None:
        if priors := state.get("class_priors"):
            require_valid(priors["source"] in get_args(PriorSource), "source", priors["source"])
            shares = read_numbers(priors["shares"], "shares", self.class_count, 0)
            self.class_priors = ClassPriors(shares, priors["source"])
        self.pooled = LanguageFit.from_state(state["pooled"], self.views, self.class_count)
        self.languages = {
            language: LanguageFit.from_state(entry, self.views, self.class_count)
            for language, entry in state["languages"].items()
        }


def get_calibrated_method(methods: Mapping[str, BaseMethod]) -> CalibratedMethod:
    return cast(CalibratedMethod, methods[CALIBRATED_METHOD])


@dataclass(frozen=True)
class SubsetFits:
    """The calibrated fits of one sample, by subset of its views. `combine_views` adds a missing fit."""

    scores: ViewLogProbabilities
    views: ViewSubset
    fits: dict[ViewSubset, CalibrationFit]
    fit_subset: FitSubset

    def combine_views(self, subset: ViewSubset) -> np.ndarray:
        if subset not in self.fits:
            self.fits[subset] = self.fit_subset(subset)
        return compute_calibrated_probabilities(self.scores, self.fits, subset)


def _fit_subsets(scores: ViewLogProbabilities, views: ViewSubset, fit_subset: FitSubset) -> SubsetFits:
    present_views = tuple(
        view for view in views if view == ORIGINAL or scores.present_mask[scores.get_view_indices([view])].any()
    )
    # Examples with missing views use these fits, so the set must not depend on the cost-based order of the views.
    view_count = len(present_views)
    subset_sizes = range(1, view_count + 1) if view_count <= MAX_EXHAUSTIVE_VIEWS else (1, view_count - 1, view_count)
    fits = {
        subset: fit_subset(subset)
        for subset_size in subset_sizes
        for subset in combinations(present_views, subset_size)
    }
    return SubsetFits(scores, present_views, fits, fit_subset)


def _get_target_shares(data: FittingData) -> np.ndarray | None:
    return None if data.options.priors.use_sample else data.class_priors.shares


def _fit_pooled_subset(data: FittingData, subset: ViewSubset) -> CalibrationFit:
    prior = replace(CalibrationFit.create_mean(len(subset), len(data.prior_bias)), bias=data.prior_bias)
    scores = data.pooled.scores.select_views(subset)
    return fit_calibrated(scores, data.pooled.labels, prior, POOLED_PRIOR, _get_target_shares(data))


def _fit_language_subset(
    data: FittingData, sample: LabelledScores, fit_pooled_subset: FitSubset, subset: ViewSubset
) -> CalibrationFit:
    scores = sample.scores.select_views(subset)
    return fit_calibrated(scores, sample.labels, fit_pooled_subset(subset), LANGUAGE_PRIOR, _get_target_shares(data))


def _fit_subset_bias(scores: ViewLogProbabilities, class_priors: np.ndarray, subset: ViewSubset) -> CalibrationFit:
    return fit_bias(scores.select_views(subset), class_priors)
