"""Calibration: weights for each view's log-probabilities and for their log-mean, and a bias per class.

A Gaussian prior centred on the unweighted mean regularises the pooled fit of all languages, so a small sample cannot
degrade it. The prior of each language's fit is centred on the pooled fit.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress
from typing import NamedTuple

import numpy as np

from xnli_tta.aggregate.mean import compute_mean
from xnli_tta.aggregate.scores import ORIGINAL, ViewLogProbabilities, ViewSubset

MIN_FIT_ROWS = 30  # with fewer labelled rows, the prior is returned unchanged
MAX_NEWTON_STEPS = 30
MIN_NEWTON_GAIN = 0.5  # in log-likelihood over all rows; a lower predicted gain ends the iteration
MAX_DENSE_CLASSES = 100  # above this count, the Hessian's bias block is replaced by a diagonal upper bound


class PriorScale(NamedTuple):
    """A prior's standard deviations."""

    weight: float
    bias: float


class ObjectiveValue(NamedTuple):
    probabilities: np.ndarray  # [classes, examples]
    loss: float  # summed over the examples
    objective: float  # `loss` plus the prior's penalty


POOLED_PRIOR = PriorScale(0.25, 0.3)
LANGUAGE_PRIOR = PriorScale(0.1, 0.15)
BIAS_ONLY_PRIOR = PriorScale(1e-5, POOLED_PRIOR.bias)


@dataclass(frozen=True)
class CalibrationFit:
    weights: np.ndarray  # the log-mean's weight, then a weight per view if there are multiple views
    bias: np.ndarray  # [classes]
    loss: float = np.inf  # the mean over the fitting rows; infinite if it was not fitted

    @classmethod
    def create_mean(cls, view_count: int, class_count: int) -> CalibrationFit:
        weights = np.zeros(view_count + 1 if view_count > 1 else 1)
        weights[0] = 1
        return cls(weights, np.zeros(class_count))

    def compute_log_probabilities(self, features: np.ndarray) -> np.ndarray:
        logits = np.tensordot(self.weights.astype(np.float32), features, 1) + self.bias.astype(np.float32)[:, None]
        logits -= logits.max(axis=0)
        return logits - np.log(np.exp(logits).sum(axis=0))


def build_features(scores: ViewLogProbabilities) -> np.ndarray:
    """Return the features [weights, classes, examples] of examples that have every view."""
    log_probabilities = scores.log_probabilities
    if len(log_probabilities) == 1:
        return log_probabilities
    log_mean = np.log(np.exp(log_probabilities).mean(axis=0, keepdims=True))
    return np.concatenate([log_mean, log_probabilities])


def fit_calibrated(
    scores: ViewLogProbabilities,
    labels: np.ndarray,
    prior: CalibrationFit,
    prior_scale: PriorScale,
    class_priors: np.ndarray | None = None,
) -> CalibrationFit:
    """Minimise the log-loss over the examples that have every view, for `class_priors` or else the sample's shares.

    Adding log(sample share / prior) to the logits during the fit has the effect of reweighting the rows to the priors,
    without the variance of large weights. A class missing from `labels` is excluded, and keeps the bias of `prior`.
    """
    complete_mask = scores.present_mask.all(axis=0)
    if not complete_mask.all():
        scores = scores.select_rows(complete_mask)
        labels = labels[complete_mask]
    if len(labels) < MIN_FIT_ROWS:
        return prior
    classes = np.arange(len(prior.bias))
    offsets = np.zeros(len(classes))
    if class_priors is not None:
        classes, counts = np.unique(labels, return_counts=True)
        offsets = np.log(counts / len(labels) / class_priors[classes])
    features = build_features(replace(scores, log_probabilities=scores.log_probabilities[:, classes]))
    targets = (labels == classes[:, None]).astype(np.float32)
    fit = _minimize_log_loss(
        features, targets, CalibrationFit(prior.weights, prior.bias[classes] + offsets), prior_scale
    )
    bias = prior.bias.copy()
    bias[classes] = fit.bias - offsets
    return replace(fit, bias=bias)


def fit_bias(scores: ViewLogProbabilities, class_priors: np.ndarray) -> CalibrationFit:
    """Return the unweighted mean, with a bias that moves its average probabilities towards `class_priors`."""
    scores = scores.select_rows(scores.present_mask.all(axis=0))
    prior = CalibrationFit.create_mean(len(scores.views), len(class_priors))
    if len(scores) < MIN_FIT_ROWS:
        return prior
    targets = np.repeat(class_priors.astype(np.float32)[:, None], len(scores), axis=1)
    return replace(prior, bias=_minimize_log_loss(build_features(scores), targets, prior, BIAS_ONLY_PRIOR).bias)


def _minimize_log_loss(
    features: np.ndarray, targets: np.ndarray, prior: CalibrationFit, prior_scale: PriorScale
) -> CalibrationFit:
    """Run Newton's method on the log-loss of `targets` [classes, examples], with a Gaussian prior."""
    weight_count = len(prior.weights)
    prior_mean = np.concatenate([prior.weights, prior.bias])
    precisions = np.repeat(np.array(prior_scale) ** -2.0, [weight_count, len(prior.bias)])

    evaluate_point = partial(_evaluate_objective, features, targets, precisions, prior_mean)

    point = prior_mean
    current_value = evaluate_point(point)
    loss = current_value.loss
    for _ in range(MAX_NEWTON_STEPS):
        step, gain = _compute_newton_step(
            features, current_value.probabilities, targets, precisions, point - prior_mean
        )
        if gain < MIN_NEWTON_GAIN:
            point = point - step
            loss -= gain
            break
        candidate_value = evaluate_point(point - step)
        while candidate_value.objective > current_value.objective and np.abs(step).max() > 1e-6:
            step /= 2
            candidate_value = evaluate_point(point - step)
        point = point - step
        current_value = candidate_value
        loss = current_value.loss
    return CalibrationFit(point[:weight_count], point[weight_count:], float(loss / targets.shape[1]))


def _evaluate_objective(
    features: np.ndarray, targets: np.ndarray, precisions: np.ndarray, prior_mean: np.ndarray, point: np.ndarray
) -> ObjectiveValue:
    """Return the probabilities, loss and objective at `point`, which contains the weights and then the biases."""
    weight_count = len(features)
    log_probabilities = CalibrationFit(point[:weight_count], point[weight_count:]).compute_log_probabilities(features)
    loss = -float(np.vdot(log_probabilities, targets))
    return ObjectiveValue(np.exp(log_probabilities), loss, loss + precisions @ (point - prior_mean) ** 2 / 2)


def _compute_newton_step(
    features: np.ndarray, probabilities: np.ndarray, targets: np.ndarray, precisions: np.ndarray, deviations: np.ndarray
) -> tuple[np.ndarray, float]:
    """Return the step, for the weights and then the biases, and the decrease of the objective that it predicts."""
    weight_count = len(features)
    centred_features = features - np.einsum("wcn,cn->wn", features, probabilities)[:, None]
    weighted_features = centred_features * probabilities
    flat_features = centred_features.reshape(weight_count, -1)
    residuals = probabilities - targets
    gradient = np.append(flat_features @ residuals.ravel(), residuals.sum(axis=1)) + precisions * deviations

    weight_block = weighted_features.reshape(weight_count, -1) @ flat_features.T + np.diag(precisions[:weight_count])
    cross_block = weighted_features.sum(axis=2)  # [weights, classes]
    right_hand_sides = np.column_stack([cross_block.T, gradient[weight_count:]])
    if len(probabilities) <= MAX_DENSE_CLASSES:
        bias_block = np.diag(probabilities.sum(axis=1) + precisions[weight_count:]) - probabilities @ probabilities.T
        solutions = np.linalg.solve(bias_block, right_hand_sides)
    else:
        diagonal = 2 * (probabilities * (1 - probabilities)).sum(axis=1) + precisions[weight_count:]
        solutions = right_hand_sides / diagonal[:, None]
    # Eliminate the biases through the Schur complement.
    schur_complement = weight_block - cross_block @ solutions[:, :-1]
    weight_step = np.linalg.solve(schur_complement, gradient[:weight_count] - cross_block @ solutions[:, -1])
    bias_step = solutions[:, -1] - solutions[:, :-1] @ weight_step
    step = np.append(weight_step, bias_step - bias_step.mean())  # a common shift changes no probability
    return step, float(gradient @ step / 2)


def compute_calibrated_probabilities(
    scores: ViewLogProbabilities, fits: Mapping[ViewSubset, CalibrationFit], views: ViewSubset
) -> np.ndarray:
    """Return probabilities [classes, examples] from `views`. An example with none of them uses the original."""
    usable_mask = scores.present_mask & np.array([view in views for view in scores.views])[:, None]
    usable_mask[scores.views.index(ORIGINAL)] |= ~usable_mask.any(axis=0)
    probabilities = np.empty(scores.log_probabilities.shape[1:], dtype=np.float32)
    pending_mask = np.ones(len(scores), dtype=bool)
    while pending_mask.any():
        view_mask = usable_mask[:, pending_mask.argmax()]
        row_mask = (usable_mask == view_mask[:, None]).all(axis=0)
        present_views = tuple(compress(scores.views, view_mask))
        fitted_views = _choose_fitted_subset(fits, present_views)
        subset_scores = scores.select_views(fitted_views or present_views)
        if row_mask.all():
            return _apply_fit(subset_scores, fits.get(fitted_views))
        probabilities[:, row_mask] = _apply_fit(subset_scores.select_rows(row_mask), fits.get(fitted_views))
        pending_mask &= ~row_mask
    return probabilities


def _choose_fitted_subset(fits: Mapping[ViewSubset, CalibrationFit], views: ViewSubset) -> ViewSubset:
    """Return `views` if they have a fit, or else their subset of lowest loss. Return () if a view was never fitted."""
    if views in fits:
        return views
    if all((view,) in fits and np.isfinite(fits[view,].loss) for view in views):
        return min((subset for subset in fits if set(subset) <= set(views)), key=lambda subset: fits[subset].loss)
    return ()


def _apply_fit(scores: ViewLogProbabilities, fit: CalibrationFit | None) -> np.ndarray:
    if fit is None:
        return compute_mean(scores)
    return np.exp(fit.compute_log_probabilities(build_features(scores)))
