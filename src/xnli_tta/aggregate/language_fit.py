"""The calibrated method's parameters for one language, and their serialisation in aggregator.json."""

from dataclasses import dataclass
from typing import TypedDict

import numpy as np

from xnli_tta.aggregate.calibrated import CalibrationFit
from xnli_tta.aggregate.scores import ViewSubset
from xnli_tta.aggregate.selection import EarlyExitPolicy, ViewSelection
from xnli_tta.aggregate.state import parse_names, read_numbers, require_valid


class SubsetFitState(TypedDict):
    views: ViewSubset
    weights: list[float]
    bias: list[float]
    loss: float | None


class PolicyState(TypedDict):
    tolerance: float
    order: ViewSubset
    threshold: float


class LanguageFitState(TypedDict):
    """A serialised `LanguageFit`. Fingerprints hash its representation, so its tuples must not become lists."""

    rows: int
    calibrated: list[SubsetFitState]
    best_view: str
    selected: ViewSubset
    policies: tuple[PolicyState, ...]


@dataclass(frozen=True)
class LanguageFit:
    """The fit of one language, or the pooled fit."""

    row_count: int
    fits: dict[ViewSubset, CalibrationFit]
    selection: ViewSelection

    def export_state(self) -> LanguageFitState:
        return {
            "rows": self.row_count,
            "calibrated": [_export_subset_fit(views, fit) for views, fit in self.fits.items()],
            "best_view": self.selection.best_view,
            "selected": self.selection.selected,
            "policies": tuple(map(_export_policy, self.selection.policies)),
        }

    @classmethod
    def from_state(cls, state: LanguageFitState, views: ViewSubset, class_count: int) -> LanguageFit:
        fits = {}
        for entry in state["calibrated"]:
            subset = parse_names(entry["views"], "views", views)
            fits[subset] = _read_subset_fit(entry, len(subset), class_count)
        policies = tuple(_read_policy(entry, views) for entry in state["policies"])
        require_valid(policies, "policies", state["policies"])
        require_valid(state["best_view"] in views, "best_view", state["best_view"])
        require_valid(type(state["rows"]) is int, "rows", state["rows"])
        selection = ViewSelection(state["best_view"], parse_names(state["selected"], "selected", views), policies)
        return cls(state["rows"], fits, selection)


def _export_subset_fit(views: ViewSubset, fit: CalibrationFit) -> SubsetFitState:
    loss = fit.loss if np.isfinite(fit.loss) else None
    return {"views": views, "weights": fit.weights.tolist(), "bias": fit.bias.tolist(), "loss": loss}


def _read_subset_fit(state: SubsetFitState, view_count: int, class_count: int) -> CalibrationFit:
    weight_count = len(CalibrationFit.create_mean(view_count, class_count).weights)
    weights = read_numbers(state["weights"], "weights", weight_count)
    loss = np.inf if state["loss"] is None else read_numbers([state["loss"]], "loss", 1).item()
    return CalibrationFit(weights, read_numbers(state["bias"], "bias", class_count), loss)


def _export_policy(policy: EarlyExitPolicy) -> PolicyState:
    return {"tolerance": policy.tolerance, "order": policy.order, "threshold": policy.threshold}


def _read_policy(state: PolicyState, views: ViewSubset) -> EarlyExitPolicy:
    read_numbers([state["tolerance"]], "tolerance", 1, 0)
    read_numbers([state["threshold"]], "threshold", 1, 0)
    return EarlyExitPolicy(state["tolerance"], parse_names(state["order"], "order", views), state["threshold"])
