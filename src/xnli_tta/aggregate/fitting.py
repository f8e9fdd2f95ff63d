"""Fit an aggregator on labelled scores, or on unlabelled scores with specified class priors."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from xnli_tta.aggregate.aggregator import Aggregator
from xnli_tta.aggregate.fit_options import FitOptions
from xnli_tta.aggregate.names import CALIBRATED_METHOD, MEAN_METHOD
from xnli_tta.aggregate.protocol import FittingData, LabelledScores
from xnli_tta.aggregate.registry import create_builtin_methods
from xnli_tta.aggregate.scores import ORACLE, ORIGINAL, ScoredSplit, ViewLogProbabilities, ViewSubset
from xnli_tta.aggregate.user_methods import UserMethod
from xnli_tta.options import DEFAULT_TOLERANCE

MAX_LANGUAGE_ROWS = 20_000
MAX_POOLED_ROWS = 6000
MAX_CELLS = 4_000_000  # rows times classes in one array


def get_row_limit(scores: ViewLogProbabilities, max_rows: int = MAX_LANGUAGE_ROWS) -> int:
    return min(max_rows, MAX_CELLS // scores.class_count)


def subsample_rows(row_indices: np.ndarray, max_rows: int) -> np.ndarray:
    if len(row_indices) <= max_rows:
        return row_indices
    return row_indices[np.linspace(0, len(row_indices) - 1, max_rows).astype(int)]


def select_fitting_rows(split: ScoredSplit, row_indices: np.ndarray) -> np.ndarray:
    """Return a bounded sample of the `row_indices` whose label is one of the model's classes."""
    labels = split.labels[row_indices]
    usable_mask = (labels >= 0) & (labels < split.view_scores.class_count)
    return subsample_rows(row_indices[usable_mask], get_row_limit(split.view_scores))


def fit_aggregator(split: ScoredSplit, language_rows: Mapping[str, np.ndarray], options: FitOptions) -> Aggregator:
    """Fit on the labelled rows among `language_rows`. If there are none, fit to the specified class priors, if any."""
    scores = split.view_scores
    views = tuple(view for view in scores.views if view != ORACLE)
    data = _build_fitting_data(split, language_rows, views, options)
    if not data.languages and options.priors.specified_shares is not None:
        samples = {
            language: scores.select_rows(subsample_rows(row_indices, get_row_limit(scores)))
            for language, row_indices in language_rows.items()
        }
        aggregator = fit_unlabelled(samples, options.priors.specified_shares, options.tolerance)
    else:
        methods = create_builtin_methods(views, scores.class_count)
        for method in methods.values():
            method.fit_scores(data)
        aggregator = Aggregator(CALIBRATED_METHOD if data.languages else MEAN_METHOD, views, methods)
    for name, reference in options.method_references.items():
        aggregator.methods[name] = UserMethod(name, reference, views, scores.class_count)
        aggregator.methods[name].fit_scores(data)
    return replace(aggregator, metric=options.metric)


def _build_fitting_data(
    split: ScoredSplit, language_rows: Mapping[str, np.ndarray], views: ViewSubset, options: FitOptions
) -> FittingData:
    fitting_rows = {language: select_fitting_rows(split, rows) for language, rows in language_rows.items()}
    pooled_row_limit = get_row_limit(split.view_scores, MAX_POOLED_ROWS)
    pooled_rows = subsample_rows(np.concatenate(list(fitting_rows.values())), pooled_row_limit)
    pooled_sample = _select_sample(split, pooled_rows).select_views(views)
    language_samples = {language: _select_sample(split, rows) for language, rows in fitting_rows.items() if len(rows)}
    class_priors, prior_bias = options.priors.resolve_priors(pooled_sample.scores, pooled_sample.labels)
    return FittingData(language_samples, pooled_sample, class_priors, prior_bias, options)


def _select_sample(split: ScoredSplit, row_indices: np.ndarray) -> LabelledScores:
    return LabelledScores(split.view_scores.select_rows(row_indices), split.labels[row_indices])


def fit_unlabelled(
    samples: Mapping[str, ViewLogProbabilities], class_priors: np.ndarray, tolerance: float = DEFAULT_TOLERANCE
) -> Aggregator:
    """Return the mean of the views, with a bias that moves each language's mean probabilities to `class_priors`."""
    all_views = dict.fromkeys([ORIGINAL, *(view for sample in samples.values() for view in sample.views)])
    views = tuple(view for view in all_views if view != ORACLE)
    aggregator = Aggregator(CALIBRATED_METHOD, views, create_builtin_methods(views, len(class_priors)))
    aggregator.calibration.fit_class_priors(samples, class_priors, tolerance)
    return aggregator
