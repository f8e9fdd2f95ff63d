"""The progress bar."""

import sys
import time
from typing import Any

import lightning as L
from lightning.pytorch.callbacks import ProgressBar
from tqdm import tqdm

TERMINAL_REFRESH_SECONDS = 0.2
LOG_FILE_REFRESH_SECONDS = 30


class JobProgressBar(ProgressBar):
    """One bar for the whole job, so that the time estimate covers all epochs."""

    def __init__(self) -> None:
        super().__init__()
        self.enabled = True
        self.bars: dict[str, tqdm] = {}

    def disable(self) -> None:
        self.enabled = False

    def enable(self) -> None:
        self.enabled = True

    def start_bar(self, name: str, unit: str, total: float, initial_count: int = 0, leave: bool = True) -> None:
        self.bars[name] = tqdm(
            desc=name,
            unit=unit,
            total=total,
            initial=initial_count,
            leave=leave,
            smoothing=0,
            delay=0.001,  # render at the first update, after the line that logs the device
            mininterval=TERMINAL_REFRESH_SECONDS if sys.stderr.isatty() else LOG_FILE_REFRESH_SECONDS,
            disable=not self.enabled,
        )

    def on_train_start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        self.start_bar("Training", "step", trainer.estimated_stepping_batches, trainer.global_step)

    def on_train_batch_end(self, trainer: L.Trainer, *_: Any) -> None:
        bar = self.bars["Training"]
        if self.enabled and time.time() - bar.last_print_t >= bar.mininterval:  # reading the loss synchronises the GPU
            metrics = trainer.progress_bar_metrics | {"train/loss": float(trainer.callback_metrics["train/loss"])}
            bar.set_postfix(metrics, refresh=False)
        bar.update(trainer.global_step - bar.n)

    def on_train_end(self, *_: Any) -> None:
        self.bars.pop("Training").close()

    def on_validation_start(self, *_: Any) -> None:
        self.start_bar("Validating", "batch", self.total_val_batches, leave=False)

    def on_validation_batch_end(self, *_: Any) -> None:
        self.bars["Validating"].update()

    def on_validation_end(self, *_: Any) -> None:
        self.bars.pop("Validating").close()

    def on_predict_start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        self.start_bar("Chunks", "chunk", sum(trainer.num_predict_batches))

    def on_predict_batch_end(self, *_: Any) -> None:
        self.bars["Chunks"].update()

    def on_predict_end(self, *_: Any) -> None:
        while self.bars:
            _name, bar = self.bars.popitem()
            bar.close()

    def on_exception(self, *_: Any) -> None:
        self.on_predict_end()
