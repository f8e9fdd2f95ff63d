"""Cost-based view selection: a fixed subset for each language, and a confidence-based early exit."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from xnli_tta.aggregate.calibrated import CalibrationFit, compute_calibrated_probabilities
from xnli_tta.aggregate.costs import ViewCosts
from xnli_tta.aggregate.scores import ORIGINAL, ViewLogProbabilities, ViewSubset
from xnli_tta.aggregate.tolerance import LossEstimator
from xnli_tta.tasks.single_label import SINGLE_LABEL_TASK

THRESHOLD_STEP_COUNT = 200  # intervals of the threshold grid between 0 and 1
NO_EXIT_THRESHOLD = 2.0  # a threshold that no margin reaches


@dataclass(frozen=True)
class EarlyExitPolicy:
    """Score the views in order, and exit once the margin between the top two probabilities reaches `threshold`."""

    tolerance: float
    order: ViewSubset
    threshold: float

    def iterate_rounds(
        self, scores: ViewLogProbabilities, fits: Mapping[ViewSubset, CalibrationFit]
    ) -> Iterator[tuple[str, np.ndarray]]:
        """Yield each view with a mask of the examples that request it. The caller may then add it to `scores`."""
        pending_mask = np.ones(len(scores), dtype=bool)
        order = tuple(view for view in self.order if view in scores.views)
        for view_count, view in enumerate(order, start=1):
            yield view, pending_mask.copy()
            scored_views = order[:view_count]
            scored_mask = pending_mask & scores.present_mask[scores.get_view_indices(scored_views)].any(axis=0)
            if view_count == len(order):
                pending_mask &= ~scored_mask
            elif self.threshold < NO_EXIT_THRESHOLD and scored_mask.any():
                probabilities = compute_calibrated_probabilities(scores.select_rows(scored_mask), fits, scored_views)
                pending_mask[scored_mask] = SINGLE_LABEL_TASK.compute_confidence(probabilities, axis=0) < self.threshold
        if ORIGINAL not in order:  # for examples whose every translation failed
            yield ORIGINAL, pending_mask


@dataclass(frozen=True)
class ViewSelection:
    best_view: str
    selected: ViewSubset  # the cheapest views whose loss is within the first policy's tolerance
    policies: tuple[EarlyExitPolicy, ...]

    @classmethod
    def select_all_views(cls, views: ViewSubset, tolerances: Sequence[float]) -> ViewSelection:
        policies = tuple(EarlyExitPolicy(tolerance, views, NO_EXIT_THRESHOLD) for tolerance in tolerances)
        return cls(ORIGINAL, views, policies)


class SubsetOutcome(NamedTuple):
    log_loss: float
    loss_moments: np.ndarray  # [2, criteria, estimates, examples]
    margins: np.ndarray  # [examples]


class Candidate(NamedTuple):
    order: ViewSubset
    loss_bounds: np.ndarray  # in points, by threshold index; the last index is NO_EXIT_THRESHOLD
    costs: np.ndarray  # by threshold index


CombineViews = Callable[[ViewSubset], np.ndarray]  # returns the calibrated probabilities [classes, examples]


def compute_log_loss(probabilities: np.ndarray, labels: np.ndarray, class_priors: np.ndarray) -> float:
    """Return the log-loss on rows reweighted to `class_priors`."""
    row_weights = class_priors[labels] / np.bincount(labels)[labels]
    return -float(np.average(np.log(probabilities[labels, np.arange(len(labels))] + 1e-9), weights=row_weights))


def choose_best_view(
    views: ViewSubset, combine_views: CombineViews, labels: np.ndarray, class_priors: np.ndarray
) -> str:
    if not len(labels):
        return ORIGINAL
    return min(views, key=lambda view: compute_log_loss(combine_views((view,)), labels, class_priors))


def choose_views(
    views: ViewSubset,
    combine_views: CombineViews,
    estimator: LossEstimator,
    class_priors: np.ndarray,
    costs: ViewCosts,
    tolerances: Sequence[float],
) -> ViewSelection:
    """Return the cheapest views and policies whose loss bound is within each of `tolerances`, which are in points."""
    evaluate_subset = cache(partial(_evaluate_subset, views, combine_views, estimator, class_priors))
    get_log_loss = partial(_get_subset_log_loss, evaluate_subset, class_priors)
    greedy_order = _order_views(views, get_log_loss, costs)
    best_view = min(views, key=lambda view: get_log_loss((view,)))
    candidates: list[Candidate] = []
    for first_view in dict.fromkeys([greedy_order[0], ORIGINAL, best_view]):
        order = (first_view, *(view for view in greedy_order if view != first_view))
        outcomes = [evaluate_subset(frozenset(order[:prefix_length])) for prefix_length in range(1, len(order) + 1)]
        candidates += _sweep_thresholds(order, outcomes, estimator, costs)
    valid_orders = [candidate.order for candidate in candidates if candidate.loss_bounds[-1] <= tolerances[0]]
    selected_views = min(valid_orders, key=costs.compute_cost)
    policies = tuple(_choose_policy(candidates, tolerance) for tolerance in tolerances)
    return ViewSelection(best_view, tuple(view for view in views if view in selected_views), policies)


def _evaluate_subset(
    views: ViewSubset,
    combine_views: CombineViews,
    estimator: LossEstimator,
    class_priors: np.ndarray,
    subset: frozenset[str],
) -> SubsetOutcome:
    probabilities = combine_views(tuple(view for view in views if view in subset))
    predictions = SINGLE_LABEL_TASK.decode_predictions(probabilities, axis=0)
    return SubsetOutcome(
        compute_log_loss(probabilities, estimator.labels, class_priors),
        estimator.compute_loss_moments(predictions),
        SINGLE_LABEL_TASK.compute_confidence(probabilities, axis=0),
    )


def _get_subset_log_loss(
    evaluate_subset: Callable[[frozenset[str]], SubsetOutcome], class_priors: np.ndarray, subset: ViewSubset
) -> float:
    """Return the log-loss of `subset`, or the entropy of `class_priors` if `subset` is empty."""
    if not subset:
        return -float(class_priors @ np.log(class_priors))
    return evaluate_subset(frozenset(subset)).log_loss


def _order_views(views: ViewSubset, get_log_loss: Callable[[ViewSubset], float], costs: ViewCosts) -> ViewSubset:
    """Order the views greedily by their decrease in log-loss per unit of cost."""
    order: ViewSubset = ()
    while len(order) < len(views):
        base_cost = costs.compute_cost(order) if order else 0.0
        gains = {}
        for view in views:
            if view not in order:
                added_cost = max(1e-9, costs.compute_cost((*order, view)) - base_cost)
                gains[view] = (get_log_loss(order) - get_log_loss((*order, view))) / added_cost
        order += (max(gains, key=gains.__getitem__),)
    return order


def _sweep_thresholds(
    order: ViewSubset, outcomes: Sequence[SubsetOutcome], estimator: LossEstimator, costs: ViewCosts
) -> Iterator[Candidate]:
    """Yield a candidate for each prefix of `order`. `outcomes` contains one entry per prefix."""
    moment_sums = np.zeros((*outcomes[0].loss_moments.shape[:-1], THRESHOLD_STEP_COUNT + 2))
    mean_costs = np.zeros(THRESHOLD_STEP_COUNT + 2)
    previous_moments = np.zeros_like(outcomes[0].loss_moments)
    previous_cost = 0.0
    entry_indices = np.zeros(len(estimator.labels), dtype=int)  # the lowest threshold at which a row needs this view
    for prefix_length, outcome in enumerate(outcomes, start=1):
        cost = costs.compute_cost(order[:prefix_length])
        moment_sums = moment_sums + _sum_by_threshold(outcome.loss_moments - previous_moments, entry_indices)
        requested_shares = _sum_by_threshold(np.ones(len(entry_indices)), entry_indices) / len(entry_indices)
        mean_costs = mean_costs + requested_shares * (cost - previous_cost)
        bounds = estimator.compute_bounds(moment_sums, len(order))
        if prefix_length == len(order):
            bounds[-1] = 0.0  # scoring all views for all rows is the reference, with zero loss
        # A threshold is valid only if every higher threshold is, which excludes local minima that are sampling noise.
        yield Candidate(order[:prefix_length], np.maximum.accumulate(bounds[::-1])[::-1], mean_costs)
        previous_moments = outcome.loss_moments
        previous_cost = cost
        entry_indices = np.maximum(
            entry_indices, (outcome.margins * THRESHOLD_STEP_COUNT).astype(int).clip(0, THRESHOLD_STEP_COUNT) + 1
        )


def _sum_by_threshold(values: np.ndarray, entry_indices: np.ndarray) -> np.ndarray:
    """Sum `values` [..., examples] over the rows whose entry index is at most each threshold index."""
    sums = [np.bincount(entry_indices, row, THRESHOLD_STEP_COUNT + 2) for row in values.reshape(-1, len(entry_indices))]
    return np.cumsum(sums, axis=1).reshape(*values.shape[:-1], THRESHOLD_STEP_COUNT + 2)


def _choose_policy(candidates: Sequence[Candidate], tolerance: float) -> EarlyExitPolicy:
    valid_choices = [
        (candidate, int(np.argmax(candidate.loss_bounds <= tolerance)))
        for candidate in candidates
        if candidate.loss_bounds[-1] <= tolerance
    ]
    candidate, index = min(valid_choices, key=lambda choice: choice[0].costs[choice[1]])
    return EarlyExitPolicy(
        tolerance, candidate.order, index / THRESHOLD_STEP_COUNT if index <= THRESHOLD_STEP_COUNT else NO_EXIT_THRESHOLD
    )
