"""The Trainer's cluster environment under SLURM and torchrun, and validation of the launch."""

import os
import sys

import lightning as L
from lightning.pytorch.plugins.environments import (
    ClusterEnvironment,
    LightningEnvironment,
    SLURMEnvironment,
    TorchElasticEnvironment,
)

from xnli_tta.errors import InputError


def choose_cluster_environment() -> ClusterEnvironment | None:
    """Return the environment for a SLURM allocation, or None if Lightning's default detection is correct."""
    if not SLURMEnvironment.detect() or TorchElasticEnvironment.detect():
        return None
    if _is_interactive():
        return LightningEnvironment()
    return SLURMEnvironment(auto_requeue=False)


def validate_launch(trainer: L.Trainer) -> None:
    """Raise InputError unless each device has one process that runs the whole command."""
    # Only the spawn and fork launchers have this method, and they do not return the command's results from workers.
    if hasattr(trainer.strategy.launcher, "get_extra_results"):
        raise InputError("Several devices need --trainer.strategy ddp, from a script. In a notebook, use one device.")
    if _is_interactive():
        return
    if TorchElasticEnvironment.detect():
        _require_one_task_per_device(trainer, "WORLD_SIZE")
    elif SLURMEnvironment.detect():
        _require_one_task_per_device(trainer, "SLURM_NTASKS")
        if (task_count := int(os.environ["SLURM_NTASKS"])) > 1 and "SLURM_STEP_ID" not in os.environ:
            raise InputError(
                f"SLURM_NTASKS is {task_count}, but only this task is running. Start the command with srun."
            )


def _is_interactive() -> bool:
    """Return True in a notebook or REPL, which inherits SLURM_NTASKS from its allocation but is not a SLURM task."""
    return hasattr(sys, "ps1") or "ipykernel" in sys.modules


def _require_one_task_per_device(trainer: L.Trainer, variable_name: str) -> None:
    """Raise InputError unless `variable_name` equals the device count, or the ranks would block or repeat the job."""
    task_count = int(os.environ[variable_name])
    if task_count != trainer.num_devices * trainer.num_nodes:
        raise InputError(
            f"{variable_name} is {task_count}, but --trainer.devices {trainer.num_devices} times --trainer.num_nodes "
            f"{trainer.num_nodes} is not. Start one task for each device of each node."
        )
