"""Run each benchmarked implementation in its own process, to isolate its memory usage and environment."""

import importlib
import multiprocessing
import os
import resource
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

# The allocator settings of xnli_tta's commands, which are also applied to the peers.
ALLOCATOR_ENVIRONMENT = {
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(1 << 30),
    "MALLOC_TOP_PAD_": str(64 << 20),
    "THP_MEM_ALLOC_ENABLE": "1",
}
TRAINER_ENVIRONMENTS = ({}, ALLOCATOR_ENVIRONMENT)  # the faster environment depends on the machine
# A child's peak memory starts at its parent's, so a small intermediate process starts the command.
LAUNCHER = """
import resource, subprocess, sys
status = subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL).returncode
print(status, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""
failed_requirements = []


def check_requirement(title, is_met):
    print(f"{title}: {'yes' if is_met else 'NO'}", flush=True)
    if not is_met:
        failed_requirements.append(title)


def exit_with_requirements():
    sys.exit("Failed requirements: " + "; ".join(failed_requirements) if failed_requirements else 0)


def call_with_peak_memory(function, *arguments):
    if isinstance(function, str):
        module_name, _, function_name = function.partition(".")
        function = getattr(importlib.import_module(module_name), function_name)
    with tempfile.TemporaryDirectory() as directory:
        results = function(*arguments, Path(directory))
    return *results, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


def measure_function(function, *arguments, **environment):
    """Return the tuple from `function(*arguments, temporary_directory)`, followed by its peak memory in GB.

    `function` may be a string, "module.function", which only the new process imports.
    """
    with (
        mock.patch.dict(os.environ, environment),
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor,
    ):
        return executor.submit(call_with_peak_memory, function, *arguments).result()


def measure_command(*arguments, status=0, **environment):
    """Return the seconds and the peak GB of an xnli_tta command line, which must exit with `status`."""
    command = [sys.executable, "-c", LAUNCHER, sys.executable, "-m", "xnli_tta", *map(str, arguments)]
    start_time = time.perf_counter()
    process = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    actual_status, peak_kilobytes = map(int, process.stdout.split())
    if actual_status != status:
        raise RuntimeError(process.stderr)
    return time.perf_counter() - start_time, peak_kilobytes * 1024 / 1e9


def list_pairs(rows):
    return list(zip(rows["premise"], rows["hypothesis"], strict=True))


def create_empty_cache(directory):
    """Return the environment for a cache with no translations. It links to the converted models."""
    directory.mkdir()
    (directory / "engines").symlink_to(Path(os.environ["XNLI_TTA_CACHE"], "engines").resolve())
    return {"XNLI_TTA_CACHE": str(directory)}
