"""An upper bound on the metric loss from skipping views on new rows, estimated from one language's labelled rows."""

from dataclasses import dataclass

import numpy as np
lazy from scipy.optimize import isotonic_regression

from xnli_tta.options import Metric
from xnli_tta.tasks.single_label import SINGLE_LABEL_TASK, count_class_outcomes

# A row's correctness is estimated twice. The mean of its label and its posterior has the lower variance. The label
# alone stays unbiased if the model is miscalibrated. The constants were chosen on simulated scores and validation rows.
POSTERIOR_WEIGHTS = np.array([0.5, 0.0])
PSEUDO_VARIANCES = np.array([0.8, 0.0])  # in squared rows; covers changed predictions too rare to occur in the sample
MARGIN_STANDARD_ERRORS = 0.6  # in standard errors, for two views
MAX_UNOBSERVED_SHARE = 0.05


@dataclass(frozen=True)
class Criterion:
    """A metric under one set of class shares, linearised as a sum of per-row utilities."""

    posterior: np.ndarray  # [classes, examples]
    row_weights: np.ndarray  # [examples], with a mean of 1
    class_slopes: np.ndarray  # [classes]; the utility of a correct prediction of each class
    class_penalties: np.ndarray  # [classes]; the cost of any prediction of each class

    def compute_utilities(self, predictions: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """Return the utilities as [estimates, examples]."""
        posteriors = self.posterior[predictions, np.arange(len(labels))]
        correctness = np.outer(POSTERIOR_WEIGHTS, posteriors) + np.outer(1 - POSTERIOR_WEIGHTS, predictions == labels)
        return self.row_weights * (self.class_slopes[predictions] * correctness - self.class_penalties[predictions])


class LossEstimator:
    """Compares predictions with those of all views: in accuracy, and also in macro F1 if that is `metric`.

    The class shares of new rows are unknown, so each metric is bounded under the sample shares and `class_priors`.
    """

    def __init__(self, probabilities: np.ndarray, labels: np.ndarray, class_priors: np.ndarray, metric: Metric) -> None:
        self.labels = labels
        predictions = SINGLE_LABEL_TASK.decode_predictions(probabilities, axis=0)
        sample_shares = np.bincount(labels, minlength=len(class_priors)) / len(labels)
        self.is_identifiable = class_priors[sample_shares == 0].sum() <= MAX_UNOBSERVED_SHARE
        observed_priors = np.where(sample_shares > 0, class_priors, 0)
        self.criteria = []
        for shares in (sample_shares, observed_priors / observed_priors.sum()):
            posterior = (probabilities + np.float32(1e-20)) * (shares / class_priors).astype(np.float32)[:, None]
            posterior /= posterior.sum(axis=0)
            row_weights = shares[labels] / sample_shares[labels]
            self.criteria.append(Criterion(posterior, row_weights, np.ones(len(shares)), np.zeros(len(shares))))
            if metric == "f1":
                slopes, penalties = _linearize_macro_f1(labels, predictions, row_weights, len(shares))
                self.criteria.append(Criterion(posterior, row_weights, slopes, penalties))
        self.reference_utilities = self._compute_utilities(predictions)
        mean_square_scales = [
            np.mean((criterion.row_weights * criterion.class_slopes[labels]) ** 2) for criterion in self.criteria
        ]
        self.pseudo_variances = np.outer(mean_square_scales, PSEUDO_VARIANCES)

    def _compute_utilities(self, predictions: np.ndarray) -> np.ndarray:
        return np.array([criterion.compute_utilities(predictions, self.labels) for criterion in self.criteria])

    def compute_loss_moments(self, predictions: np.ndarray) -> np.ndarray:
        """Return each row's loss and squared loss, as [2, criteria, estimates, examples]."""
        losses = self.reference_utilities - self._compute_utilities(predictions)
        return np.array([losses, losses**2])

    def compute_bounds(self, moment_sums: np.ndarray, view_count: int) -> np.ndarray:
        """Return the bound in points by threshold, from sums over rows shaped [2, criteria, estimates, thresholds]."""
        if not self.is_identifiable:
            return np.full(moment_sums.shape[-1], np.inf)
        loss_sums, square_sums = np.maximum(moment_sums, 0)  # an observed gain from skipping counts as zero loss
        # The true loss decreases as the threshold increases, so a non-monotonic observed loss is noise.
        loss_sums = np.apply_along_axis(lambda sums: isotonic_regression(sums, increasing=False).x, -1, loss_sums)
        # More views produce more candidates, which increases the probability that a candidate is valid by chance.
        margins = np.sqrt(MARGIN_STANDARD_ERRORS**2 * (view_count - 1) * square_sums + self.pseudo_variances[..., None])
        return 100 * (loss_sums + margins).max(axis=(0, 1)) / len(self.labels)


def _linearize_macro_f1(
    labels: np.ndarray, predictions: np.ndarray, row_weights: np.ndarray, class_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the derivatives of macro F1, times the row count, by each class's true positives and predictions."""
    true_positives, f1_denominators = count_class_outcomes(labels, predictions, class_count, row_weights)
    scales = len(labels) / np.count_nonzero(f1_denominators) / np.maximum(f1_denominators, 1)
    return 2 * scales, scales * 2 * true_positives / np.maximum(f1_denominators, 1)
