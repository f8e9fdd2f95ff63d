"""Building the content of results.json, from which every table and chart is rendered."""

from dataclasses import replace

import numpy as np

from xnli_tta.aggregate.methods import FOLD_COUNT, MethodPredictions
from xnli_tta.aggregate.names import CALIBRATED_METHOD, NELDER_MEAD, ExcludedViewKey, ReplayKey, ResultKey
from xnli_tta.aggregate.scores import ORIGINAL, ScoreTable
from xnli_tta.evaluation.bootstrap import RESAMPLE_COUNT
from xnli_tta.evaluation.classes import compute_class_results
from xnli_tta.evaluation.estimates import Estimates, Evaluation, evaluate_predictions
from xnli_tta.evaluation.metrics import MethodMetrics, average_metrics, compute_language_metrics
from xnli_tta.evaluation.schema import (
    AdaptiveCurvePoint,
    AverageResults,
    ClassPriorResults,
    ClassResults,
    EvaluationResults,
    FittedParameters,
    LanguageResults,
    MethodResults,
    RowCounts,
)
from xnli_tta.evaluation.signature import build_signature
from xnli_tta.report.notes import build_notes
from xnli_tta.report.summary import build_summary


def summarise(scores: ScoreTable, answers: MethodPredictions, seed: int = 0) -> EvaluationResults:
    """Return the content of results.json for the predictions `answers`. `seed` determines the bootstrap resamples."""
    languages, average = _describe_languages(scores, answers, seed)
    entries: list[MethodResults] = [*languages.values(), average]
    fitting = f"cross-fitted, {FOLD_COUNT} folds by group" if answers.fitted_on == "test" else answers.fitted_on
    results: EvaluationResults = {
        "labels": scores.classes,
        "methods": [method for method in answers.methods if any(method in entry["accuracy"] for entry in entries)],
        "default": answers.default,
        "metric": answers.metric,
        "class_priors": _describe_priors(scores, answers),
        "oracle": answers.oracle_methods,
        "languages": languages,
        "average": average,
        "views": scores.views,
        "fitting": fitting,
        "tolerance": answers.aggregator.tolerance,
        "intervals": f"95%, {RESAMPLE_COUNT} bootstrap resamples of groups",
        "cost_unit": (
            f"passes of the classifier per example, counting a translation as {answers.costs.translation_cost:g}"
        ),
        "settings": scores.settings,
        "signature": build_signature(scores, answers, seed),
        "summary": [],
        "notes": [],
    }
    results["summary"] = build_summary(results)
    results["notes"] = [*scores.notes, *build_notes(results, answers)]
    return results


def _describe_languages(
    scores: ScoreTable, predictions: MethodPredictions, seed: int
) -> tuple[dict[str, LanguageResults], AverageResults]:
    has_detected_languages = bool(scores.settings.get("detected_languages"))
    evaluation = evaluate_predictions(predictions, seed, has_detected_languages)
    language_rows = predictions.test.group_by_language()
    metrics = {
        language: compute_language_metrics(predictions, language, labelled_rows, len(language_rows[language]))
        for language, labelled_rows in evaluation.language_rows.items()
    }
    languages = {
        language: _describe_language(scores, predictions, evaluation, language, row_indices, metrics.get(language, {}))
        for language, row_indices in language_rows.items()
    }

    averaged_languages = evaluation.averaged_languages
    averaged_rows = np.concatenate([evaluation.language_rows[language] for language in averaged_languages])
    mean_metrics = average_metrics([metrics[language] for language in averaged_languages])
    request_shares = [languages[language]["asked"] for language in averaged_languages]
    average: AverageResults = {
        **_describe_methods(predictions, mean_metrics, evaluation.average),
        **compute_class_results(predictions, averaged_rows),
        "asked": {
            view: float(np.mean([shares.get(view, 0) for shares in request_shares])) for view in scores.view_names
        },
        "languages": averaged_languages,
    }

    if predictions.validation_replay:
        replay_evaluation = evaluate_predictions(predictions.validation_replay, seed, has_detected_languages)
        tolerance = predictions.aggregator.tolerance
        average["skipping_loss"] = replay_evaluation.average.measure_skipping_loss(tolerance)
        for language in languages.keys() & replay_evaluation.languages.keys():
            languages[language]["skipping_loss"] = replay_evaluation.languages[language].measure_skipping_loss(
                tolerance
            )
    return languages, average


def _describe_language(
    scores: ScoreTable,
    predictions: MethodPredictions,
    evaluation: Evaluation,
    language: str,
    row_indices: np.ndarray,
    metrics: dict[ResultKey, MethodMetrics],
) -> LanguageResults:
    row_counts = _count_rows(scores, predictions, language, row_indices)
    redundant_keys = _find_redundant_keys(predictions, row_counts["scored"])
    reported_metrics = {key: value for key, value in metrics.items() if key not in redundant_keys}
    estimates = evaluation.languages.get(language, Estimates({}, {}, 0))
    class_results: ClassResults = {}
    if language in evaluation.language_rows:
        class_results = compute_class_results(predictions, evaluation.language_rows[language])
    return {
        **row_counts,
        **_describe_methods(predictions, reported_metrics, estimates),
        **class_results,
        **_get_fitted_parameters(predictions, language),
    }


def _find_redundant_keys(predictions: MethodPredictions, scored_counts: dict[str, int]) -> set[ResultKey]:
    """Return the keys whose results are duplicates because their views have a count of 0 in `scored_counts`."""
    absent_views = [view for view, row_count in scored_counts.items() if not row_count]
    if len(scored_counts) - len(absent_views) > 1:
        return {*absent_views, *(ExcludedViewKey(view) for view in absent_views)}
    return {*absent_views, *(key for key in predictions.by_key if not isinstance(key, str))}


def _describe_methods(
    predictions: MethodPredictions, metrics: dict[ResultKey, MethodMetrics], estimates: Estimates
) -> MethodResults:
    method_metrics = {key: value for key, value in metrics.items() if isinstance(key, str)}
    gains = {method: estimates.compare_methods(method, ORIGINAL) for method in method_metrics if method != ORIGINAL}
    marginal_gains = {
        key.view: estimates.compare_methods(CALIBRATED_METHOD, key)
        for key in metrics
        if isinstance(key, ExcludedViewKey)
    }
    calibration_gain, translation_gain = estimates.split_gain(predictions.default)
    return {
        "accuracy": {method: value.accuracy for method, value in method_metrics.items()},
        "macro_f1": {method: value.macro_f1 for method, value in method_metrics.items()},
        "log_loss": {method: value.log_loss for method, value in method_metrics.items()},
        "calibration_error": {method: value.calibration_error for method, value in method_metrics.items()},
        "cost": {method: value.cost for method, value in method_metrics.items()},
        "fixed": {
            method: value.fixed_count for method, value in method_metrics.items() if value.fixed_count is not None
        },
        "broke": {
            method: value.broken_count for method, value in method_metrics.items() if value.broken_count is not None
        },
        "interval": estimates.compute_intervals(list(method_metrics)),
        "gain_interval": {method: gain["interval"] for method, gain in gains.items() if gain and gain["interval"]},
        "calibration_gain": calibration_gain,
        "translation_gain": translation_gain,
        "over_best_view": estimates.compare_with_best_view(),
        "marginal_gain": {view: gain for view, gain in marginal_gains.items() if gain},
        "skipping_loss": estimates.measure_skipping_loss(predictions.aggregator.tolerance),
        "adaptive_curve": _build_adaptive_curve(metrics),
    }


def _build_adaptive_curve(metrics: dict[ResultKey, MethodMetrics]) -> list[AdaptiveCurvePoint]:
    points: list[AdaptiveCurvePoint] = [
        {"tolerance": float(key.tolerance), "accuracy": value.accuracy, "macro_f1": value.macro_f1, "cost": value.cost}
        for key, value in metrics.items()
        if isinstance(key, ReplayKey)
    ]
    return sorted(points, key=lambda point: point["cost"])


def _describe_priors(scores: ScoreTable, predictions: MethodPredictions) -> ClassPriorResults | None:
    if (priors := predictions.aggregator.class_priors) is None:
        return None
    return {"source": priors.source, "shares": dict(zip(scores.classes, priors.shares.tolist(), strict=True))}


def _count_rows(
    scores: ScoreTable, predictions: MethodPredictions, language: str, row_indices: np.ndarray
) -> RowCounts:
    test_split = predictions.test
    labels = test_split.labels[row_indices]
    labelled_count = int((labels >= 0).sum())
    seen_count = int(test_split.examples["seen"].to_numpy()[row_indices].sum())
    scored_counts = _count_by_view(scores, test_split.view_scores.present_mask[:, row_indices])
    request_counts = predictions.get_statistics(language, predictions.default).request_counts
    expected_counts = {
        view: request_counts[view] if scores.settings.get("adaptive") else len(row_indices)
        for view, view_info in scores.views.items()
        if language in view_info["languages"]
    }
    return {
        "rows": labelled_count,
        "seen": seen_count,
        "unlabelled": len(row_indices) - labelled_count - seen_count,
        "unknown_labels": int((labels >= len(scores.classes)).sum()),
        "scored": scored_counts,
        "asked": {view: count / len(row_indices) for view, count in request_counts.items()},
        "missing": {view: count - scored_counts[view] for view, count in expected_counts.items()},
        "cut": _count_by_view(scores, test_split.truncated_mask[:, row_indices]),
    }


def _count_by_view(scores: ScoreTable, mask: np.ndarray) -> dict[str, int]:
    """Count the True values in each view of `mask` [views, examples]."""
    return dict(zip(scores.view_names, mask.sum(axis=1).tolist(), strict=True))


def _get_fitted_parameters(predictions: MethodPredictions, language: str) -> FittedParameters:
    aggregator = predictions.aggregator
    language_fit = aggregator.get_language_fit(language)
    costs = replace(predictions.costs, language=language)
    available_views = [
        view
        for view in aggregator.views
        if view in predictions.test.view_scores.views and costs.is_view_available(view)
    ]
    fitted_subsets = [subset for subset in language_fit.fits if set(subset) <= set(available_views)]
    calibrated_weights = {}
    if views := max(fitted_subsets, key=len, default=()):
        mean_weight, *view_offsets = language_fit.fits[views].weights.tolist()
        for view, offset in zip(views, view_offsets or [0.0], strict=True):
            calibrated_weights[view] = mean_weight / len(views) + offset
    selection = language_fit.selection
    policy = selection.policies[0]
    return {
        "weights": {CALIBRATED_METHOD: calibrated_weights, NELDER_MEAD: aggregator.get_nelder_mead_weights(language)},
        "best_view": selection.best_view if selection.best_view in available_views else ORIGINAL,
        "selected": [view for view in selection.selected if view in available_views] or [ORIGINAL],
        "policy": {
            "order": [view for view in policy.order if view in available_views] or [ORIGINAL],
            "threshold": policy.threshold,
        },
    }
