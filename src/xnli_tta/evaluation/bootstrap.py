"""Intervals for a metric, by Bayesian bootstrap over groups."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
lazy from scipy.sparse import csr_array

from xnli_tta.data.groups import draw_group_ranks, get_unique_values
from xnli_tta.options import Metric
from xnli_tta.tasks.single_label import SINGLE_LABEL_TASK, count_class_outcomes

RESAMPLE_COUNT = 2000
MIN_GROUP_COUNT = 20  # with fewer groups, no interval is reported
MAX_UNIT_COUNT = 2048  # additional groups share resampling units, which bounds time and memory


class Bootstrap:
    """Resampling weights that depend only on the groups and the seed.

    A group has one weight for all languages and methods, so differences and averages are paired.
    """

    def __init__(self, groups: pd.Series, labels: np.ndarray, metric: Metric, seed: int) -> None:
        group_hashes = draw_group_ranks(groups, 0)  # uses less memory than the group names
        self.group_indices = np.searchsorted(get_unique_values(group_hashes), group_hashes).astype(np.int32)
        self.labels = labels
        self.metric = metric
        unit_count = min(MAX_UNIT_COUNT, int(self.group_indices.max()) + 1)
        self.unit_weights = np.random.default_rng(seed).standard_exponential((unit_count, RESAMPLE_COUNT), np.float32)

    def count_groups(self, row_indices: np.ndarray) -> int:
        return len(get_unique_values(self.group_indices[row_indices]))

    def count_effective_groups(self, language_rows: Sequence[np.ndarray]) -> float:
        """Return Kish's effective number of groups for the metric's mean over the languages."""
        group_shares = np.zeros(self.group_indices.max() + 1)
        for row_indices in language_rows:
            labels = self.labels[row_indices]
            row_weights = 1 / np.bincount(labels)[labels] if self.metric == "f1" else None
            shares = np.bincount(self.group_indices[row_indices], row_weights, len(group_shares))
            group_shares += shares / shares.sum()
        return float(group_shares.sum() ** 2 / (group_shares @ group_shares))

    def compute_metric(self, row_indices: np.ndarray, predictions: np.ndarray) -> float:
        return SINGLE_LABEL_TASK.compute_metrics(self.labels[row_indices], predictions[row_indices])[self.metric]

    def resample_metric(self, row_indices: np.ndarray, predictions: np.ndarray, group_count: int) -> np.ndarray:
        """Return RESAMPLE_COUNT values of the metric on `row_indices`, which contain `group_count` groups."""
        estimate = self.compute_metric(row_indices, predictions)
        labels = self.labels[row_indices]
        predictions = predictions[row_indices]
        unit_indices = self.group_indices[row_indices] % MAX_UNIT_COUNT
        correct_mask = labels == predictions
        if self.metric == "accuracy":
            correct_counts = np.bincount(unit_indices[correct_mask], minlength=len(self.unit_weights))
            row_counts = np.bincount(unit_indices, minlength=len(self.unit_weights))
            correct_sums, row_sums = np.array([correct_counts, row_counts], dtype=np.float32) @ self.unit_weights
            samples = correct_sums / np.maximum(row_sums, 1e-12)
        else:
            samples = self._resample_macro_f1(labels, predictions, unit_indices)
        # Recentre on the estimate, and remove the Dirichlet weights' variance factor of (n - 1) / (n + 1).
        scale = np.sqrt((group_count + 1) / max(group_count - 1, 1))
        return estimate + scale * (samples - samples.mean(dtype=float))

    def _resample_macro_f1(self, labels: np.ndarray, predictions: np.ndarray, unit_indices: np.ndarray) -> np.ndarray:
        """Return the macro-F1 resamples up to an additive constant."""
        true_positives, class_sizes = count_class_outcomes(labels, predictions)
        classes = np.flatnonzero(class_sizes)
        correct_mask = labels == predictions
        class_count = len(class_sizes)
        resampled_positives = self._sum_by_class(labels[correct_mask], unit_indices[correct_mask], class_count)[classes]
        resampled_sizes = self._sum_by_class(np.append(labels, predictions), np.tile(unit_indices, 2), class_count)
        resampled_sizes = resampled_sizes[classes]
        resampled_scores = 2 * resampled_positives / np.maximum(resampled_sizes, 1e-12)
        # The resampled F1 of a class with n rows has (n - 1) / (n + 1) of its true variance, so rescale it.
        # With n near 1 that variance is 0, so the class also contributes its distance from the mean F1.
        row_counts = np.maximum(class_sizes[classes] / 2, 1)
        scales = np.sqrt((row_counts + 1) / np.maximum(row_counts - 1, 1))
        class_scores = 2 * true_positives[classes] / class_sizes[classes]
        distances = (class_scores - class_scores.mean()) / np.sqrt(row_counts) / class_sizes[classes]
        return (scales @ resampled_scores + distances @ resampled_sizes) / len(classes)

    def _sum_by_class(self, classes: np.ndarray, unit_indices: np.ndarray, class_count: int) -> np.ndarray:
        """Return each class's weighted row count, as [classes, resamples]."""
        shape = (class_count, len(self.unit_weights))
        return (
            csr_array((np.ones(len(unit_indices), dtype=np.float32), (classes, unit_indices)), shape)
            @ self.unit_weights
        )


def compute_interval(samples: np.ndarray, effective_group_count: float, minimum: float = 0.0) -> list[float]:
    """Return the 95% interval of a statistic whose range is `minimum` to 1.

    Each bound adds one pseudo-group at its end of the range. For a proportion this is the Clopper-Pearson interval,
    and for a paired difference it agrees with the exact sign test. A percentile bootstrap undercovers on few rows.
    """
    quantiles = (np.arange(len(samples)) + 0.5) / len(samples)
    pseudo_shares = 1 - quantiles ** (1 / effective_group_count)  # Beta(1, effective_group_count)
    lower_bound = np.quantile(samples + pseudo_shares * (minimum - samples), 0.025)
    upper_bound = np.quantile(samples + pseudo_shares * (1 - samples), 0.975)
    return [max(minimum, float(min(lower_bound, samples.mean()))), min(1.0, float(max(upper_bound, samples.mean())))]
