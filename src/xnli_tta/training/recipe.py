"""The settings of `fit`, their data-dependent defaults, and the run identity."""

import math
from dataclasses import dataclass
from typing import Any

from xnli_tta.core.config import convert_to_config
from xnli_tta.core.storage import compute_fingerprint
from xnli_tta.data.examples import compute_table_fingerprint
from xnli_tta.model.checkpoints import Checkpoint
from xnli_tta.options import AugmentOptions, FitData, ModelOptions, MtOptions, OptimizerOptions, Schedule, WandbOptions
from xnli_tta.runtime.runs import RunIdentity
from xnli_tta.training.splits import Splits, TrainingSets

DEFAULT_EPOCHS = 2
MIN_STEPS = 120  # the epoch count of a small data set is increased to reach this, up to MAX_EPOCHS
MAX_EPOCHS = 10
MIN_EPOCH_STEPS_FOR_SPARSE_LOGGING = 100
MIN_EPOCH_STEPS_FOR_EXTRA_VALIDATION = 4000
# The Trainer options that affect the result. The other options select devices and logging.
RESULT_TRAINER_OPTIONS = (
    "max_epochs",
    "min_epochs",
    "max_steps",
    "min_steps",
    "max_time",
    "fast_dev_run",
    "overfit_batches",
    "limit_train_batches",
    "limit_val_batches",
    "val_check_interval",
    "check_val_every_n_epoch",
    "accumulate_grad_batches",
    "gradient_clip_val",
    "gradient_clip_algorithm",
    "callbacks",
)
RESULT_DATA_OPTIONS = ("batch_size", "class_weights", "held_out", "weights")  # table hashes cover the others


def choose_head_lr(optimizer: OptimizerOptions, head: str, schedule: Schedule) -> float:
    """Return `optimizer.head_lr` or its default. At 1e-3 the mean head underfits; higher rates degrade cls."""
    if optimizer.head_lr is not None:
        return optimizer.head_lr
    return 5e-3 if head == "mean" and schedule != "full" else 1e-3


@dataclass(frozen=True)
class Recipe:
    """A training configuration. The fields before `checkpoint` are the `fit` arguments and config.yaml keys."""

    model: ModelOptions
    data: FitData
    optimizer: OptimizerOptions
    trainer: dict[str, Any]
    wandb: WandbOptions
    seed: int
    folds: int | None
    augment: AugmentOptions
    translator: str
    mt: MtOptions
    checkpoint: Checkpoint  # the initial model
    datasets: TrainingSets

    @property
    def metric(self) -> str:
        """Return the logged name of the metric for model selection."""
        metric_name = self.optimizer.metric or ("accuracy" if self.datasets.is_published else "f1")
        return {"accuracy": "val/acc", "f1": "val/f1"}[metric_name]

    def get_config(self) -> dict[str, Any]:
        arguments = {name: value for name, value in vars(self).items() if name not in ("checkpoint", "datasets")}
        return convert_to_config(**arguments)

    def get_trainer_options(self, row_count: int) -> dict[str, Any]:
        steps_per_epoch = math.ceil(row_count / self.data.batch_size)
        has_step_limit = self.trainer.get("max_steps", -1) != -1
        defaults: dict[str, Any] = {
            "max_epochs": -1 if has_step_limit else self._choose_epoch_count(steps_per_epoch),
            "gradient_clip_val": 1.0,
            "log_every_n_steps": 10 if steps_per_epoch >= MIN_EPOCH_STEPS_FOR_SPARSE_LOGGING else 1,
        }
        if steps_per_epoch >= MIN_EPOCH_STEPS_FOR_EXTRA_VALIDATION:  # early stopping needs several validations
            defaults["val_check_interval"] = 0.25
        return defaults | self.trainer

    def _choose_epoch_count(self, steps_per_epoch: int) -> int:
        if self.model.schedule == "frozen":
            return MAX_EPOCHS
        epoch_count = DEFAULT_EPOCHS
        if not self.datasets.is_published:
            epoch_count = min(MAX_EPOCHS, max(DEFAULT_EPOCHS, math.ceil(MIN_STEPS / steps_per_epoch)))
        if self.model.schedule == "head-first":
            epoch_count += self.optimizer.head_epochs
        return epoch_count

    def get_settings(self) -> dict[str, Any]:
        """Return the settings that affect the result, by flag, without the seed and the paths."""
        config = self.get_config()
        settings = {f"--model.{key}": value for key, value in config["model"].items()}
        del settings["--model.name"]
        del settings["--model.gradient_checkpointing"]
        settings |= {f"--data.{key}": config["data"][key] for key in RESULT_DATA_OPTIONS}
        for section in ("optimizer", "augment"):
            settings |= {f"--{section}.{key}": value for key, value in config[section].items()}
        settings["--optimizer.head_lr"] = choose_head_lr(self.optimizer, self.model.head, self.model.schedule)
        for key, value in config["trainer"].items():
            if key in RESULT_TRAINER_OPTIONS:
                settings[f"--trainer.{key}"] = value
        settings["--folds"] = self.folds
        return settings

    def compute_fingerprint(self, encoder_fingerprint: str) -> str:
        """Return a hash that is equal for runs that differ only in their seed. It includes the repr of `mt`."""
        tables = [*self.datasets.tables, self.datasets.validation]
        table_fingerprints = [compute_table_fingerprint(table) for table in tables if table is not None]
        language_shares = None
        if self.datasets.language_shares is not None:
            language_shares = self.datasets.language_shares.to_dict()
        translation_settings = self.augment.is_enabled and (self.translator, self.mt)
        return compute_fingerprint(
            [encoder_fingerprint, table_fingerprints, language_shares, self.get_settings(), translation_settings]
        )

    def get_identity(self, weights_fingerprint: str, precision: str, splits: Splits) -> RunIdentity:
        settings = {"starting weights": weights_fingerprint, "--seed": self.seed, "--trainer.precision": precision}
        tables = {"training": splits.train, "validation": splits.validation, "fold": splits.fold}
        for name, table in tables.items():
            if table is not None:
                settings[f"{name} data"] = compute_table_fingerprint(table)
        return RunIdentity("fit", settings | self.get_settings())
