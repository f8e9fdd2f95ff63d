"""Distributing the translation of training data across ranks, before they have a process group.

The rendezvous has a timeout of 30 minutes. So each rank locks and computes any block that is still unlocked,
and the ranks finish at most one block apart. They exchange the results as files, and so train on identical rows.
"""

import gzip
import json
import zlib
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from xnli_tta.core.storage import get_cache_directory, write_atomically
from xnli_tta.errors import InputError


def compute_shared_blocks(blocks: Mapping[str, Callable[[], Any]], reuse_results: bool = True) -> dict[str, Any]:
    """Return each block's JSON result, computing only the blocks that no other process computes.

    A block's key must determine its input. Without `reuse_results`, results of earlier processes are replaced.
    """
    cache_directory = get_cache_directory() / "augment"
    try:
        cache_directory.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(
            f"Cannot create {cache_directory}: {error.strerror}. With several devices, --augment needs "
            "XNLI_TTA_CACHE to be a writable directory that all nodes share."
        ) from error
    results: dict[str, Any] = {}
    for blocking in (False, True):  # first the unlocked blocks, then those that another process has locked
        for key in [key for key in blocks if key not in results]:
            result_path = cache_directory / f"{key}.json.gz"
            with suppress(Timeout), FileLock(cache_directory / f"{key}.lock", blocking=blocking):
                result = _read_result(result_path) if reuse_results else None
                if result is None:
                    content = json.dumps(blocks[key]()).encode()
                    with write_atomically(result_path) as staged_path:
                        staged_path.write_bytes(gzip.compress(content, compresslevel=1))
                    result = json.loads(content)
                results[key] = result
    return results


def _read_result(path: Path) -> Any:
    """Return the JSON content of `path`, or None if the file is missing or corrupt."""
    try:
        return json.loads(gzip.decompress(path.read_bytes()))
    except OSError, EOFError, zlib.error, ValueError:
        return None
