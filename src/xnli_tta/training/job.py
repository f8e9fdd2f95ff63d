"""Training one model into one output directory."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import lightning as L
import torch

from xnli_tta.core.storage import read_versioned_json, write_json
from xnli_tta.data.overlap import TrainingProvenance
from xnli_tta.errors import InputError
from xnli_tta.model.checkpoints import read_ckpt, verify_ckpt
from xnli_tta.model.classifier import Classifier
from xnli_tta.model.metadata import METRICS_FILE
from xnli_tta.report.wandb_charts import log_confusion
from xnli_tta.runtime.run_context import open_run
from xnli_tta.runtime.runs import RunIdentity
from xnli_tta.runtime.signals import create_interruption
from xnli_tta.runtime.tracking import tolerate_wandb_failure
from xnli_tta.training.augment import Augmenter
from xnli_tta.training.callbacks import COLLAPSE_REASON, DelayedEarlyStopping, ExportBest, SaveLast
from xnli_tta.training.datamodule import TrainingData
from xnli_tta.training.encoder_cache import EncoderOutputCache
from xnli_tta.training.initialization import (
    build_checked_trainer,
    build_device_trainer,
    choose_training_length,
    compute_class_weights,
    load_classifier,
)
from xnli_tta.training.module import FineTuner
from xnli_tta.training.recipe import Recipe
from xnli_tta.training.results import FitMetrics, log_fit_metrics
from xnli_tta.training.splits import Splits

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrainingJob:
    recipe: Recipe
    splits: Splits
    classifier: Classifier
    max_length: int
    trainer: L.Trainer
    identity: RunIdentity

    @classmethod
    def from_recipe(cls, recipe: Recipe, splits: Splits, augmenter: Augmenter | None) -> TrainingJob:
        trainer = build_checked_trainer(recipe, len(splits.train))
        provenance = TrainingProvenance()  # the DataModule adds the rows that it loads
        if augmenter:
            provenance = TrainingProvenance.from_examples(splits.train)
            splits = _augment_splits(augmenter, splits, trainer)
        L.seed_everything(recipe.seed, verbose=False)
        classifier = load_classifier(recipe)
        recipe_fingerprint = recipe.compute_fingerprint(classifier.compute_fingerprint(include_head=False))
        classifier.provenance = replace(classifier.provenance | provenance, recipe=recipe_fingerprint)
        max_length = choose_training_length(recipe, classifier, splits)
        trainer = build_device_trainer(recipe, len(splits.train), max_length, trainer, classifier)
        identity = recipe.get_identity(classifier.compute_fingerprint(), str(trainer.precision), splits)
        return cls(recipe, splits, classifier, max_length, trainer, identity)

    def train_model(
        self,
        output_directory: Path,
        overwrite: bool,
        encoder_cache: EncoderOutputCache | None = None,
        fold_group: str | None = None,
    ) -> FitMetrics:
        """Train or resume, unless this run has finished. `fold_group` is the W&B group, if the job is a fold."""
        metrics_path = output_directory / METRICS_FILE
        if metrics_path.exists() and not overwrite:
            log.info("%s already contains this run, finished. Pass --overwrite to train it again.", output_directory)
            return FitMetrics.from_dict(read_versioned_json(metrics_path))
        recipe = self.recipe
        trainer = self.trainer
        exporter = ExportBest(output_directory / "model", self.max_length, recipe.metric)
        early_stopping = DelayedEarlyStopping(exporter, recipe.optimizer.patience)
        checkpoint_callback = SaveLast(output_directory / "last.ckpt", save_at_end=not fold_group)
        trainer.callbacks.extend([exporter, early_stopping, checkpoint_callback])  # type: ignore[attr-defined]
        resume_path = None
        if checkpoint_callback.path.exists() and not overwrite:
            resume_path = checkpoint_callback.path.absolute()
            _prepare_resume(trainer, resume_path)
        module = self._build_module(encoder_cache)
        datamodule = self._build_datamodule()
        wandb_options = recipe.wandb
        config = recipe.get_config() | {"out": str(output_directory)}
        if fold_group:
            wandb_options = replace(wandb_options, name=f"{fold_group} fold {output_directory.name}", group=fold_group)
            config["out"] = str(output_directory.parents[1])
        with open_run(trainer, output_directory, self.identity, config, wandb_options, overwrite) as wandb_run:
            trainer.fit(module, datamodule, ckpt_path=resume_path, weights_only=True)
            if exporter.validated_step != trainer.global_step:  # max_steps can end training between two validations
                trainer.limit_val_batches = trainer.limit_val_batches or 1.0
                trainer.validate(module, datamodule, verbose=False)
            metrics = self._collect_metrics(exporter, datamodule, is_fold=bool(fold_group))
            if wandb_run:
                with tolerate_wandb_failure("log the confusion matrix"):
                    log_confusion(wandb_run, metrics.labels, metrics.best.to_dict())
            # The metrics file marks a run as finished, so fast_dev_run does not write it.
            if trainer.is_global_zero and not recipe.trainer.get("fast_dev_run"):
                write_json(metrics_path, metrics.to_dict())
        log_fit_metrics(metrics, output_directory)
        _raise_pending_interruption(trainer, checkpoint_callback.signal_number)
        return metrics

    def _build_module(self, encoder_cache: EncoderOutputCache | None) -> FineTuner:
        recipe = self.recipe
        class_weights = None
        if recipe.data.class_weights:
            class_weights = compute_class_weights(self.splits, self.classifier.classes)
        return FineTuner(
            self.classifier, recipe.optimizer, recipe.seed, recipe.model.schedule, class_weights, encoder_cache
        )

    def _build_datamodule(self) -> TrainingData:
        return TrainingData(
            self.classifier,
            self.splits.train,
            self.splits.validation,
            self.recipe.data.batch_size,
            self.max_length,
            self.recipe.seed,
            self.splits.fold,
        )

    def _collect_metrics(self, exporter: ExportBest, datamodule: TrainingData, is_fold: bool) -> FitMetrics:
        result = exporter.best_result
        if result is None and is_fold:  # a collapsed fold has no model, but its score is included in the mean
            result = exporter.last_result
        if result is None:
            raise InputError(
                f"Training {exporter.failure or COLLAPSE_REASON} before any model was exported. Try a lower "
                "--optimizer.lr or another --seed, or with rare classes --data.class_weights. "
                "Add --overwrite to use the same output directory."
            )
        return FitMetrics(
            labels=self.classifier.classes,
            train_rows=len(self.splits.train),
            train_rows_cut=int(datamodule.training_set.tokens.truncated_mask.sum()),
            max_length=self.max_length,
            validation_rows=len(self.splits.validation),
            steps=self.trainer.global_step,
            chosen_by=self.recipe.metric,
            best=result,
            is_exported=exporter.best_result is not None,
        )


def _augment_splits(augmenter: Augmenter, splits: Splits, trainer: L.Trainer) -> Splits:
    plan = augmenter.plan_translation(splits)
    log.info("%s", plan.format_summary())
    quiet = not (plan.uncached_sentence_count and trainer.is_global_zero and trainer.progress_bar_callback)
    strategy: Any = trainer.strategy
    is_launcher = trainer.world_size > 1 and not strategy.cluster_environment.creates_processes_externally
    device = str(strategy.root_device)
    return augmenter.augment_splits(
        splits, device, plan.uncached_sentence_count, quiet, trainer.world_size, is_launcher
    )


def _prepare_resume(trainer: L.Trainer, checkpoint_path: Path) -> None:
    verify_ckpt(checkpoint_path)
    checkpoint = read_ckpt(checkpoint_path)
    log.info("Resuming %s from step %d.", checkpoint_path, checkpoint["global_step"])
    # The saved position is a batch index, and the number of batches per step depends on the devices.
    trainer.accumulate_grad_batches = checkpoint["xnli_tta"]["accumulate"]


def _raise_pending_interruption(trainer: L.Trainer, signal_number: int) -> None:
    """Raise SystemExit on every rank if any rank received a signal during the last validation."""
    rank_signal = torch.tensor(signal_number, device=trainer.strategy.root_device)
    received_signal = int(trainer.strategy.reduce(rank_signal, reduce_op="max"))
    if received_signal:
        raise create_interruption(trainer, received_signal)
