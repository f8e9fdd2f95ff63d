"""File locks that grant one job exclusive access to an output directory or an output file."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from xnli_tta.core.ownership import get_fault_log_path
from xnli_tta.core.storage import PRIVATE_DIRECTORY_MODE, recover_interrupted_write, remove_path
from xnli_tta.errors import InputError

LOCK_FILE = ".lock"


@contextmanager
def lock_directory(directory: Path, output_path: Path, mode: int = 0o777) -> Iterator[None]:
    """Create `directory` with `mode` and acquire its lock. Error messages name `output_path`."""
    lock = FileLock(directory / LOCK_FILE)
    try:
        directory.mkdir(mode, parents=True, exist_ok=True)
        lock.acquire(blocking=False)
    except Timeout as error:
        raise InputError(f"Another job is writing to {output_path}. Wait for it, or choose another path.") from error
    except OSError as error:
        raise InputError(f"Cannot write {output_path}: {error.strerror or error}. Choose another path.") from error
    try:
        yield
    finally:
        lock.release()


def get_scratch_directory(output_path: Path) -> Path:
    return output_path.with_name(f".{output_path.name}.parts")


@contextmanager
def lock_output_file(output_path: Path) -> Iterator[None]:
    """Lock `output_path` for this job. Its private scratch directory remains only after a failure."""
    scratch_directory = get_scratch_directory(output_path)
    with lock_directory(scratch_directory, output_path, PRIVATE_DIRECTORY_MODE):
        with suppress(OSError):  # the file system may not support modes
            scratch_directory.chmod(PRIVATE_DIRECTORY_MODE)  # mkdir does not change an existing directory's mode
        recover_interrupted_write(output_path)
        recover_interrupted_write(get_fault_log_path(output_path))
        try:
            yield
            remove_path(scratch_directory)
        finally:
            if [path.name for path in scratch_directory.glob("*")] == [LOCK_FILE]:
                remove_path(scratch_directory)
