"""The logit margin below which a reduced-precision prediction is rescored."""

import numpy as np
import torch

from xnli_tta.tasks.single_label import SINGLE_LABEL_TASK

# Calibration only increases these thresholds, so lower margins are rescored regardless of the calibration sample.
MIN_MARGIN_THRESHOLDS = {torch.float16: 0.015, torch.bfloat16: 0.06, torch.int8: 0.06}
MAX_CHANGED_SHARE = 0.0005  # the expected share of predictions that may differ from float32's


def is_confident(logits: np.ndarray, margin_threshold: float) -> np.ndarray:
    margins = SINGLE_LABEL_TASK.compute_confidence(np.nan_to_num(logits))
    return np.isfinite(logits).all(axis=1) & (margins >= margin_threshold)


def estimate_margin_threshold(actual_logits: np.ndarray, expected_logits: np.ndarray, min_threshold: float) -> float:
    """Return the threshold, at least `min_threshold`, at which the expected changed share is `MAX_CHANGED_SHARE`.

    A sample has too few changed predictions to count, so their share is estimated from its errors and its margins: an
    error changes a prediction if it has the wrong sign and exceeds the margin, and small margins are uniformly
    distributed. The threshold also covers every change observed in the sample.
    """
    errors = np.abs(
        np.diff(np.take_along_axis(actual_logits - expected_logits, np.argsort(expected_logits)[:, -2:], axis=1))
    )
    if not np.isfinite(errors).all():
        return np.inf
    density = 0.25 / max(min_threshold, np.quantile(SINGLE_LABEL_TASK.compute_confidence(expected_logits), 0.25))
    candidate_thresholds = min_threshold + np.linspace(0, float(errors.max()), 200)
    changed_shares = density / 2 * np.maximum(errors - candidate_thresholds, 0).mean(axis=0)
    estimated_threshold = candidate_thresholds[np.argmax(changed_shares <= MAX_CHANGED_SHARE)]
    changed_mask = SINGLE_LABEL_TASK.decode_predictions(actual_logits) != SINGLE_LABEL_TASK.decode_predictions(
        expected_logits
    )
    observed_threshold = np.nextafter(
        SINGLE_LABEL_TASK.compute_confidence(actual_logits)[changed_mask].max(initial=0), np.inf
    )
    return max(float(estimated_threshold), float(observed_threshold))
