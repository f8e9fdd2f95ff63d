"""Building the Trainer from --trainer.* options: devices, precision, callbacks and checkpoint writing."""

import inspect
import logging
import re
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jsonargparse
import lightning as L
import torch
from lightning.pytorch.callbacks import ProgressBar
from lightning.pytorch.plugins.environments import ClusterEnvironment, SLURMEnvironment
from lightning.pytorch.plugins.io import TorchCheckpointIO
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from xnli_tta.core.devices import choose_device_type, choose_precision, prepare_process
from xnli_tta.core.storage import get_cache_directory, write_atomically
from xnli_tta.errors import InputError
from xnli_tta.options import require_at_least
from xnli_tta.runtime.cluster import choose_cluster_environment, validate_launch
from xnli_tta.runtime.progress import JobProgressBar
from xnli_tta.runtime.signals import StopOnSignal

IGNORED_WARNING_PATTERNS = (
    ".*your dataloader is not resumable",
    ".*smaller than the logging interval",
    "Couldn't infer the batch indices",
    ".*LeafSpec",
    "GPU available but not used",
    "Total length of .* across ranks is zero",
)
POSITIVE_OPTION_NAMES = ("accumulate_grad_batches", "check_val_every_n_epoch", "log_every_n_steps")


class AtomicCheckpointIO(TorchCheckpointIO):
    """Replaces Lightning's writer, which stages in the temporary directory and suppresses most permission errors."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        with write_atomically(Path(path), RuntimeError) as staged_path, staged_path.open("wb") as file:
            torch.save(checkpoint, file)


def build_trainer(options: dict[str, Any], callbacks: Sequence[L.Callback] = (), training: bool = False) -> L.Trainer:
    """Return a Trainer for the --trainer.* `options`, which may name classes as in LightningCLI."""
    prepare_process()
    _silence_lightning()
    try:
        user_arguments = _instantiate_options(options)
        trainer = L.Trainer(**_build_arguments(user_arguments, callbacks, training))
    except (jsonargparse.ArgumentError, MisconfigurationException, ValueError, RuntimeError) as error:
        raise InputError(f"--trainer: {error}") from error
    for name in POSITIVE_OPTION_NAMES:
        require_at_least(1, f"--trainer.{name}", user_arguments.get(name))
    validate_launch(trainer)
    if not trainer.is_global_zero:
        logging.getLogger("xnli_tta").setLevel(logging.ERROR)
    return trainer


def _silence_lightning() -> None:
    for logger_name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(logger_name).setLevel(logging.WARNING)
    for pattern in IGNORED_WARNING_PATTERNS:
        warnings.filterwarnings("ignore", pattern)


def _instantiate_options(options: dict[str, Any]) -> dict[str, Any]:
    if not options:
        return {}
    # Each parameter adds start-up time. A key may be nested (`logger.init_args`) or append to a list (`callbacks+`).
    option_names = {re.split(r"[.+]", key)[0] for key in options}
    unused_names: set[str | int] = {
        name for name in inspect.signature(L.Trainer).parameters if name not in option_names
    }
    parser = jsonargparse.ArgumentParser(exit_on_error=False)
    parser.add_class_arguments(L.Trainer, instantiate=False, skip=unused_names)
    arguments = dict(parser.instantiate(parser.parse_object(options, defaults=False)).items())
    # Depending on the order of a type union, the parser converts 1 (one batch) to 1.0 (all batches).
    for name, value in options.items():
        if type(value) is int and arguments.get(name) == value:
            arguments[name] = value
    return arguments


def _build_arguments(user_arguments: dict[str, Any], callbacks: Sequence[L.Callback], training: bool) -> dict[str, Any]:
    device_type = choose_device_type(user_arguments.get("accelerator", "auto"))
    arguments: dict[str, Any] = {
        "precision": choose_precision(device_type, training),
        "enable_checkpointing": False,
        "enable_model_summary": False,
        "num_sanity_val_steps": 0,
        **user_arguments,
        "callbacks": _build_callbacks(user_arguments, callbacks),
        "plugins": _build_plugins(user_arguments),
    }
    if arguments.get("logger") in (None, True):
        arguments["logger"] = False  # `open_run` adds the W&B logger
    if SLURMEnvironment.detect():
        # Lightning would save a requeued job to its root directory, and load that file into any later job there.
        arguments.setdefault("default_root_dir", get_cache_directory())
    return arguments


def _build_callbacks(user_arguments: dict[str, Any], command_callbacks: Sequence[L.Callback]) -> list[L.Callback]:
    callbacks = [*command_callbacks, StopOnSignal(), *_convert_to_list(user_arguments.get("callbacks"))]
    has_progress_bar = any(isinstance(callback, ProgressBar) for callback in callbacks)
    if user_arguments.get("enable_progress_bar") is not False and not has_progress_bar:
        callbacks.append(JobProgressBar())
    return callbacks


def _build_plugins(user_arguments: dict[str, Any]) -> list[Any]:
    plugins = [AtomicCheckpointIO(), *_convert_to_list(user_arguments.get("plugins"))]
    has_environment = any(isinstance(plugin, ClusterEnvironment) for plugin in plugins)
    if not has_environment and (environment := choose_cluster_environment()):
        plugins.append(environment)
    return plugins


def _convert_to_list(value: Any) -> list[Any]:
    if value is None:
        return []
    return value if isinstance(value, list) else [value]
