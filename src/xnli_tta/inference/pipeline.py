"""The pipeline that maps examples to scores and predictions, shared by `tta-test`, `predict` and `Predictor`."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from xnli_tta.aggregate.aggregator import Aggregator
from xnli_tta.aggregate.names import MEAN_METHOD
from xnli_tta.aggregate.scores import ORACLE, ORIGINAL, ViewLogProbabilities
from xnli_tta.aggregate.selection import NO_EXIT_THRESHOLD
from xnli_tta.core.storage import compute_fingerprint
from xnli_tta.data.batches import ExampleBatch, deduplicate_texts, hash_texts
from xnli_tta.inference.policy import ViewSelectionPolicy
from xnli_tta.inference.predictions import PredictionBatch, compute_statuses
from xnli_tta.inference.scores import ScoreBatch
from xnli_tta.tasks.protocol import Task
from xnli_tta.tasks.single_label import SINGLE_LABEL_TASK
from xnli_tta.views.protocol import ViewBatch
from xnli_tta.views.spec import ViewSpec

if TYPE_CHECKING:  # a dataclass would resolve a lazy import in its field annotations, and so import torch
    from xnli_tta.inference.ensemble import ModelEnsemble
    from xnli_tta.model.tokens import Tokens

MIN_PROBABILITY = 1e-7


@dataclass(frozen=True)
class ScoringRequest:
    """The tokenized texts for one model, and the cells of a `ScoreBatch` that their scores fill."""

    model_name: str
    tokens: Tokens  # the tokens of the distinct texts
    token_indices: np.ndarray  # [cells]
    cells: tuple[np.ndarray, np.ndarray]  # view indices and example indices


@dataclass(frozen=True)
class PreparedBatch:
    examples: ExampleBatch
    scores: ScoreBatch  # filled in by `score_batch`
    requests: list[ScoringRequest]
    cached_scores: ScoreBatch | None


@dataclass(frozen=True)
class InferencePipeline:
    """Score and combine views. If `policy` is None, every view is scored and the combined prediction is the mean."""

    ensemble: ModelEnsemble
    views: Mapping[str, ViewSpec]
    policy: ViewSelectionPolicy | None = None
    task: Task = SINGLE_LABEL_TASK

    @property
    def view_names(self) -> list[str]:
        return [ORIGINAL, *self.views]

    def get_view_order(self, language: str) -> list[str]:
        """Return the views that an example in `language` may request, in the order of the requests."""
        if self.policy is None:
            return self.view_names
        return [name for name in self.policy.get_language_policy(language).order if name in self.view_names]

    def sort_view_indices(self, language: str) -> list[int]:
        """Return the indices of all views: those of `get_view_order`, then the others."""
        names = dict.fromkeys([*self.get_view_order(language), *self.view_names])
        return [self.view_names.index(name) for name in names]

    def get_fingerprint(self, examples: ExampleBatch) -> str:
        """Hash all inputs that determine the scores of `examples`, except the precision and the length limit."""
        values = [hash_texts(examples.texts), self.policy and self.policy.get_fingerprint(examples.language)]
        values += [f"{name} {self.ensemble.get_fingerprint(name)}" for name in self.view_names]
        values += [view.source.get_fingerprint(examples) for view in self.views.values()]
        return compute_fingerprint(values)

    def prepare_batch(self, examples: ExampleBatch, cached_scores: ScoreBatch | None = None) -> PreparedBatch:
        """Read and tokenize the views that every example requests and that are not deferred. Thread-safe.

        A score in `cached_scores` is reused if its view has the same name and its example the same index and text.
        """
        scores = ScoreBatch.allocate(self.view_names, len(examples), len(self.ensemble.classes))
        names = self.get_view_order(examples.language)
        if self.policy and self.policy.adaptive:
            names = names[:1]
        unscored_mask = np.zeros_like(scores.present_mask)
        for name in names:
            if name == ORIGINAL or not self.views[name].is_deferred(examples.language):
                unscored_mask |= self._add_view(name, examples, np.ones(len(examples), bool), scores, cached_scores)
        return PreparedBatch(examples, scores, self._tokenize_cells(scores, unscored_mask), cached_scores)

    def score_batch(self, batch: PreparedBatch) -> ScoreBatch:
        """Score the prepared views, then generate and score the others. A skipped view is never translated."""
        examples = batch.examples
        scores = batch.scores
        self._run_requests(batch.requests, scores)
        for name, requested_mask in self._iterate_rounds(examples.language, scores):
            if self.view_names.index(name) not in scores.texts:
                unscored_mask = self._add_view(name, examples, requested_mask, scores, batch.cached_scores)
                self._run_requests(self._tokenize_cells(scores, unscored_mask), scores)
        self.rescore_low_margins(examples.language, scores)
        return scores

    def combine_scores(self, language: str, scores: ScoreBatch, has_requested_views: bool) -> PredictionBatch:
        """Return the combined predictions. `has_requested_views` also counts views that have no route."""
        probabilities = self._compute_probabilities(language, scores.create_view_scores())
        statuses = compute_statuses(scores, language, self.views, self.get_view_order(language), has_requested_views)
        return PredictionBatch(scores, probabilities.T, statuses)

    def predict_batch(self, batch: PreparedBatch, has_requested_views: bool) -> PredictionBatch:
        return self.combine_scores(batch.examples.language, self.score_batch(batch), has_requested_views)

    def _iterate_rounds(self, language: str, scores: ScoreBatch) -> Iterator[tuple[str, np.ndarray]]:
        """Yield each view and the mask of requesting examples. The caller scores them before the next iteration."""
        if self.policy is None or not self.policy.adaptive:
            order = self.get_view_order(language)
            for name in order:
                yield name, np.ones(len(scores), bool)
            if ORIGINAL not in order:  # the fallback for examples that have no other view
                yield ORIGINAL, ~scores.present_mask.any(axis=0)
            return
        view_scores = ViewLogProbabilities.allocate(self.view_names, len(self.ensemble.classes), len(scores))
        language_policy = self.policy.get_language_policy(language)
        exit_views = self.get_view_order(language)[:-1]
        calibration_fits = self.policy.aggregator.get_language_fit(language).fits
        for name, requested_mask in language_policy.iterate_rounds(view_scores, calibration_fits):
            yield name, requested_mask
            if name in exit_views and language_policy.threshold < NO_EXIT_THRESHOLD:
                self._rescore_near_threshold(language, scores, requested_mask, language_policy.threshold)
            scores.update_view_scores(view_scores)

    def _add_view(
        self,
        name: str,
        examples: ExampleBatch,
        requested_mask: np.ndarray,
        scores: ScoreBatch,
        cached_scores: ScoreBatch | None,
    ) -> np.ndarray:
        """Add a view's texts and cached scores to `scores`. Return the [views, examples] mask of unscored cells."""
        if name == ORIGINAL:
            view_batch = ViewBatch.from_texts(examples.texts, np.ones(len(examples), bool), requested_mask)
        else:
            view_batch = self.views[name].source.generate_views(examples, requested_mask)
        view_index = self.view_names.index(name)
        scores.add_view(view_index, view_batch)
        unscored_mask = np.zeros_like(scores.present_mask)
        unscored_mask[view_index] = view_batch.present_mask & ~_copy_cached_scores(name, cached_scores, scores)
        return unscored_mask

    def _tokenize_cells(self, scores: ScoreBatch, cell_mask: np.ndarray) -> list[ScoringRequest]:
        """Return one request per model for the cells in `cell_mask`. A repeated text is tokenized and scored once."""
        views_by_model: dict[str, list[int]] = {}
        for view_index in np.flatnonzero(cell_mask.any(axis=1)).tolist():
            views_by_model.setdefault(self.ensemble.get_model_name(self.view_names[view_index]), []).append(view_index)
        requests = []
        for model_name, view_indices in views_by_model.items():
            tables = [_filter_texts(scores.texts[index], cell_mask[index]) for index in view_indices]
            distinct_texts, token_indices = deduplicate_texts(pa.concat_tables(tables))
            tokens = self.ensemble.tokenize_texts(model_name, distinct_texts)
            local_indices, example_indices = np.nonzero(cell_mask[view_indices])
            cells = (np.array(view_indices)[local_indices], example_indices)
            requests.append(ScoringRequest(model_name, tokens, token_indices, cells))
        return requests

    def _run_requests(self, requests: Sequence[ScoringRequest], scores: ScoreBatch, exact: bool = False) -> None:
        for request in requests:
            scored_texts = self.ensemble.score_tokens(request.model_name, request.tokens, exact)
            scores.logits[request.cells] = scored_texts.logits[request.token_indices]
            scores.truncated_mask[request.cells] = scored_texts.truncated_mask[request.token_indices]
            scores.int8_mask[request.cells] = scored_texts.int8_mask[request.token_indices]
            scores.exact_mask[request.cells] = exact

    def _compute_probabilities(self, language: str, view_scores: ViewLogProbabilities) -> np.ndarray:
        """Return the combined prediction as [classes, examples]."""
        if self.policy:
            return self.policy.aggregator.combine_views(language, view_scores, self.policy.method)
        names = tuple(name for name in self.view_names if name != ORACLE)
        return Aggregator.create_mean(names).combine_views(language, view_scores, MEAN_METHOD)

    def _get_margin_thresholds(self) -> np.ndarray:
        return np.array([self.ensemble.get_margin_threshold(name) for name in self.view_names])

    def rescore_low_margins(self, language: str, scores: ScoreBatch) -> None:
        """Rescore the examples whose combined prediction could change due to reduced-precision rounding errors."""
        if not self._get_margin_thresholds().any():
            return
        candidate_mask = np.ones(len(scores), bool)
        if self.policy is None or self.policy.method == MEAN_METHOD:
            candidate_mask = scores.present_mask.sum(axis=0) > 1  # the scorer has checked each view's own margin
        if candidate_mask.any():
            view_scores = scores.create_view_scores().select_rows(candidate_mask)
            probabilities = _clip_probabilities(self._compute_probabilities(language, view_scores))
            self._rescore_examples(scores, candidate_mask, self.task.compute_confidence(np.log(probabilities), axis=0))

    def _rescore_near_threshold(
        self, language: str, scores: ScoreBatch, requested_mask: np.ndarray, threshold: float
    ) -> None:
        """Rescore the examples whose early exit could change due to reduced-precision rounding errors."""
        candidate_mask = requested_mask & scores.present_mask.any(axis=0)
        if candidate_mask.any() and self._get_margin_thresholds().any():
            view_scores = scores.create_view_scores().select_rows(candidate_mask)
            probabilities = _clip_probabilities(self._compute_probabilities(language, view_scores))
            margins = _convert_confidence_to_margin(self.task.compute_confidence(probabilities, axis=0))
            distances = np.abs(margins - _convert_confidence_to_margin(np.array(threshold)))
            self._rescore_examples(scores, candidate_mask, distances)

    def _rescore_examples(self, scores: ScoreBatch, candidate_mask: np.ndarray, margins: np.ndarray) -> None:
        """Rescore in full precision all views of the candidates whose margin is below any view's threshold."""
        thresholds = self._get_margin_thresholds()[:, None] * (scores.present_mask & ~scores.exact_mask)
        example_mask = candidate_mask.copy()
        example_mask[candidate_mask] = margins < thresholds.max(axis=0)[candidate_mask]
        self._run_requests(self._tokenize_cells(scores, (thresholds > 0) & example_mask), scores, exact=True)


def _filter_texts(texts: pa.Table, mask: np.ndarray) -> pa.Table:
    return texts if mask.all() else texts.filter(mask)


def _clip_probabilities(probabilities: np.ndarray) -> np.ndarray:
    return probabilities.astype(np.float64).clip(min=MIN_PROBABILITY)


def _convert_confidence_to_margin(confidence: np.ndarray) -> np.ndarray:
    """Return the logit margin at which the probabilities of two classes differ by `confidence`."""
    return 2 * np.arctanh(confidence.clip(max=1 - MIN_PROBABILITY))


def _copy_cached_scores(name: str, cached_scores: ScoreBatch | None, scores: ScoreBatch) -> np.ndarray:
    """Copy the scores of the view `name` whose texts are unchanged, and return their [examples] mask."""
    if cached_scores is None or name not in cached_scores.view_names or len(cached_scores) != len(scores):
        return np.zeros(len(scores), bool)
    cached_index = cached_scores.view_names.index(name)
    view_index = scores.view_names.index(name)
    cached_texts = cached_scores.texts[cached_index]
    texts = scores.texts[view_index]
    if cached_texts.column_names != texts.column_names:
        return np.zeros(len(scores), bool)
    reused_mask = cached_scores.present_mask[cached_index] & scores.present_mask[view_index]
    for cached_column, column in zip(cached_texts.columns, texts.columns, strict=True):
        reused_mask &= pc.equal(cached_column, column).fill_null(False).to_numpy()
    for field_name in ("logits", "truncated_mask", "int8_mask", "exact_mask"):
        cached_values = getattr(cached_scores, field_name)[cached_index]
        getattr(scores, field_name)[view_index, reused_mask] = cached_values[reused_mask]
    return reused_mask
