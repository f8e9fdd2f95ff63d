"""A seeded sample of the test examples whose prediction the default method changed, with their texts."""

import math
from dataclasses import dataclass

import numpy as np

from xnli_tta.aggregate.methods import MethodPredictions
from xnli_tta.aggregate.scores import ORIGINAL, ScoredSplit, ScoreTable
from xnli_tta.tasks.single_label import SINGLE_LABEL_TASK

MAX_LISTED_EXAMPLES = 6  # for each of "fixed" and "broke"


@dataclass(frozen=True)
class ViewPrediction:
    name: str
    language: str
    texts: list[str]  # one text, or both texts of a pair
    prediction: str
    probability: float


@dataclass(frozen=True)
class ChangedExample:
    language: str
    id: str
    label: str
    prediction: str
    views: list[ViewPrediction]


def find_changed_examples(scores: ScoreTable, predictions: MethodPredictions) -> dict[str, list[ChangedExample]]:
    """Return the examples that the default method corrected ("fixed"), and those that it made incorrect ("broke")."""
    test_split = predictions.test
    original_predictions = predictions.by_method[ORIGINAL]
    default_predictions = predictions.by_method[predictions.default]
    changed_mask = (
        (test_split.labels >= 0) & (original_predictions >= 0) & (original_predictions != default_predictions)
    )
    indices_by_outcome = {
        "fixed": _sample_indices(test_split, changed_mask & (default_predictions == test_split.labels)),
        "broke": _sample_indices(test_split, changed_mask & (original_predictions == test_split.labels)),
    }
    sampled_indices = np.concatenate(list(indices_by_outcome.values()))
    texts_by_row = scores.read_texts(test_split.examples["row"].iloc[sampled_indices].tolist())
    return {
        outcome: [_describe_example(scores, predictions, index, texts_by_row) for index in indices]
        for outcome, indices in indices_by_outcome.items()
    }


def _sample_indices(test_split: ScoredSplit, row_mask: np.ndarray) -> np.ndarray:
    """Return up to MAX_LISTED_EXAMPLES indices where `row_mask` is True, sampled round-robin over the languages."""
    shuffled_indices = np.random.default_rng(0).permutation(np.flatnonzero(row_mask))
    languages = test_split.examples["language"].iloc[shuffled_indices]
    ranks_in_language = languages.groupby(languages).cumcount()
    return np.sort(ranks_in_language.nsmallest(MAX_LISTED_EXAMPLES).index)


def _describe_example(
    scores: ScoreTable, predictions: MethodPredictions, index: int, texts_by_row: dict[int, dict[str, list[str]]]
) -> ChangedExample:
    example = predictions.test.examples.iloc[index].to_dict()
    language = example["language"]
    view_scores = predictions.test.view_scores
    views = []
    for view, log_probabilities in zip(view_scores.views, view_scores.log_probabilities[:, :, index], strict=True):
        if texts := texts_by_row[example["row"]].get(view):
            view_language = language if view == ORIGINAL else scores.views[view]["languages"][language]
            class_index = int(SINGLE_LABEL_TASK.decode_predictions(log_probabilities))
            probability = math.exp(log_probabilities[class_index])
            views.append(ViewPrediction(view, view_language, texts, scores.classes[class_index], probability))
    prediction = scores.classes[predictions.by_method[predictions.default][index]]
    return ChangedExample(language, example["id"], example["label"], prediction, views)
