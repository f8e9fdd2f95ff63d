"""The names of the built-in methods, and the keys of the auxiliary results that comparisons need."""

from dataclasses import dataclass

MEAN_METHOD = "mean"
NELDER_MEAD = "nelder-mead"
BEST_VIEW = "best-view"
CALIBRATED_METHOD = "calibrated"
SELECTED_METHOD = "selected"
ADAPTIVE_METHOD = "adaptive"  # the calibrated method with early exit


@dataclass(frozen=True)
class SingleViewKey:
    """The calibrated method on `view` only."""

    view: str


@dataclass(frozen=True)
class ExcludedViewKey:
    """The calibrated method on all views except `view`."""

    view: str


@dataclass(frozen=True)
class ReplayKey:
    """The early-exit policy for `tolerance`, replayed on stored scores."""

    tolerance: float


AuxiliaryKey = SingleViewKey | ExcludedViewKey | ReplayKey
ResultKey = str | AuxiliaryKey  # a string is a column of the results table: a view or a method
