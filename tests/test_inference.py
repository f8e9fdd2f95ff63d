"""The inference pipeline, with a scripted ensemble in place of the models."""

import threading

import numpy as np
import pandas as pd
import pytest

from xnli_tta.aggregate.aggregator import Aggregator
from xnli_tta.aggregate.selection import EarlyExitPolicy, ViewSelection
from xnli_tta.data.batches import ExampleBatch, build_text_table, choose_batch_size, deduplicate_texts, list_texts
from xnli_tta.inference.pipeline import InferencePipeline
from xnli_tta.inference.policy import ViewSelectionPolicy
from xnli_tta.inference.prefetch import prefetch_batches
from xnli_tta.model.scoring import ScoredTexts
from xnli_tta.tta.parts import Part, PartWriter, read_part, write_part
from xnli_tta.views.sources import ProvidedSource
from xnli_tta.views.spec import ViewSpec


class ScriptedEnsemble:
    """A stub ensemble that parses each text as two logit margins: reduced-precision, then exact."""

    classes = ("first", "second")

    def __init__(self, margin_threshold=0.0):
        self.margin_threshold = margin_threshold
        self.scored_texts = {False: [], True: []}  # by `exact`

    def get_model_name(self, view_name):
        return ""

    def get_margin_threshold(self, view_name):
        return self.margin_threshold

    def tokenize_texts(self, model_name, texts):
        return texts["text"].to_pylist()

    def score_tokens(self, model_name, tokens, exact=False):
        self.scored_texts[exact] += tokens
        logits = np.array([[float(text.split()[exact]), 0] for text in tokens], np.float32)
        return ScoredTexts(logits, np.zeros(len(tokens), bool), np.full(len(tokens), not exact))


def predict_texts(ensemble, original_texts, translations, policy=None, cached_scores=None):
    source = ProvidedSource(pd.DataFrame({"text": translations}).dropna(), {"fr": ["english.csv"]})
    views = {"en": ViewSpec("en", source, languages={"fr": "en"})}
    pipeline = InferencePipeline(ensemble, views, policy)
    examples = ExampleBatch(
        np.arange(len(original_texts)), "fr", build_text_table([(text,) for text in original_texts])
    )
    return pipeline.predict_batch(pipeline.prepare_batch(examples, cached_scores), has_requested_views=True)


def create_adaptive_policy(threshold):
    views = ("original", "en")
    selection = ViewSelection("original", views, (EarlyExitPolicy(0.3, views, threshold),))
    return ViewSelectionPolicy(Aggregator.create_unfitted("calibrated", views, selection), adaptive=True)


def test_low_combined_margin_rescores_all_views_of_the_example():
    ensemble = ScriptedEnsemble(margin_threshold=0.1)
    batch = predict_texts(ensemble, ["2.02 1.98", "3 3"], ["-2 -2", "-1 -1"])
    assert ensemble.scored_texts[True] == ["2.02 1.98", "-2 -2"]
    assert batch.probabilities.argmax(axis=1).tolist() == [1, 0]
    assert batch.scores.int8_mask.tolist() == [[False, True]] * 2


def test_exact_scorer_never_rescores():
    ensemble = ScriptedEnsemble()
    predict_texts(ensemble, ["2 2"], ["-2 -2"])
    assert ensemble.scored_texts[True] == []


def test_early_exit_near_the_threshold_is_decided_on_exact_scores():
    ensemble = ScriptedEnsemble(margin_threshold=0.1)
    policy = create_adaptive_policy(float(np.tanh(4 / 2)))  # exit at a logit margin of 4
    batch = predict_texts(ensemble, ["4.03 3.97", "3.96 4.02", "6 6", "1 1"], ["5 5"] * 4, policy)
    assert ensemble.scored_texts[True] == ["4.03 3.97", "3.96 4.02"]
    assert batch.scores.present_mask[1].tolist() == [True, False, False, True]


def test_cached_scores_are_reused_only_for_unchanged_texts():
    cached_scores = predict_texts(ScriptedEnsemble(), ["1 1", "2 2", "3 3"], ["4 4", "5 5", None]).scores
    ensemble = ScriptedEnsemble()
    batch = predict_texts(ensemble, ["1 1", "2 2", "3 3"], ["4 4", "6 6", "3 3"], cached_scores=cached_scores)
    assert ensemble.scored_texts[False] == ["6 6", "3 3"]
    assert batch.scores.logits[:, :, 0].tolist() == [[1, 2, 3], [4, 6, 3]]


def test_deduplication_compares_premise_and_hypothesis():
    pairs = [("a", "b"), ("a", "c"), ("ab", ""), ("a", "b"), ("b", "a")]
    distinct_texts, indices = deduplicate_texts(build_text_table(pairs))
    assert len(distinct_texts) == 4
    assert list_texts(distinct_texts.take(indices)) == pairs


@pytest.mark.parametrize(("example_count", "expected"), [(1, 512), (30_000, 512), (50_000, 1024), (10**7, 2048)])
def test_batch_size_increases_with_example_count(example_count, expected):
    assert choose_batch_size(example_count) == expected


def test_next_batch_is_prepared_while_the_caller_processes_the_current_batch():
    prepared_events = [threading.Event() for _ in range(3)]
    batches = prefetch_batches(lambda index: prepared_events[index].set() or index, range(3))
    assert next(batches) == 0
    assert prepared_events[1].wait(timeout=10)
    assert not prepared_events[2].is_set()
    assert list(batches) == [1, 2]


def test_prefetch_raises_the_workers_error():
    with pytest.raises(ZeroDivisionError):
        list(prefetch_batches(lambda divisor: 1 / divisor, [1, 0]))


@pytest.fixture
def part():
    scores = predict_texts(ScriptedEnsemble(), ["1 1", "2 2 xxh3_64:"], ["3 3", None]).scores
    scores.faults[1, 1] = '[["empty", "xxh3_64:", ""]]'
    return Part(scores, "batch", ["main", "main"])


def test_part_round_trips_through_the_background_writer(part, tmp_path):
    writer = PartWriter()
    writer.submit_part(tmp_path / "part.parquet", part)
    writer.flush_parts()
    actual = read_part(tmp_path / "part.parquet").scores
    np.testing.assert_array_equal(actual.logits, part.scores.logits)
    np.testing.assert_array_equal(actual.present_mask, part.scores.present_mask)
    assert (actual.texts, actual.faults) == (part.scores.texts, part.scores.faults)


def test_flipped_byte_or_truncation_invalidates_a_part(part, tmp_path):
    path = tmp_path / "part.parquet"
    write_part(path, part)
    content = path.read_bytes()
    for index in range(0, len(content), 7):
        path.write_bytes(content[:index] + bytes([content[index] ^ 1]) + content[index + 1 :])
        assert read_part(path) is None
    for length in (0, 4, len(content) - 1):
        path.write_bytes(content[:length])
        assert read_part(path) is None
