"""Attaching a Trainer to a run: its locked output directory and its W&B logger."""

import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import lightning as L
from lightning.pytorch.loggers.logger import DummyLogger
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from xnli_tta.core.config import dump_config
from xnli_tta.errors import InputError
from xnli_tta.options import WandbOptions
from xnli_tta.runtime.runs import RunIdentity, lock_run_directory
from xnli_tta.runtime.tracking import TolerantWandbLogger, open_wandb_run


class StartCallback(L.Callback):
    """Calls `start_run` once, at prediction set-up or after the first training step.

    Until that call, it converts Lightning's configuration errors to InputError.
    """

    def __init__(self, start_run: Callable[[], None]) -> None:
        self.start_run = start_run
        self.has_started = False

    def setup(self, trainer: L.Trainer, pl_module: L.LightningModule, stage: str) -> None:
        if stage == "predict":  # precedes the search for finished part files
            self._start_once()

    def on_train_batch_end(self, *_: Any) -> None:
        self._start_once()

    def on_exception(self, trainer: L.Trainer, pl_module: L.LightningModule, exception: BaseException) -> None:
        if not self.has_started and _is_trainer_error(exception):
            raise InputError(f"--trainer: {exception}") from exception

    def _start_once(self) -> None:
        if not self.has_started:
            self.has_started = True
            self.start_run()


def _is_trainer_error(exception: BaseException) -> bool:
    """Return True if Lightning itself rejected an option, and False for an error from the model or the data."""
    if not isinstance(exception, MisconfigurationException | ValueError):
        return False
    module_names = [frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(exception.__traceback__)]
    return bool(module_names) and module_names[-1].startswith("lightning.")


@contextmanager
def open_run(
    trainer: L.Trainer,
    output_directory: Path,
    identity: RunIdentity,
    config: dict[str, Any],
    wandb_options: WandbOptions,
    overwrite: bool,
) -> Iterator[Any]:
    """On rank zero, lock `output_directory`, save `config` and yield the W&B run.

    Yield None on other ranks, and if --trainer.logger replaces W&B.
    """
    uses_wandb = (config["trainer"] or {}).get("logger") in (None, True)
    if not trainer.is_global_zero:
        if uses_wandb:
            trainer.logger = DummyLogger()  # callbacks that need a logger run on every rank
        yield None
        return
    with lock_run_directory(output_directory, identity, dump_config(config), overwrite) as start_run:
        trainer.callbacks.insert(0, StartCallback(start_run))  # type: ignore[attr-defined]
        if not uses_wandb:
            yield None
            return
        with open_wandb_run(wandb_options, output_directory, identity.command, config, overwrite) as wandb_run:
            trainer.logger = TolerantWandbLogger(experiment=wandb_run, save_dir=output_directory)
            yield wandb_run
