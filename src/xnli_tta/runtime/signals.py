"""Stopping on SIGTERM and Ctrl-C, on every rank."""

import atexit
import os
import signal
import threading
from collections.abc import Callable
from functools import partial
from typing import NoReturn

import lightning as L

from xnli_tta.errors import Interrupted


class StopOnSignal(L.Callback):
    """Stops a prediction loop on SIGTERM, which Lightning ignores, and on SIGINT, for which it exits with status 1."""

    def on_predict_start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        handle_signals(trainer, partial(_raise_interruption, trainer))

    def on_exception(self, trainer: L.Trainer, pl_module: L.LightningModule, exception: BaseException) -> None:
        if trainer.strategy.launcher and not isinstance(exception, SystemExit):
            atexit.register(trainer.strategy.launcher.kill, signal.SIGKILL)  # otherwise the other ranks block


def handle_signals(trainer: L.Trainer, handler: Callable[[int], None]) -> None:
    """Install `handler` until the Trainer restores the previous handlers. Signals are forwarded to its child ranks."""
    if threading.current_thread() is not threading.main_thread():
        return
    signal_numbers = [signal.SIGTERM, signal.SIGINT]
    if "SLURM_JOB_ID" in os.environ:
        signal_numbers.append(signal.SIGUSR1)  # sent before the time limit
    for signal_number in signal_numbers:
        signal.signal(signal_number, partial(_forward_signal, trainer, handler))


def create_interruption(trainer: L.Trainer, signal_number: int) -> SystemExit:
    """Return a SystemExit that is non-zero on rank zero only, as the launcher kills rank zero if another fails."""
    return Interrupted(signal_number) if trainer.is_global_zero else SystemExit(0)


def _forward_signal(trainer: L.Trainer, handler: Callable[[int], None], signal_number: int, _frame: object) -> None:
    if trainer.strategy.launcher is not None:
        trainer.strategy.launcher.kill(signal_number)
    handler(signal_number)


def _raise_interruption(trainer: L.Trainer, signal_number: int) -> NoReturn:
    raise create_interruption(trainer, signal_number)
