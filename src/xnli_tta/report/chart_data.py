"""The series that both the HTML page and the W&B charts show."""

from dataclasses import dataclass

from xnli_tta.aggregate.names import ADAPTIVE_METHOD, BEST_VIEW, CALIBRATED_METHOD, MEAN_METHOD, NELDER_MEAD
from xnli_tta.aggregate.scores import ORIGINAL
from xnli_tta.evaluation.schema import METRIC_KEYS, EvaluationResults, Interval, MethodResults, MetricKey
from xnli_tta.report.summary import is_conclusive
from xnli_tta.report.table import get_method_titles

# The paper's methods on the original and the English view only, in a run that has additional views.
ENGLISH_MEAN = f"{MEAN_METHOD}[en]"
ENGLISH_NELDER_MEAD = f"{NELDER_MEAD}[en]"


@dataclass(frozen=True)
class GainRow:
    title: str
    method: str
    gain: float
    interval: Interval | None

    @property
    def is_conclusive(self) -> bool:
        return is_conclusive(self.interval)


def select_bar_chart_methods(results: EvaluationResults) -> dict[str, list[str]]:
    """Return the methods of the paper's two bar charts, by title. The second chart includes custom methods."""
    english_mean = ENGLISH_MEAN if ENGLISH_MEAN in results["methods"] else MEAN_METHOD
    built_in_methods = [ENGLISH_NELDER_MEAD, MEAN_METHOD, NELDER_MEAD, BEST_VIEW, CALIBRATED_METHOD, ADAPTIVE_METHOD]
    candidates_by_title = {
        "The original, English, and their mean": [ORIGINAL, "en", english_mean],
        "Ways to combine the views": [ORIGINAL, *built_in_methods, *results["settings"].get("methods", {})],
    }
    charts = {}
    for title, candidates in candidates_by_title.items():
        methods = [method for method in candidates if method in results["methods"]]
        if set(methods) - {ORIGINAL}:
            charts[title] = methods
    return charts


def build_gain_rows(results: EvaluationResults) -> dict[str, list[GainRow]]:
    """Return each method's average gain and the default method's per-language gains, keyed by chart title."""
    metric_key = METRIC_KEYS[results["metric"]]
    default_method = results["default"]
    average_rows = [
        _build_gain_row(title, results["average"], method, metric_key)
        for method, title in get_method_titles(results).items()
    ]
    language_rows = [
        _build_gain_row(language, entry, default_method, metric_key) for language, entry in results["languages"].items()
    ]
    return {
        "On average": [row for row in average_rows if row],
        f"{default_method}, by language": [row for row in language_rows if row],
    }


def _build_gain_row(title: str, entry: MethodResults, method: str, metric_key: MetricKey) -> GainRow | None:
    metric_values = entry[metric_key]
    if method == ORIGINAL or method not in metric_values or ORIGINAL not in metric_values:
        return None
    return GainRow(title, method, metric_values[method] - metric_values[ORIGINAL], entry["gain_interval"].get(method))
