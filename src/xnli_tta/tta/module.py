"""The LightningModule whose prediction loop scores every view."""

import logging
import time
from collections import Counter
from collections.abc import Sequence
from typing import Any

import lightning as L
import numpy as np
import pandas as pd

from xnli_tta.core.devices import get_compute_dtype
from xnli_tta.core.storage import compute_fingerprint
from xnli_tta.data.examples import iterate_texts
from xnli_tta.data.text import Text
from xnli_tta.inference.ensemble import ModelEnsemble, choose_calibration_rows
from xnli_tta.inference.scores import ScoreBatch
from xnli_tta.model.classifier import Classifier
from xnli_tta.tta.datamodule import Chunk, PreparedChunk
from xnli_tta.views.planning import collect_stored_texts
from xnli_tta.views.spec import MAIN_MODEL, ViewSpec

log = logging.getLogger(__name__)


def draw_calibration_sample(examples: pd.DataFrame, views: Sequence[ViewSpec], int8: bool) -> list[Text]:
    """Return the original text or a provided translation of each example in a sample of `examples`."""
    generator = np.random.default_rng(0)
    text_count = len(examples) * (1 + len(views))
    sampled_examples = examples.iloc[choose_calibration_rows(len(examples), text_count, int8)]
    texts_by_view = [collect_stored_texts(view, sampled_examples) for view in views]
    sample = []
    for row_index, text in zip(sampled_examples.index, iterate_texts(sampled_examples), strict=True):
        candidates = [text, *(texts[row_index] for texts in texts_by_view if row_index in texts)]
        sample.append(candidates[generator.integers(len(candidates))])
    return sample


class ViewScorer(L.LightningModule):
    """Scores the chunks of a `ViewData`. Logs the throughput and each view's running accuracy on rank zero.

    It first calibrates its precision on a sample of the examples, and may select int8 if `int8` is True.
    """

    trainer: Any

    def __init__(
        self, classifier: Classifier | ModelEnsemble, max_length: int | None = None, int8: bool = False
    ) -> None:
        super().__init__()
        if not isinstance(classifier, ModelEnsemble):
            classifier = ModelEnsemble(classifier, None, max_length)
        self.ensemble = classifier
        self.weights = classifier.weights  # hashed before the Trainer moves or converts them
        self.int8 = int8
        self.logged_description = ""
        self.correct_counts: Counter[str] = Counter()
        self.labelled_counts: Counter[str] = Counter()

    @property
    def classifier(self) -> Classifier:
        return self.ensemble.main

    def compute_fingerprint(self) -> str:
        """Return a hash of the main model's weights, dtype, `max_length` and `int8`, which determine its scores."""
        dtype = str(get_compute_dtype(self.trainer.precision))
        return compute_fingerprint([self.weights, dtype, self.ensemble.max_length, self.int8])

    def on_predict_start(self) -> None:
        """Prepare the scorers while the worker thread tokenizes the first chunk."""
        if sum(self.trainer.num_predict_batches):
            self.prepare_scorers()

    def prepare_scorers(self) -> None:
        view_data = self.trainer.datamodule
        views = [view for view in view_data.views.values() if view.model_name == MAIN_MODEL]
        self.ensemble.create_scorers(get_compute_dtype(self.trainer.precision))
        self.ensemble.calibrate_precision(draw_calibration_sample(view_data.examples, views, self.int8))
        if not self.logged_description:  # an adaptive run has two prediction loops
            self.logged_description = self.ensemble.description
            log.info("Scoring on %s.", self.logged_description)

    def predict_step(self, batch: PreparedChunk, batch_idx: int) -> int:
        start_time = time.perf_counter()
        scores = batch.chunk.pipeline.score_batch(batch.batch)
        self.trainer.datamodule.save_scores(batch, scores)
        text_count = int(scores.present_mask.sum())
        if self.loggers and self.trainer.is_global_zero:
            metrics = {"tta/texts_per_second": text_count / (time.perf_counter() - start_time)}
            metrics |= self._update_accuracies(batch.chunk, scores)
            for logger in self.loggers:
                logger.log_metrics(metrics, step=batch.chunk.number)
        return text_count

    def on_predict_end(self) -> None:
        self.ensemble.scorers.clear()  # frees the second copy of the weights

    def _update_accuracies(self, chunk: Chunk, scores: ScoreBatch) -> dict[str, float]:
        if chunk.split == "test":
            examples = self.trainer.datamodule.examples
            labels = examples["label"].iloc[chunk.indices]
            labelled_mask = labels.notna().to_numpy()
            if "seen" in examples:
                labelled_mask = labelled_mask & ~examples["seen"].to_numpy()[chunk.indices]
            counted_mask = scores.present_mask & labelled_mask
            task = chunk.pipeline.task
            correct_mask = task.decode_predictions(scores.logits) == task.encode_targets(labels, self.ensemble.classes)
            for view_index, name in enumerate(scores.view_names):
                self.labelled_counts[name] += int(counted_mask[view_index].sum())
                self.correct_counts[name] += int((counted_mask & correct_mask)[view_index].sum())
        counts = self.labelled_counts.items()
        return {f"tta/running_acc/{name}": self.correct_counts[name] / count for name, count in counts if count}
