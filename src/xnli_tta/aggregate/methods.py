"""Each method's predictions for the test examples. No method is fitted on the label of an example that it predicts."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from xnli_tta.aggregate.aggregator import Aggregator
from xnli_tta.aggregate.costs import ViewCosts
from xnli_tta.aggregate.fit_options import FitOptions
from xnli_tta.aggregate.fitting import fit_aggregator, get_row_limit, select_fitting_rows, subsample_rows
from xnli_tta.aggregate.names import ADAPTIVE_METHOD, ResultKey
from xnli_tta.aggregate.outputs import MethodStatistics, run_methods
from xnli_tta.aggregate.scores import ScoredSplit, ScoreTable, ViewSubset
from xnli_tta.aggregate.user_methods import UserMethod
from xnli_tta.data.groups import draw_group_ranks
from xnli_tta.data.overlap import TrainingProvenance
from xnli_tta.options import Metric

FOLD_COUNT = 5
VERIFICATION_ROW_COUNT = 200  # per language, to verify the saved state of a user's method


class Fold(NamedTuple):
    aggregator: Aggregator
    language_rows: Mapping[str, np.ndarray]  # the row indices that it predicts


class SplitPredictions(NamedTuple):
    by_key: dict[ResultKey, np.ndarray]
    statistics: dict[tuple[str, ResultKey], MethodStatistics]
    views: dict[ResultKey, ViewSubset]  # the views that each method may read


@dataclass(frozen=True)
class MethodPredictions:
    test: ScoredSplit
    by_key: dict[ResultKey, np.ndarray]  # class indices [examples]; -1 where a view was skipped
    statistics: dict[tuple[str, ResultKey], MethodStatistics]  # by language and key
    default: str
    oracle_methods: list[str]  # the methods that read human English
    aggregator: Aggregator  # fitted on all eligible rows
    fitted_on: str  # validation, test or another run
    provenance: TrainingProvenance  # of the fitting rows
    costs: ViewCosts
    missing_validation_counts: dict[str, int]  # by view, the number of validation examples where it is missing
    metric: Metric
    validation_replay: MethodPredictions | None = None  # in an adaptive run, all methods cross-fitted on validation

    @property
    def by_method(self) -> dict[str, np.ndarray]:
        """The predictions of the table's columns, without the auxiliary results."""
        return {key: predictions for key, predictions in self.by_key.items() if isinstance(key, str)}

    @property
    def methods(self) -> list[str]:
        return list(self.by_method)

    def get_statistics(self, language: str, key: ResultKey) -> MethodStatistics:
        return self.statistics[language, key]


def fit_split(scores: ScoreTable, split: ScoredSplit, seed: int = 0) -> Aggregator:
    return fit_aggregator(split, split.group_by_language(), FitOptions.from_scores(scores, seed))


def answer(scores: ScoreTable, seed: int = 0, fitted: Aggregator | None = None) -> MethodPredictions:
    """Predict with every method. Unless `fitted` is set, fit on the validation split, or cross-fit without one."""
    test_split = scores.read_split("test")
    if test_split is None:
        raise ValueError(f"{scores.path} has no row whose split is test. Score at least one test example.")
    validation_split = scores.read_split("validation")
    is_adaptive = bool(scores.settings.get("adaptive"))
    options = FitOptions.from_scores(scores, seed)
    fitting_split = validation_split or test_split
    aggregator = fitted or fit_split(scores, fitting_split, seed)
    aggregator = replace(aggregator, method=scores.settings.get("method") or aggregator.method)
    _verify_default_state(aggregator, fitting_split)

    fitted_on = "test"
    folds: Iterable[Fold] = _cross_fit(test_split, options)
    if validation_split or fitted:
        fitted_on = "validation" if validation_split else "another run"
        folds = [Fold(aggregator, test_split.group_by_language())]
    test_predictions = _predict_split(test_split, folds, options.costs, is_adaptive)
    predictions = MethodPredictions(
        test=test_split,
        by_key=test_predictions.by_key,
        statistics=test_predictions.statistics,
        default=ADAPTIVE_METHOD if is_adaptive else aggregator.method,
        oracle_methods=_find_oracle_methods(scores, test_predictions.views),
        aggregator=aggregator,
        fitted_on=fitted_on,
        provenance=_get_fitting_provenance(fitting_split),
        costs=options.costs,
        missing_validation_counts=_count_missing_views(scores, validation_split) if validation_split else {},
        metric=scores.settings.get("metric") or aggregator.metric,
    )
    if is_adaptive and validation_split and (validation_split.labels >= 0).any():
        # The skipped views are missing from the test rows, so the loss can be measured only on validation rows.
        by_key, statistics, _ = _predict_split(
            validation_split, _cross_fit(validation_split, options), options.costs, False
        )
        validation_replay = replace(predictions, test=validation_split, by_key=by_key, statistics=statistics)
        predictions = replace(predictions, validation_replay=validation_replay)
    return predictions


def _verify_default_state(aggregator: Aggregator, split: ScoredSplit) -> None:
    """Raise an InputError if the default is a user's method that would predict differently once saved."""
    method = aggregator.methods[aggregator.method]
    if isinstance(method, UserMethod):
        for language, row_indices in split.group_by_language().items():
            sample = split.view_scores.select_rows(subsample_rows(row_indices, VERIFICATION_ROW_COUNT))
            method.verify_state(sample, language)


def _cross_fit(split: ScoredSplit, options: FitOptions) -> Iterator[Fold]:
    """Yield each fold with an aggregator fitted on the other folds. A group has one fold in all languages."""
    fold_indices = (draw_group_ranks(split.examples["group"], options.seed) * FOLD_COUNT).astype(np.int8)
    language_rows = split.group_by_language()
    for fold_index in np.unique(fold_indices):
        held_out_mask = fold_indices == fold_index
        fitting_rows = {language: rows[~held_out_mask[rows]] for language, rows in language_rows.items()}
        held_out_rows = {language: rows[held_out_mask[rows]] for language, rows in language_rows.items()}
        yield Fold(fit_aggregator(split, fitting_rows, options), held_out_rows)


def _predict_split(split: ScoredSplit, folds: Iterable[Fold], costs: ViewCosts, adaptive: bool) -> SplitPredictions:
    by_key: dict[ResultKey, np.ndarray] = defaultdict(lambda: np.full(len(split.labels), -1, dtype=np.int16))
    statistics: dict[tuple[str, ResultKey], MethodStatistics] = defaultdict(MethodStatistics)
    views = {}
    for aggregator, language_rows in folds:
        for language, row_indices in _iterate_batches(language_rows, get_row_limit(split.view_scores)):
            language_costs = replace(costs, language=language)
            labels = split.labels[row_indices]
            scores = split.view_scores.select_rows(row_indices)
            for output in run_methods(aggregator, language, scores, language_costs, adaptive):
                method_statistics = statistics[language, output.key]
                method_statistics.add_requests(output.requests, language_costs, len(labels))
                by_key[output.key][row_indices] = method_statistics.add_probabilities(output.probabilities, labels)
                views[output.key] = output.views
    return SplitPredictions(dict(by_key), dict(statistics), views)


def _iterate_batches(language_rows: Mapping[str, np.ndarray], batch_size: int) -> Iterator[tuple[str, np.ndarray]]:
    for language, row_indices in language_rows.items():
        for start in range(0, len(row_indices), batch_size):
            yield language, row_indices[start : start + batch_size]


def _find_oracle_methods(scores: ScoreTable, method_views: Mapping[ResultKey, ViewSubset]) -> list[str]:
    oracle_views = {name for name, view in scores.views.items() if view["oracle"]}
    return [key for key, views in method_views.items() if isinstance(key, str) and oracle_views.intersection(views)]


def _count_missing_views(scores: ScoreTable, split: ScoredSplit) -> dict[str, int]:
    counts = {}
    for present_mask, (name, info) in zip(split.view_scores.present_mask[1:], scores.views.items(), strict=True):
        missing_mask = split.examples["language"].isin(info["languages"]) & ~present_mask
        if missing_mask.any():
            counts[name] = int(missing_mask.sum())
    return counts


def _get_fitting_provenance(split: ScoredSplit) -> TrainingProvenance:
    language_rows = split.group_by_language()
    row_indices = np.concatenate([select_fitting_rows(split, rows) for rows in language_rows.values()])
    return TrainingProvenance(np.unique(split.examples["hash"].to_numpy()[row_indices]), tuple(language_rows))
