"""Requeueing of a SLURM job that is interrupted by its time limit."""

import logging
import os
import signal
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager

from xnli_tta.errors import Interrupted

log = logging.getLogger(__name__)


@contextmanager
def requeue_at_time_limit(overwrite: bool) -> Iterator[None]:
    """Requeue the job if SIGUSR1 interrupts the block. Only rank zero raises `Interrupted`, after checkpointing."""
    try:
        yield
    except Interrupted as interruption:
        if "SLURM_JOB_ID" in os.environ and interruption.code == 128 + signal.SIGUSR1:
            _requeue_job(os.environ["SLURM_JOB_ID"], overwrite)
        raise


def _requeue_job(job_id: str, overwrite: bool) -> None:
    if overwrite:
        log.warning("Job %s is not requeued, as --overwrite would restart it. Submit it without that flag.", job_id)
        return
    log.info("Requeueing job %s.", job_id)
    try:
        subprocess.run(["scontrol", "requeue", job_id], check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        log.warning("Cannot requeue job %s: %s. Submit it again to resume.", job_id, error)
