"""report.html: one page that needs no script, font or network."""

import itertools
import math
from pathlib import Path

import jinja2

from xnli_tta.aggregate.names import (
    ADAPTIVE_METHOD,
    BEST_VIEW,
    CALIBRATED_METHOD,
    MEAN_METHOD,
    NELDER_MEAD,
    SELECTED_METHOD,
)
from xnli_tta.aggregate.scores import ORIGINAL
from xnli_tta.evaluation.schema import METRIC_KEYS, EvaluationResults, get_method_results
from xnli_tta.report.chart_data import GainRow, build_gain_rows, select_bar_chart_methods
from xnli_tta.report.examples import ChangedExample
from xnli_tta.report.table import (
    METRIC_TITLES,
    build_text_rows,
    format_interval,
    format_percent,
    format_signed_percent,
    get_method_titles,
)

MAX_RENDERED_CLASSES = 30  # above this count, the most frequent errors replace the confusion matrices
GAIN_AXIS_PADDING = 0.005
BUILT_IN_COLOURS = {
    ORIGINAL: "#8a94a0",
    "en": "#e69f00",
    MEAN_METHOD: "#56b4e9",
    NELDER_MEAD: "#0072b2",
    BEST_VIEW: "#cc79a7",
    CALIBRATED_METHOD: "#009e73",
    ADAPTIVE_METHOD: "#009e73",
    SELECTED_METHOD: "#7b5fc7",
}
COLOUR_CYCLE = ("#d55e00", "#a6761d", "#7fcdbb", "#4a5d8f", "#b3b300", "#e7298a", "#66a61e", "#994f4f")


def format_page(results: EvaluationResults, examples: dict[str, list[ChangedExample]] | None = None) -> str:
    """Return the HTML page for `results`. If `examples` is None, it contains no example text."""
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True, trim_blocks=True
    )
    environment.filters |= {"percent": format_percent, "signed": format_signed_percent, "interval": format_interval}
    average = results["average"]
    metric_key = METRIC_KEYS[results["metric"]]
    gain_rows = build_gain_rows(results)
    costs = [*average["cost"].values(), *(point["cost"] for point in average["adaptive_curve"])]
    metric_values = [*average[metric_key].values(), *(point[metric_key] for point in average["adaptive_curve"])]
    return environment.get_template("report.html").render(
        results=results,
        average=average,
        entries=get_method_results(results),
        table=build_text_rows(results),
        titles=get_method_titles(results),
        colours=_assign_colours(results["methods"]),
        bar_charts=select_bar_chart_methods(results),
        gain_rows=gain_rows,
        gain_range=_compute_gain_range([row for rows in gain_rows.values() for row in rows]),
        cost_ticks=[tick for tick in _compute_ticks(0, max(costs)) if tick >= 0],
        metric_ticks=_compute_ticks(min(metric_values), max(metric_values)),
        metric_key=metric_key,
        metric_title=METRIC_TITLES[results["metric"]],
        show_matrices=len(results["labels"]) <= MAX_RENDERED_CLASSES,
        examples=examples or {},
    )


def _assign_colours(methods: list[str]) -> dict[str, str]:
    unassigned_methods = [method for method in methods if method not in BUILT_IN_COLOURS]
    return BUILT_IN_COLOURS | dict(zip(unassigned_methods, itertools.cycle(COLOUR_CYCLE)))


def _compute_gain_range(rows: list[GainRow]) -> tuple[float, float]:
    values = [0.0]
    for row in rows:
        values += [row.gain, *(row.interval or [])]
    return min(values) - GAIN_AXIS_PADDING, max(values) + GAIN_AXIS_PADDING


def _compute_ticks(minimum: float, maximum: float) -> list[float]:
    """Return ticks that enclose `minimum` and `maximum`, with a step of 1, 2 or 5 times a power of ten."""
    min_step = max(maximum - minimum, 1e-2) / 5
    magnitude = 10 ** math.floor(math.log10(min_step))
    step = next(multiple * magnitude for multiple in (1, 2, 5, 10) if multiple * magnitude >= min_step)
    first_index = math.floor(minimum / step - 1e-6)
    last_index = math.ceil(maximum / step + 1e-6)
    return [index * step for index in range(first_index, last_index + 1)]
