"""The probabilities and view requests of every reported method, for one batch of one language."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from xnli_tta.aggregate.aggregator import Aggregator
from xnli_tta.aggregate.calibrated import CalibrationFit, compute_calibrated_probabilities
from xnli_tta.aggregate.costs import ViewCosts
from xnli_tta.aggregate.names import ADAPTIVE_METHOD, ExcludedViewKey, ReplayKey, ResultKey, SingleViewKey
from xnli_tta.aggregate.nelder_mead import get_paper_subsets
from xnli_tta.aggregate.scores import ORIGINAL, ViewLogProbabilities, ViewSubset
from xnli_tta.aggregate.selection import EarlyExitPolicy
from xnli_tta.tasks.single_label import SINGLE_LABEL_TASK

CALIBRATION_BIN_COUNT = 15  # of confidence, for the calibration error

# Views in scoring order, each with its example count. Those examples are a subset of the previous view's.
ViewRequests = list[tuple[str, int]]


class MethodOutput(NamedTuple):
    key: ResultKey
    views: ViewSubset  # the views that the method's fit or prediction may read
    probabilities: np.ndarray  # [classes, examples]; all zero for an example whose view was skipped
    requests: ViewRequests


@dataclass
class MethodStatistics:
    """Sums over one language's examples for one method."""

    cost: float = 0.0
    request_counts: Counter[str] = field(default_factory=Counter)  # examples by view
    log_loss: float = 0.0
    log_loss_row_count: int = 0  # rows whose label is one of the model's classes
    overconfidence: np.ndarray = field(default_factory=lambda: np.zeros(CALIBRATION_BIN_COUNT))

    def add_probabilities(self, probabilities: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """Update the log-loss and the calibration error. Return the predictions, -1 where the view was skipped."""
        predictions = SINGLE_LABEL_TASK.decode_predictions(probabilities, axis=0)
        confidence = probabilities.max(axis=0)
        labelled_rows = np.flatnonzero(labels >= 0)
        scorable_rows = labelled_rows[labels[labelled_rows] < len(probabilities)]
        label_probabilities = probabilities[labels[scorable_rows], scorable_rows]
        self.log_loss -= float(np.log(np.maximum(label_probabilities, 1e-12)).sum(dtype=float))
        self.log_loss_row_count += len(scorable_rows)
        bins = (confidence[labelled_rows] * CALIBRATION_BIN_COUNT).astype(int).clip(0, CALIBRATION_BIN_COUNT - 1)
        overconfidence = confidence - (predictions == labels)
        self.overconfidence += np.bincount(bins, overconfidence[labelled_rows], CALIBRATION_BIN_COUNT)
        return np.where(confidence > 0, predictions, -1)

    def add_requests(self, requests: ViewRequests, costs: ViewCosts, row_count: int) -> None:
        available_requests = [(view, count) for view, count in requests if costs.is_view_available(view)]
        scored_views = []
        previous_cost = 0.0
        for view, request_count in available_requests or [(ORIGINAL, row_count)]:
            scored_views.append(view)
            cost = costs.compute_cost(scored_views)
            self.cost += request_count * (cost - previous_cost)
            self.request_counts[view] += request_count
            previous_cost = cost


def run_methods(
    aggregator: Aggregator, language: str, scores: ViewLogProbabilities, costs: ViewCosts, adaptive: bool
) -> Iterator[MethodOutput]:
    """Yield the table's columns in order, and then the auxiliary results."""
    for view, log_probabilities, present_mask in zip(
        scores.views, scores.log_probabilities, scores.present_mask, strict=True
    ):
        fallback = -np.inf if adaptive and costs.is_view_available(view) else scores.log_probabilities[0]
        probabilities = np.exp(np.where(present_mask, log_probabilities, fallback))
        yield MethodOutput(view, (view,), probabilities, _request_all_rows(scores, (view,)))
    if adaptive:
        yield _replay_language_policy(ADAPTIVE_METHOD, aggregator, language, scores)
        if scores.present_mask[0].all():
            yield _calibrate_views(SingleViewKey(ORIGINAL), aggregator, language, scores, (ORIGINAL,))
        return
    yield from _run_uncalibrated_methods(aggregator, language, scores)
    yield from _run_calibrated_methods(aggregator, language, scores)
    yield from _run_auxiliary_methods(aggregator, language, scores)


def replay_policy(
    policy: EarlyExitPolicy,
    scores: ViewLogProbabilities,
    fits: Mapping[ViewSubset, CalibrationFit],
    views: ViewSubset,
) -> tuple[np.ndarray, ViewRequests]:
    """Return the probabilities from only the scores that `policy` requests, and its requests."""
    request_masks = dict(policy.iterate_rounds(scores, fits))
    requested_mask = np.array([request_masks.get(view, np.zeros(len(scores), dtype=bool)) for view in scores.views])
    requested_scores = replace(scores, present_mask=scores.present_mask & requested_mask)
    probabilities = compute_calibrated_probabilities(requested_scores, fits, views)
    return probabilities, [(view, int(row_mask.sum())) for view, row_mask in request_masks.items()]


def _run_uncalibrated_methods(
    aggregator: Aggregator, language: str, scores: ViewLogProbabilities
) -> Iterator[MethodOutput]:
    for suffix, subset in get_paper_subsets(scores.views).items():
        for name, method in aggregator.methods.items():
            if not method.is_calibrated and method.supports_views(language, subset):
                probabilities = method.combine_views(scores, language, subset)
                yield MethodOutput(name + suffix, subset, probabilities, _request_all_rows(scores, subset))


def _run_calibrated_methods(
    aggregator: Aggregator, language: str, scores: ViewLogProbabilities
) -> Iterator[MethodOutput]:
    for name, method in aggregator.methods.items():
        is_redundant = method.selects_views and len(aggregator.views) == 1 and name != aggregator.method
        if method.is_calibrated and not is_redundant:
            requests = _request_all_rows(scores, method.get_required_views(language))
            yield MethodOutput(name, aggregator.views, method.predict_probabilities(scores, language), requests)


def _run_auxiliary_methods(
    aggregator: Aggregator, language: str, scores: ViewLogProbabilities
) -> Iterator[MethodOutput]:
    views = aggregator.views
    for view in views:
        yield _calibrate_views(SingleViewKey(view), aggregator, language, scores, (view,))
        if remaining_views := tuple(name for name in views if name != view):
            yield _calibrate_views(ExcludedViewKey(view), aggregator, language, scores, remaining_views)
    if len(views) > 1:
        for index, policy in enumerate(aggregator.get_language_fit(language).selection.policies):
            yield _replay_language_policy(ReplayKey(float(policy.tolerance)), aggregator, language, scores, index)


def _calibrate_views(
    key: ResultKey, aggregator: Aggregator, language: str, scores: ViewLogProbabilities, views: ViewSubset
) -> MethodOutput:
    probabilities = aggregator.calibration.combine_views(scores, language, views)
    return MethodOutput(key, views, probabilities, _request_all_rows(scores, views))


def _replay_language_policy(
    key: ResultKey, aggregator: Aggregator, language: str, scores: ViewLogProbabilities, policy_index: int = 0
) -> MethodOutput:
    fit = aggregator.get_language_fit(language)
    probabilities, requests = replay_policy(fit.selection.policies[policy_index], scores, fit.fits, aggregator.views)
    return MethodOutput(key, aggregator.views, probabilities, requests)


def _request_all_rows(scores: ViewLogProbabilities, views: ViewSubset) -> ViewRequests:
    return [(view, len(scores)) for view in views if view in scores.views]
