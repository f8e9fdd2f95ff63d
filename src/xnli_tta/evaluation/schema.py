"""The schema of results.json. The keys are a released format, which docs/formats.md describes.

Metrics, gains and losses are fractions. Intervals, gains and losses are in the run's `metric`.
"""

from typing import TYPE_CHECKING, Literal, NotRequired, TypedDict

from xnli_tta.core.settings import RunSettings
from xnli_tta.options import Metric

if TYPE_CHECKING:  # TypedDict would resolve a lazy import, and --help must not import pandas
    from xnli_tta.aggregate.scores import ViewInfo

Interval = list[float]  # the lower and upper bounds, at the 95% level
MetricKey = Literal["accuracy", "macro_f1"]

METRIC_KEYS: dict[Metric, MetricKey] = {"accuracy": "accuracy", "f1": "macro_f1"}


class Gain(TypedDict):
    gain: float
    interval: Interval | None  # None with fewer than MIN_GROUP_COUNT groups


class SkippingLoss(TypedDict):
    loss: float
    interval: Interval | None


class AdaptiveCurvePoint(TypedDict):
    tolerance: float
    accuracy: float
    macro_f1: float
    cost: float


class MethodResults(TypedDict):
    """The methods' results on one language or on average. Mappings are keyed by method unless noted."""

    accuracy: dict[str, float]
    macro_f1: dict[str, float]
    log_loss: dict[str, float]
    calibration_error: dict[str, float]
    cost: dict[str, float]
    fixed: dict[str, int]  # rows where the method is correct and the original is not
    broke: dict[str, int]  # rows where the original is correct and the method is not
    interval: dict[str, Interval]
    gain_interval: dict[str, Interval]  # the interval of the gain over the original
    calibration_gain: Gain | None
    translation_gain: Gain | None
    over_best_view: Gain | None
    marginal_gain: dict[str, Gain]  # by view
    skipping_loss: dict[str, SkippingLoss]
    adaptive_curve: list[AdaptiveCurvePoint]


class ConfusionCount(TypedDict):
    label: str
    prediction: str
    rows: int


class ClassResults(TypedDict, total=False):
    """The default method's results by class. A language without labelled rows has none of these keys."""

    confusion: dict[str, list[list[int]]]  # [label, prediction], for the original and the default method
    top_confusions: list[ConfusionCount]
    recall: dict[str, float]
    never_predicted: list[str]


class RowCounts(TypedDict):
    """One language's test rows. Mappings are keyed by view."""

    rows: int  # labelled rows included in the metrics
    seen: int  # rows that the model or the aggregator was trained on
    unlabelled: int
    unknown_labels: int
    scored: dict[str, int]
    asked: dict[str, float]  # the share of rows for which the default method requests the view
    missing: dict[str, int]
    cut: dict[str, int]  # truncated texts


class EarlyExitParameters(TypedDict):
    order: list[str]
    threshold: float


class FittedParameters(TypedDict):
    """The saved aggregator's parameters for one language."""

    weights: dict[str, dict[str, float]]  # by method, then by view
    best_view: str
    selected: list[str]
    policy: EarlyExitParameters


class LanguageResults(RowCounts, MethodResults, ClassResults, FittedParameters):
    pass


class AverageResults(MethodResults, ClassResults):
    asked: dict[str, float]
    languages: list[str]  # the languages that are averaged


class ClassPriorResults(TypedDict):
    source: str
    shares: dict[str, float]


class EvaluationResults(TypedDict):
    """The results.json of one run."""

    labels: list[str]
    methods: list[str]  # the table's columns: views, then aggregation methods
    default: str
    metric: Metric
    class_priors: ClassPriorResults | None
    oracle: list[str]  # the methods that use human-written English texts
    languages: dict[str, LanguageResults]
    average: AverageResults
    views: dict[str, ViewInfo]
    fitting: str
    tolerance: float
    intervals: str
    cost_unit: str
    settings: RunSettings
    signature: str
    summary: list[str]
    notes: list[str]


class SeedStatistics(TypedDict):
    mean: float
    sd: float | None  # the standard deviation; None with one seed


class SeedGain(Gain):
    sd: float | None


class SystemMethodResults(TypedDict):
    """One method's results over a system's seeds. Mappings are keyed by language, and by "average"."""

    accuracy: dict[str, SeedStatistics]
    macro_f1: dict[str, SeedStatistics]
    over_original: NotRequired[SeedGain]


class SystemResults(TypedDict):
    name: str
    runs: dict[str, str]  # signatures, by run directory
    methods: dict[str, SystemMethodResults]
    over_first_system: NotRequired[Gain]  # compares the default methods; requires the same test rows


class ComparisonResults(TypedDict):
    """The results.json of `aggregate` on several runs."""

    metric: Metric
    systems: list[SystemResults]
    notes: list[str]


def get_method_results(results: EvaluationResults) -> dict[str, MethodResults]:
    """Return the entry of each language, followed by the entry "average"."""
    return {**results["languages"], "average": results["average"]}
