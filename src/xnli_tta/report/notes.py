"""The notes under the results table: leaks, view sources, fitting, and excluded rows."""

from collections.abc import Iterator, Mapping

import numpy as np

from xnli_tta.aggregate.calibrated import MIN_FIT_ROWS
from xnli_tta.aggregate.methods import MethodPredictions
from xnli_tta.aggregate.names import ADAPTIVE_METHOD, CALIBRATED_METHOD, SELECTED_METHOD
from xnli_tta.aggregate.priors import format_class_list
from xnli_tta.aggregate.selection import NO_EXIT_THRESHOLD
from xnli_tta.evaluation.bootstrap import MIN_GROUP_COUNT
from xnli_tta.evaluation.schema import ClassPriorResults, EvaluationResults, LanguageResults
from xnli_tta.report.chart_data import ENGLISH_MEAN

PRIOR_SOURCE_DESCRIPTIONS = {
    "given": "from --class_priors",
    "sample": "the labelled rows' class shares",
    "training": "the training rows' shares",
    "weighted-training": "those of a model trained with class weights",
    "nli": "uniform, as for NLI",
    "implied": "implied by the model's probabilities",
}


def build_notes(results: EvaluationResults, predictions: MethodPredictions) -> list[str]:
    return [
        *_generate_label_notes(results, predictions),
        *_generate_view_notes(results),
        *_generate_method_notes(results),
        *_generate_fitting_notes(results, predictions),
        *_generate_row_notes(results),
    ]


def _generate_label_notes(results: EvaluationResults, predictions: MethodPredictions) -> Iterator[str]:
    languages = results["languages"]
    if seen_summary := _format_counts({language: entry["seen"] for language, entry in languages.items()}):
        yield (
            "Leak: the model or the aggregator was trained on these test rows, or on their translations. "
            f"They are excluded from fitting and from every metric: {seen_summary}."
        )
    if unknown_summary := _format_counts({language: entry["unknown_labels"] for language, entry in languages.items()}):
        labels = predictions.test.labels
        unknown_indices = np.unique(labels[labels >= len(results["labels"])])
        unknown_labels = [predictions.test.label_names[index] for index in unknown_indices]
        yield (
            f"The model has no class for these test labels: {format_class_list(unknown_labels)}. "
            f"Their rows count as errors for every method: {unknown_summary}."
        )


def _generate_view_notes(results: EvaluationResults) -> Iterator[str]:
    languages = results["languages"]
    if results["oracle"]:
        yield f"Oracle: {', '.join(results['oracle'])} read human English. They are upper bounds, not results."
    experts = results["settings"].get("experts") or {}
    for view, view_info in results["views"].items():
        expert_suffix = f", scored by {experts[view]}" if experts.get(view) else ""
        yield f"The view {view} comes from {_format_sources(view_info['sources'])}{expert_suffix}."
        missing_counts = {language: entry["missing"].get(view, 0) for language, entry in languages.items()}
        if count_summary := _format_counts(missing_counts):
            yield f"Examples that lack the view {view}, and are predicted from their remaining views: {count_summary}."
    if results["default"] == ADAPTIVE_METHOD:
        yield "A view has a metric only in the languages where it was scored for every row."
    elif any(0 in entry["scored"].values() for entry in languages.values()):
        yield "Where a language has no such view (-), the average uses its original view."


def _generate_method_notes(results: EvaluationResults) -> Iterator[str]:
    if ENGLISH_MEAN in results["methods"]:
        yield "Methods marked [en] combine only the original and en; the other methods combine all views."
    for method, class_path in results["settings"].get("methods", {}).items():
        if method in results["methods"]:
            yield f"The method {method} is {class_path}."


def _generate_fitting_notes(results: EvaluationResults, predictions: MethodPredictions) -> Iterator[str]:
    if predictions.fitted_on == "test":
        yield f"With no validation split, every weight and choice is {results['fitting']}."
    else:
        fitting_data = "the validation split" if predictions.fitted_on == "validation" else predictions.fitted_on
        yield f"Every weight and choice is fitted on {fitting_data}."
    if results["class_priors"]:
        yield _format_priors(results["class_priors"])
    if predictions.missing_validation_counts:
        yield f"Views that validation examples lack: {_format_counts(predictions.missing_validation_counts)}."

    aggregator = predictions.aggregator
    language_fits = {language: aggregator.find_language_fit(language) for language in results["languages"]}
    pooled_languages = [language for language, fit in language_fits.items() if not fit or fit.row_count < MIN_FIT_ROWS]
    if aggregator.languages and not aggregator.pooled.row_count:
        yield "No row to fit on has a label, so calibrated is the mean of the views, shifted to the priors."
    elif pooled_languages:
        yield (
            f"With under {MIN_FIT_ROWS} labelled rows to fit on, these use the pooled fit: "
            f"{', '.join(pooled_languages)}."
        )
    all_view_languages = [language for language, entry in results["languages"].items() if _requests_every_view(entry)]
    if all_view_languages and results["default"] in (ADAPTIVE_METHOD, SELECTED_METHOD):
        yield (
            f"No view is skipped in {', '.join(all_view_languages)}, as the labelled rows do not show that the loss "
            f"would stay within --tolerance {results['tolerance']:g}. Label more rows, or raise --tolerance."
        )


def _generate_row_notes(results: EvaluationResults) -> Iterator[str]:
    languages = results["languages"]
    if count_summary := _format_counts({language: entry["unlabelled"] for language, entry in languages.items()}):
        yield f"Examples with no agreed label, which are predicted but not counted: {count_summary}."
    truncated_counts = {language: sum(entry["cut"].values()) for language, entry in languages.items()}
    yield f"Test texts truncated to the length limit: {_format_counts(truncated_counts) or 'none'}."
    averaged_languages = results["average"]["languages"]
    excluded_counts = {
        language: entry["rows"] for language, entry in languages.items() if language not in averaged_languages
    }
    if count_summary := _format_counts(excluded_counts):
        yield f"Excluded from the average, as they have too few rows or an uncertain language: {count_summary}."
    if not results["average"]["interval"]:
        yield f"A language with under {MIN_GROUP_COUNT} groups gets no interval, and nor does the average."


def _format_counts(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{name} {count:,}" for name, count in counts.items() if count)


def _format_sources(sources_by_language: Mapping[str, list[str]]) -> str:
    descriptions = []
    for source in dict.fromkeys(source for sources in sources_by_language.values() for source in sources):
        languages = [language for language, sources in sources_by_language.items() if source in sources]
        descriptions.append(f"{source} ({', '.join(languages)})")
    return "; ".join(descriptions)


def _format_priors(priors: ClassPriorResults) -> str:
    shares = sorted(priors["shares"].items(), key=lambda item: -item[1])
    share_list = format_class_list([f"{name} {share:.1%}" for name, share in shares])
    return f"Calibration targets these class priors ({PRIOR_SOURCE_DESCRIPTIONS[priors['source']]}): {share_list}."


def _requests_every_view(entry: LanguageResults) -> bool:
    view_count = len(entry["weights"][CALIBRATED_METHOD])
    return entry["policy"]["threshold"] == NO_EXIT_THRESHOLD and len(entry["policy"]["order"]) == view_count > 1
