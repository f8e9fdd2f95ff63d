"""The settings of a run that determine how its aggregator is fitted."""

from dataclasses import dataclass

from xnli_tta.aggregate.costs import ViewCosts
from xnli_tta.aggregate.priors import PriorOptions
from xnli_tta.aggregate.scores import ScoreTable
from xnli_tta.options import DEFAULT_TOLERANCE, TRANSLATION_COST, Metric

CURVE_TOLERANCES = (0.1, 0.3, 1.0, 2.0)


@dataclass(frozen=True)
class FitOptions:
    costs: ViewCosts
    tolerance: float
    metric: Metric
    priors: PriorOptions
    method_references: dict[str, str]  # the `module:Class` of each user method, by name
    seed: int

    @classmethod
    def from_scores(cls, scores: ScoreTable, seed: int = 0) -> FitOptions:
        settings = scores.settings
        return cls(
            costs=ViewCosts(scores.views, settings.get("translation_cost", TRANSLATION_COST)),
            tolerance=settings.get("tolerance", DEFAULT_TOLERANCE),
            metric=settings.get("metric") or settings.get("selection_metric") or "accuracy",
            priors=PriorOptions.from_settings(settings, scores.classes),
            method_references=settings.get("methods", {}),
            seed=seed,
        )

    @property
    def tolerances(self) -> list[float]:
        return list(dict.fromkeys([self.tolerance, *CURVE_TOLERANCES]))
