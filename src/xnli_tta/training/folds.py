"""k-fold cross-validation. Each fold is scored by a model that was neither trained nor selected on it."""

import logging
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path

import numpy as np

from xnli_tta.core.config import dump_config
from xnli_tta.core.storage import remove_path, write_json
from xnli_tta.errors import InputError
from xnli_tta.model.metadata import METRICS_FILE
from xnli_tta.runtime.run_context import StartCallback
from xnli_tta.runtime.runs import choose_run_directory, lock_run_directory
from xnli_tta.training.augment import Augmenter
from xnli_tta.training.encoder_cache import EncoderOutputCache
from xnli_tta.training.job import TrainingJob
from xnli_tta.training.results import CrossValidationMetrics, FitMetrics, FoldStatistics

log = logging.getLogger(__name__)


def cross_validate(
    prepare_first_job: Callable[[], tuple[TrainingJob, Path]], augmenter: Augmenter | None, overwrite: bool
) -> Path:
    """Train every fold, and return the output directory, which `prepare_first_job` chooses.

    The first job is created here, so that no caller holds a reference to its model during the later folds.
    """
    job, output_directory = prepare_first_job()
    recipe = job.recipe
    is_global_zero = job.trainer.is_global_zero
    encoder_cache = EncoderOutputCache()
    wandb_group = recipe.wandb.group or output_directory.absolute().name
    fold_directories = [output_directory / "folds" / str(index + 1) for index in range(recipe.folds or 0)]
    fold_metrics = []
    with ExitStack() as stack:
        if is_global_zero:
            config_yaml = dump_config(recipe.get_config() | {"out": str(output_directory)})
            directory_lock = lock_run_directory(
                output_directory, job.identity, config_yaml, overwrite, fold_directories[0]
            )
            start_run = stack.enter_context(directory_lock)
            job.trainer.callbacks.insert(0, StartCallback(start_run))  # type: ignore[attr-defined]
        for fold_index, fold_directory in enumerate(fold_directories):
            log.info("Fold %d of %d.", fold_index + 1, recipe.folds)
            if fold_index:
                del job  # free the model before the next one loads
                splits = recipe.datasets.create_splits(recipe.seed, fold_index, recipe.folds)
                job = TrainingJob.from_recipe(recipe, splits, augmenter)
            choose_run_directory(fold_directory, fold_directory, job.identity, overwrite)
            fold_metrics.append(job.train_model(fold_directory, overwrite, encoder_cache, wandb_group))
            if is_global_zero:
                remove_path(fold_directory / "last.ckpt")
        if is_global_zero and not recipe.trainer.get("fast_dev_run"):
            summary = summarise_folds(fold_metrics)
            write_json(output_directory / METRICS_FILE, asdict(summary))
            accuracy_text = _format_percentage(summary.accuracy)
            log.info(
                "Over %d folds: accuracy %s, macro F1 %s.", recipe.folds, accuracy_text, _format_percentage(summary.f1)
            )
    return output_directory


def summarise_folds(fold_metrics: list[FitMetrics]) -> CrossValidationMetrics:
    validation_scores = {
        fold_number: metrics.best.scores[metrics.chosen_by]
        for fold_number, metrics in enumerate(fold_metrics, start=1)
        if metrics.is_exported
    }
    if not validation_scores:
        raise InputError("Every fold collapsed to one class. Try a lower --optimizer.lr, with --overwrite.")
    best_fold_number = max(validation_scores, key=validation_scores.__getitem__)
    return CrossValidationMetrics(
        labels=fold_metrics[0].labels,
        model=f"folds/{best_fold_number}/model",
        accuracy=_compute_statistics(fold_metrics, "fold/acc"),
        f1=_compute_statistics(fold_metrics, "fold/f1"),
        loss=_compute_statistics(fold_metrics, "fold/loss"),
    )


def _compute_statistics(fold_metrics: list[FitMetrics], metric_name: str) -> FoldStatistics:
    values = [metrics.best.scores[metric_name] for metrics in fold_metrics]
    return FoldStatistics(float(np.mean(values)), float(np.std(values, ddof=1)), values)


def _format_percentage(statistics: FoldStatistics) -> str:
    return f"{100 * statistics.mean:.1f} ± {100 * statistics.sd:.1f}"
