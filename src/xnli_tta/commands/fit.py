"""The `fit` command."""

from functools import partial
from pathlib import Path
from typing import Any

from xnli_tta.commands.paths import require_distinct_outputs
from xnli_tta.options import (
    AugmentOptions,
    FitData,
    ModelOptions,
    MtOptions,
    OptimizerOptions,
    WandbOptions,
    require_at_least,
    require_seed,
)
lazy from xnli_tta.core.hub import require_weights
lazy from xnli_tta.model.checkpoints import DEFAULT_DIRECTORY, Checkpoint, find_checkpoint
lazy from xnli_tta.runtime.runs import choose_run_directory
lazy from xnli_tta.training.augment import Augmenter
lazy from xnli_tta.training.folds import cross_validate
lazy from xnli_tta.training.job import TrainingJob
lazy from xnli_tta.training.recipe import Recipe
lazy from xnli_tta.training.slurm import requeue_at_time_limit
lazy from xnli_tta.training.splits import Splits, TrainingSets
lazy from xnli_tta.translation.translator import Translator


def fit(
    model: ModelOptions = ModelOptions(),
    data: FitData = FitData(),
    optimizer: OptimizerOptions = OptimizerOptions(),
    trainer: dict[str, Any] | None = None,
    wandb: WandbOptions = WandbOptions(),
    seed: int = 0,
    out: str | None = None,
    overwrite: bool = False,
    folds: int | None = None,
    augment: AugmentOptions = AugmentOptions(),
    translator: str = "marian",
    mt: MtOptions = MtOptions(),
    download_only: bool = False,
) -> Path | None:
    """Fine-tune an encoder. With no flags: mBERT on MNLI, validated on dev-matched.

    Args:
        trainer: Any option of Lightning's Trainer, as in --trainer.max_epochs 1.
        seed: The seed for the new head, the order of the examples, dropout, folds and any held-out rows.
        out: The output directory. Defaults to a subdirectory of checkpoints/ named after the model.
        overwrite: Replace the run in the output directory.
        folds: The number of stratified cross-validation folds of the first training set.
        translator: For --augment: marian (the routing table), a hub name or directory, or module:function.
        download_only: Download the models and data that this command needs, and exit.

    Returns:
        The output directory, or None after --download_only.
    """
    require_distinct_outputs("fit", locals())
    require_seed(seed)
    require_at_least(2, "--folds", folds)

    datasets = TrainingSets.from_options(data)
    splits = datasets.create_splits(seed, 0, folds)
    checkpoint = find_checkpoint(model.name)
    recipe = Recipe(
        model, data, optimizer, trainer or {}, wandb, seed, folds, augment, translator, mt, checkpoint, datasets
    )
    augmenter = None
    if augment.is_enabled:
        augmenter = Augmenter(augment, Translator(translator, mt, checkpoint.position_count), seed)
    _require_models(checkpoint, augmenter, splits, download_only)
    if download_only:
        return None

    prepare_job = partial(_prepare_job, recipe, splits, augmenter, out, overwrite)
    with requeue_at_time_limit(overwrite):
        if folds:
            return cross_validate(prepare_job, augmenter, overwrite)
        job, output_directory = prepare_job()
        job.train_model(output_directory, overwrite)
    return output_directory


def _require_models(checkpoint: Checkpoint, augmenter: Augmenter | None, splits: Splits, download_only: bool) -> None:
    """Report all unavailable models together, before any training or translation."""
    hub_names = [checkpoint.location] if checkpoint.is_on_hub else []
    if augmenter is None:
        require_weights(hub_names, (), download_only)
        return
    plan = augmenter.plan_translation(splits)
    require_weights(hub_names + plan.list_hub_models(download_only), plan.list_errors(), download_only)


def _prepare_job(
    recipe: Recipe, splits: Splits, augmenter: Augmenter | None, requested_directory: str | None, overwrite: bool
) -> tuple[TrainingJob, Path]:
    """Return the job and its output directory."""
    job = TrainingJob.from_recipe(recipe, splits, augmenter)
    default_directory = DEFAULT_DIRECTORY / recipe.checkpoint.short_name
    return job, choose_run_directory(requested_directory, default_directory, job.identity, overwrite)
