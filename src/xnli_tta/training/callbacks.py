"""Exporting the best model, early stopping, and saving checkpoints to resume from."""

import logging
import math
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import lightning as L
import torch
from lightning.pytorch.callbacks import EarlyStopping

from xnli_tta.model.classifier import Classifier
from xnli_tta.model.metadata import MAX_SMOKE_TEST_STEPS, SELECTION_METRICS
from xnli_tta.runtime.signals import create_interruption, handle_signals
from xnli_tta.training.results import METRIC_PREFIXES, ValidationResult

log = logging.getLogger(__name__)

MAX_SAVE_INTERVAL_SECONDS = 300
MIN_SAVE_INTERVAL_SECONDS = 60
# Adam changes each weight by up to the learning rate per step. Above this product, the initial weights are overwritten.
MAX_UNTRAINED_LR_TIMES_STEPS = 0.5
COLLAPSE_REASON = "collapsed to one class"
GPU_SAVE_CHECK_STEPS = 16  # the interval of the all-reduce that triggers saving, which synchronises the GPU


class ExportBest(L.Callback):
    """Exports the model whenever `metric` improves, unless the model predicts one class.

    A smoke test whose model always predicted one class, and neither collapsed nor diverged, exports its final model.
    """

    def __init__(self, folder: Path, max_length: int, metric: str = "val/acc") -> None:
        self.folder = folder
        self.max_length = max_length
        self.metric = metric
        self.best_result: ValidationResult | None = None  # the exported model's result
        self.last_result: ValidationResult | None = None
        self.validated_step = -1
        self.failure: str | None = None
        self.is_smoke_test = False

    def setup(self, trainer: L.Trainer, pl_module: Any, stage: str) -> None:
        classifier = pl_module.classifier
        classifier.metadata = replace(classifier.metadata, selection_metric=SELECTION_METRICS.get(self.metric))

    def on_train_start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        self.is_smoke_test = trainer.estimated_stepping_batches <= MAX_SMOKE_TEST_STEPS

    def on_validation_end(self, trainer: L.Trainer, pl_module: Any) -> None:
        if trainer.sanity_checking:
            return
        self.validated_step = trainer.global_step
        result = _build_validation_result(trainer, pl_module.confusion)
        if not math.isfinite(result.scores["val/loss"]):
            log.warning("Training diverged: val/loss is %s at step %d.", result.scores["val/loss"], result.step)
            trainer.should_stop = True
            self.failure = "diverged"
            return
        self.last_result = result
        if result.one_class:
            encoder_lr = 0.0 if pl_module.is_frozen else pl_module.options.lr
            self._record_one_class(result, encoder_lr)
        elif self._is_improvement(result):
            self._export_model(trainer, pl_module)
        if trainer.state.fn == "validate":
            self._export_smoke_test(trainer, pl_module)

    def on_train_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        if self.validated_step == trainer.global_step:
            self._export_smoke_test(trainer, pl_module)

    def _is_improvement(self, result: ValidationResult) -> bool:
        if self.best_result is None or self.best_result.one_class:
            return True
        return result.scores[self.metric] > self.best_result.scores[self.metric]

    def _record_one_class(self, result: ValidationResult, encoder_lr: float) -> None:
        has_initial_weights = encoder_lr * result.step <= MAX_UNTRAINED_LR_TIMES_STEPS
        has_untrained_loss = result.scores["val/loss"] < 2 * math.log(len(result.confusion))
        if not (self.is_smoke_test and has_initial_weights and has_untrained_loss):
            self.failure = COLLAPSE_REASON
        explanation = "It has collapsed, and is not exported." if self.failure else "It has trained for too few steps."
        log.warning("At step %d the model assigns every validation example one class. %s", result.step, explanation)

    def _export_smoke_test(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        if self.last_result and not self.best_result and not self.failure:
            self._export_model(trainer, pl_module)

    def _export_model(self, trainer: L.Trainer, pl_module: Any) -> None:
        self.best_result = self.last_result
        if trainer.is_global_zero:
            classifier: Classifier = pl_module.classifier
            classifier.export_model(self.folder, self.max_length)

    def state_dict(self) -> dict[str, Any]:
        return {
            "best": self.best_result.to_dict() if self.best_result else {},
            "last": self.last_result.to_dict() if self.last_result else {},
            "validated_step": self.validated_step,
            "failure": self.failure,
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.best_result = ValidationResult.from_dict(state_dict["best"]) if state_dict["best"] else None
        self.last_result = ValidationResult.from_dict(state_dict["last"]) if state_dict["last"] else None
        self.validated_step = state_dict["validated_step"]
        self.failure = state_dict.get("failure")


def _build_validation_result(trainer: L.Trainer, confusion: list[list[int]]) -> ValidationResult:
    metrics = trainer.callback_metrics
    scores = {name: value.item() for name, value in metrics.items() if name.startswith(METRIC_PREFIXES)}
    true_class_count = sum(map(any, confusion))
    predicted_class_count = sum(map(any, zip(*confusion, strict=True)))
    is_one_class = predicted_class_count == 1 and true_class_count > 1
    return ValidationResult(trainer.global_step, scores, confusion, is_one_class)


class DelayedEarlyStopping(EarlyStopping):
    """Ignores the validations of an untrained model, and those of a head-first schedule's frozen epochs."""

    def __init__(self, exporter: ExportBest, max_unimproved_validations: int) -> None:
        super().__init__(
            exporter.metric, mode="max", patience=max_unimproved_validations, check_on_train_epoch_end=False
        )
        self.exporter = exporter

    @property
    def state_key(self) -> str:
        """Return the key of this callback's state in last.ckpt, which must not depend on the class name."""
        return f"Patience{{'monitor': {self.monitor!r}, 'mode': {self.mode!r}}}"

    def on_validation_end(self, trainer: L.Trainer, pl_module: Any) -> None:
        best_result = self.exporter.best_result
        has_learned = best_result is not None and not best_result.one_class
        if not has_learned and trainer.global_step < 2 * MAX_SMOKE_TEST_STEPS:
            return
        if pl_module.is_frozen and math.isfinite(pl_module.frozen_epochs):
            return
        super().on_validation_end(trainer, pl_module)


class SaveLast(L.Callback):
    """Saves a checkpoint before an optimiser step: after a validation, every five minutes, and on SIGTERM or Ctrl-C.

    That is the only point from which Lightning resumes without skipping or repeating a batch or a validation.
    """

    def __init__(self, path: Path, save_at_end: bool = True) -> None:
        self.path = path
        self.save_at_end = save_at_end
        self.signal_number = 0
        self.last_save_time = time.monotonic()
        self.next_save_time = self.last_save_time + MAX_SAVE_INTERVAL_SECONDS

    def on_train_start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        handle_signals(trainer, self._record_signal)

    def _record_signal(self, signal_number: int) -> None:
        self.signal_number = signal_number

    def on_validation_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        if not trainer.sanity_checking:
            self.next_save_time = min(self.next_save_time, self.last_save_time + MIN_SAVE_INTERVAL_SECONDS)

    def on_train_batch_start(
        self, trainer: L.Trainer, pl_module: L.LightningModule, batch: Any, batch_idx: int
    ) -> None:
        # Resuming from this hook advances the loggers' step by one. Lightning has no public way to set it.
        trainer.fit_loop.epoch_loop._batches_that_stepped = trainer.global_step
        if batch_idx % trainer.accumulate_grad_batches or not trainer.global_step:
            return
        signal_number = self.signal_number
        is_save_due = time.monotonic() >= self.next_save_time
        if trainer.world_size > 1:  # all ranks must save together
            if pl_module.device.type == "cuda" and trainer.global_step % GPU_SAVE_CHECK_STEPS:
                return
            rank_state = torch.tensor([signal_number, is_save_due], device=pl_module.device)
            signal_number, is_save_due = trainer.strategy.reduce(rank_state, reduce_op="max").tolist()
        if signal_number or is_save_due:
            self._save_checkpoint(trainer)
        if signal_number:
            log.info("Stopped at step %d. To resume, run the same command without --overwrite.", trainer.global_step)
            raise create_interruption(trainer, signal_number)

    def on_save_checkpoint(self, trainer: L.Trainer, pl_module: L.LightningModule, checkpoint: dict[str, Any]) -> None:
        checkpoint["should_stop"] = bool(trainer.should_stop)
        # Lightning sets is_last_batch when it fetches that batch, and would skip it on resuming.
        progress = checkpoint["loops"]["fit_loop"]["epoch_loop.batch_progress"]
        if progress["current"]["ready"] > progress["current"]["processed"]:
            progress["is_last_batch"] = False

    def on_load_checkpoint(self, trainer: L.Trainer, pl_module: L.LightningModule, checkpoint: dict[str, Any]) -> None:
        trainer.should_stop = checkpoint["should_stop"]

    def on_train_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        if self.save_at_end:
            self._save_checkpoint(trainer)

    def _save_checkpoint(self, trainer: L.Trainer) -> None:
        trainer.save_checkpoint(self.path, weights_only=False)
        self.last_save_time = time.monotonic()
        self.next_save_time = self.last_save_time + MAX_SAVE_INTERVAL_SECONDS
