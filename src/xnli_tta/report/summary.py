"""The summary sentences: the default method's gain or loss, its sources, and its cost."""

from xnli_tta.aggregate.names import ADAPTIVE_METHOD
from xnli_tta.aggregate.priors import format_class_list
from xnli_tta.aggregate.registry import DEFAULT_METHOD_CHOICES
from xnli_tta.aggregate.scores import ORIGINAL
from xnli_tta.evaluation.schema import METRIC_KEYS, EvaluationResults, Interval
from xnli_tta.report.table import METRIC_NAMES, format_interval, format_percent, format_signed_percent


def is_conclusive(interval: Interval | None) -> bool:
    return _is_conclusive_gain(interval) or _is_conclusive_loss(interval)


def _is_conclusive_gain(interval: Interval | None) -> bool:
    return bool(interval and interval[0] > 0)


def _is_conclusive_loss(interval: Interval | None) -> bool:
    return bool(interval and interval[1] < 0)


def format_difference(gain: float, interval: Interval | None, baseline: str) -> str:
    direction = "below" if round(gain, 3) < 0 else "above"
    text = f"{abs(100 * gain):.1f} points {direction} {baseline}"
    if not interval:
        return f"{text}, which is inconclusive on so few rows"
    text += f" ({format_interval(interval)})"
    return text if is_conclusive(interval) else f"{text}, which is inconclusive"


def _format_points(value: float, interval: Interval | None) -> str:
    text = f"{format_signed_percent(value)} points"
    return f"{text} ({format_interval(interval)})" if interval else text


def build_summary(results: EvaluationResults) -> list[str]:
    average = results["average"]
    method = results["default"]
    lines = _describe_gain(results)
    lines.append(f"It costs {average['cost'][method]:.2f} {results['cost_unit']}. The original alone costs 1.")
    if method == ADAPTIVE_METHOD:
        share_summary = ", ".join(f"{view} {share:.1%}" for view, share in average["asked"].items())
        lines.append(f"Share of the examples for which it requests each view: {share_summary}.")
    lines += _describe_skipping_loss(results)
    if comparison := average["over_best_view"]:
        baseline = "best-view, the best single view calibrated the same way"
        lines.append(f"calibrated is {format_difference(comparison['gain'], comparison['interval'], baseline)}.")
    if average["never_predicted"]:
        lines.append(f"Classes that {method} never predicts: {format_class_list(average['never_predicted'])}.")
    return lines


def _describe_gain(results: EvaluationResults) -> list[str]:
    average = results["average"]
    method = results["default"]
    metric = results["metric"]
    metric_values = average[METRIC_KEYS[metric]]
    title = f"{method} (oracle)" if method in results["oracle"] else method
    headline = f"{title} averages {format_percent(metric_values[method])}% {METRIC_NAMES[metric]}"
    if ORIGINAL not in metric_values:
        return [f"{headline}."]
    interval = average["gain_interval"].get(method)
    headline += f", {format_difference(metric_values[method] - metric_values[ORIGINAL], interval, 'the original')}."
    change_counts = f"It fixes {average['fixed'][method]:,} predictions and breaks {average['broke'][method]:,}."
    lines = [f"{headline} {change_counts}"]
    if _is_conclusive_loss(interval):
        lines = [
            f"{title} is worse than the original alone. {headline} {change_counts}",
            _recommend_alternative(results),
        ]
    return [*lines, *_describe_gain_sources(results), *_describe_languages(results)]


def _recommend_alternative(results: EvaluationResults) -> str:
    average = results["average"]
    recommendation = "Use the original alone instead: predict with --views none and no --aggregator."
    gaining_methods = [
        method
        for method in DEFAULT_METHOD_CHOICES
        if method not in results["oracle"] and _is_conclusive_gain(average["gain_interval"].get(method))
    ]
    if not gaining_methods:
        return recommendation
    best_method = max(gaining_methods, key=average[METRIC_KEYS[results["metric"]]].__getitem__)
    return f"{recommendation} Or use {best_method}, which gains on these rows: --aggregator {best_method}."


def _describe_gain_sources(results: EvaluationResults) -> list[str]:
    calibration_gain = results["average"]["calibration_gain"]
    translation_gain = results["average"]["translation_gain"]
    if not translation_gain or not results["views"]:
        return []
    if not calibration_gain:
        return [f"{results['default']} calibrates nothing, so the whole difference is from translation."]
    lines = [
        f"Calibration of the original gives {_format_points(calibration_gain['gain'], calibration_gain['interval'])}, "
        f"and translation gives {_format_points(translation_gain['gain'], translation_gain['interval'])} "
        "on top of that."
    ]
    if _is_conclusive_loss(translation_gain["interval"]):
        lines.append("Translation lowers the metric. To use only calibration, run aggregate with --views none.")
    if _is_conclusive_loss(calibration_gain["interval"]):
        lines.append("Calibration lowers the metric. If the test class shares are as expected, pass --class_priors.")
    return lines


def _describe_languages(results: EvaluationResults) -> list[str]:
    if len(results["languages"]) == 1:
        return []
    intervals = {
        language: entry["gain_interval"].get(results["default"]) for language, entry in results["languages"].items()
    }
    lines = []
    if losing_languages := [language for language, interval in intervals.items() if _is_conclusive_loss(interval)]:
        lines.append(f"It is worse than the original alone in: {', '.join(losing_languages)}.")
    if inconclusive_languages := [language for language, interval in intervals.items() if not is_conclusive(interval)]:
        lines.append(f"Its difference from the original is inconclusive in: {', '.join(inconclusive_languages)}.")
    return lines


def _describe_skipping_loss(results: EvaluationResults) -> list[str]:
    is_adaptive = results["default"] == ADAPTIVE_METHOD
    losses = results["average"]["skipping_loss"]
    if not losses and is_adaptive:
        return ["The loss from skipping views is not measured. To measure it, run the same test without --adaptive."]
    if not losses:
        return []
    row_description = "held-out validation rows" if is_adaptive else "the test rows"
    loss_descriptions = [f"{name} {_format_points(entry['loss'], entry['interval'])}" for name, entry in losses.items()]
    return [
        f"Measured loss from skipping views, against calibrated on {row_description}: {', '.join(loss_descriptions)}. "
        f"The tolerance is {results['tolerance']:g}."
    ]
