"""Detecting a cluster launcher without importing torch."""

import os


def is_multi_process_launch() -> bool:
    """Return True if torchrun or SLURM started several ranks, which only a Trainer can coordinate."""
    return any(os.environ.get(name, "1") != "1" for name in ("WORLD_SIZE", "SLURM_NTASKS"))
