"""Each method's value of the run's metric, by language and on average, with paired intervals."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from xnli_tta.aggregate.methods import MethodPredictions
from xnli_tta.aggregate.names import (
    ADAPTIVE_METHOD,
    BEST_VIEW,
    CALIBRATED_METHOD,
    SELECTED_METHOD,
    ReplayKey,
    ResultKey,
    SingleViewKey,
)
from xnli_tta.aggregate.registry import BUILTIN_METHODS, UNCALIBRATED_METHODS
from xnli_tta.aggregate.scores import ORIGINAL
from xnli_tta.data.languages import UNKNOWN_LANGUAGE
from xnli_tta.evaluation.bootstrap import MIN_GROUP_COUNT, Bootstrap, compute_interval
from xnli_tta.evaluation.schema import Gain, Interval, SkippingLoss

SUFFICIENT_ROW_COUNT = 100  # a language with this many rows is averaged regardless of MIN_RELATIVE_ROW_COUNT
MIN_RELATIVE_ROW_COUNT = 0.25  # as a share of the languages' mean row count


@dataclass(frozen=True)
class StrongestViewKey:
    """In each language, the calibrated single view with the highest metric on the test rows."""


EstimateKey = ResultKey | StrongestViewKey


@dataclass(frozen=True)
class Estimates:
    values: dict[EstimateKey, float]  # for the methods that have a prediction for every labelled row
    samples: dict[EstimateKey, np.ndarray]  # bootstrap resamples of `values`; empty with under MIN_GROUP_COUNT groups
    effective_group_count: float

    def compute_intervals(self, methods: Sequence[str]) -> dict[str, Interval]:
        if not self.samples:
            return {}
        return {method: compute_interval(self.samples[method], self.effective_group_count) for method in methods}

    def compare_methods(self, method: EstimateKey, baseline: EstimateKey) -> Gain | None:
        """Return the gain of `method` over `baseline` and its interval, or None if either has no value."""
        if method not in self.values or baseline not in self.values:
            return None
        interval = None
        if self.samples:
            differences = self.samples[method] - self.samples[baseline]
            interval = compute_interval(differences, self.effective_group_count, minimum=-1)
        return {"gain": self.values[method] - self.values[baseline], "interval": interval}

    def compare_with_best_view(self) -> Gain | None:
        """Return the gain of `calibrated` over `best-view`, with an interval that is valid for the true best view.

        With few labels `best-view` may select a worse view, so the lower bound also covers StrongestViewKey.
        """
        gain = self.compare_methods(CALIBRATED_METHOD, BEST_VIEW)
        strongest_view_gain = self.compare_methods(CALIBRATED_METHOD, StrongestViewKey())
        if gain and gain["interval"] and strongest_view_gain and strongest_view_gain["interval"]:
            gain["interval"][0] = min(gain["interval"][0], strongest_view_gain["interval"][0])
        return gain

    def split_gain(self, method: str) -> tuple[Gain | None, Gain | None]:
        """Split the gain of `method` over the original into a calibration gain and a translation gain.

        Both are None for a user-defined method, whose calibration is unknown.
        """
        if method in UNCALIBRATED_METHODS:
            return None, self.compare_methods(method, ORIGINAL)
        if method not in (*BUILTIN_METHODS, ADAPTIVE_METHOD):
            return None, None
        calibrated_original = SingleViewKey(ORIGINAL)
        return self.compare_methods(calibrated_original, ORIGINAL), self.compare_methods(method, calibrated_original)

    def measure_skipping_loss(self, tolerance: float) -> dict[str, SkippingLoss]:
        """Return the losses of `selected` and of the replayed `adaptive` against `calibrated`."""
        keys: dict[str, ResultKey] = {SELECTED_METHOD: SELECTED_METHOD, ADAPTIVE_METHOD: ReplayKey(tolerance)}
        losses: dict[str, SkippingLoss] = {}
        for method, key in keys.items():
            if gain := self.compare_methods(CALIBRATED_METHOD, key):
                losses[method] = {"loss": gain["gain"], "interval": gain["interval"]}
        return losses


@dataclass(frozen=True)
class Evaluation:
    language_rows: dict[str, np.ndarray]  # the labelled row indices, for the languages with labelled rows
    languages: dict[str, Estimates]
    averaged_languages: list[str]
    average: Estimates


def evaluate_predictions(predictions: MethodPredictions, seed: int, detected_languages: bool) -> Evaluation:
    """Estimate `predictions.metric`. `detected_languages` is True if the test data had no language column."""
    test_split = predictions.test
    labelled_rows = {
        language: indices[test_split.labels[indices] >= 0]
        for language, indices in test_split.group_by_language().items()
    }
    language_rows = {language: indices for language, indices in labelled_rows.items() if len(indices)}
    bootstrap = Bootstrap(test_split.examples["group"], test_split.labels, predictions.metric, seed)
    language_estimates = {
        language: _estimate_language(predictions, bootstrap, indices) for language, indices in language_rows.items()
    }

    row_counts = {language: len(indices) for language, indices in language_rows.items()}
    if detected_languages:  # a rare detected language is probably a misdetection
        reliable_languages = [
            language
            for language, estimates in language_estimates.items()
            if estimates.samples and language != UNKNOWN_LANGUAGE
        ]
        row_counts = {language: row_counts[language] for language in reliable_languages} or row_counts
    min_row_count = min(SUFFICIENT_ROW_COUNT, MIN_RELATIVE_ROW_COUNT * sum(row_counts.values()) / len(row_counts))
    averaged_languages = [language for language, row_count in row_counts.items() if row_count >= min_row_count]
    group_count = bootstrap.count_effective_groups([language_rows[language] for language in averaged_languages])
    average = _average_estimates([language_estimates[language] for language in averaged_languages], group_count)
    return Evaluation(language_rows, language_estimates, averaged_languages, average)


def _estimate_language(predictions: MethodPredictions, bootstrap: Bootstrap, row_indices: np.ndarray) -> Estimates:
    complete_predictions: dict[EstimateKey, np.ndarray] = {
        key: class_indices for key, class_indices in predictions.by_key.items() if class_indices[row_indices].min() >= 0
    }
    values = {
        key: bootstrap.compute_metric(row_indices, class_indices) for key, class_indices in complete_predictions.items()
    }
    if single_view_keys := [key for key in values if isinstance(key, SingleViewKey)]:
        strongest_key = max(single_view_keys, key=values.__getitem__)
        values[StrongestViewKey()] = values[strongest_key]
        complete_predictions[StrongestViewKey()] = complete_predictions[strongest_key]
    samples = {}
    group_count = bootstrap.count_groups(row_indices)
    if group_count >= MIN_GROUP_COUNT:
        for key, class_indices in complete_predictions.items():
            samples[key] = bootstrap.resample_metric(row_indices, class_indices, group_count)
    return Estimates(values, samples, bootstrap.count_effective_groups([row_indices]))


def _average_estimates(language_estimates: Sequence[Estimates], effective_group_count: float) -> Estimates:
    keys = [
        key for key in language_estimates[0].values if all(key in estimates.values for estimates in language_estimates)
    ]
    values = {
        key: sum(estimates.values[key] for estimates in language_estimates) / len(language_estimates) for key in keys
    }
    samples = {}
    if all(estimates.samples for estimates in language_estimates):
        samples = {key: np.mean([estimates.samples[key] for estimates in language_estimates], axis=0) for key in keys}
    return Estimates(values, samples, effective_group_count)
