"""The interface of a task. A unit is the item that one score vector describes: an example or a source word."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
import pandas as pd

from xnli_tta.options import Metric


class Task(Protocol):
    """Arrays of logits or scores have their outputs on `axis`. Targets and predictions have their units on axis 0.

    Example i has the units from `unit_offsets[i]` to `unit_offsets[i + 1]`; None means one unit for each example.
    Sequence decoding and span metrics need those boundaries. A target is [units] for one class per unit, and
    [units, outputs] for multi-label. Fitted decoding parameters, such as per-tag thresholds, are instance fields.
    """

    name: str

    def encode_targets(self, labels: pd.Series, classes: Sequence[str]) -> np.ndarray:
        """Return each unit's target, negative where it has no label among `classes`."""

    def normalize_logits(self, logits: np.ndarray, axis: int = -1) -> np.ndarray:
        """Return log-probabilities, in the shape of `logits`."""

    def decode_predictions(
        self, scores: np.ndarray, axis: int = -1, unit_offsets: np.ndarray | None = None
    ) -> np.ndarray:
        """Return predictions in the form of `encode_targets`, from probabilities."""

    def compute_confidence(
        self, scores: np.ndarray, axis: int = -1, unit_offsets: np.ndarray | None = None
    ) -> np.ndarray:
        """Return each example's margin over the next best prediction, on the scale of `scores`."""

    def compute_metrics(
        self, targets: np.ndarray, predictions: np.ndarray, unit_offsets: np.ndarray | None = None
    ) -> dict[Metric, float]:
        """Return every metric of the task, on labelled units."""
