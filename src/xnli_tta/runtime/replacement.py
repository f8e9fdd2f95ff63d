"""Removing and replacing the files of a run, while preserving permissions, symbolic links and the user's files."""

import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from xnli_tta.core.ownership import MANIFEST_FILE, OUTPUT_FILES, find_files
from xnli_tta.core.storage import copy_permissions, write_atomically

REPLACEMENT_DIRECTORY = ".replacement"


def list_run_files(directory: Path, command: str) -> list[Path]:
    """Return the existing files that `command` writes, except its manifest and config."""
    return find_files(directory, OUTPUT_FILES[command])


def remove_run_files(directory: Path, paths: Iterable[Path]) -> None:
    """Remove `paths`, and the subdirectories of `directory` that become empty."""
    for path in paths:
        # A top-level symbolic link is preserved, so that the next write follows it.
        target_path = path.resolve() if path.parent == directory else path
        target_path.unlink(missing_ok=True)
        with suppress(OSError):  # not empty, or a symbolic link
            for parent in path.relative_to(directory).parents[:-1]:
                (directory / parent).rmdir()


@contextmanager
def preserve_permissions(directory: Path, paths: Iterable[Path]) -> Iterator[None]:
    """Restore the permissions of `paths` and their parents below `directory`, which the block may recreate."""
    entries = {entry for path in paths for entry in (path, *path.parents) if directory in entry.parents}
    stat_results = {entry: entry.stat() for entry in entries}
    try:
        yield
    finally:
        for entry, stat_result in stat_results.items():
            copy_permissions(stat_result, entry)


def publish_replacement(directory: Path, command: str) -> None:
    """Replace the files of `command` in `directory` with those under REPLACEMENT_DIRECTORY.

    Old part files are removed before the manifest changes and new parts are added after, so runs are never mixed.
    """
    replacement_directory = directory / REPLACEMENT_DIRECTORY
    old_paths = list_run_files(directory, command)
    new_names = [path.name for path in replacement_directory.iterdir() if path.is_file() and path.name != MANIFEST_FILE]
    obsolete_paths = [path for path in old_paths if str(path.relative_to(directory)) not in new_names]
    ordered_names = [*new_names, MANIFEST_FILE] if (directory / MANIFEST_FILE).exists() else [MANIFEST_FILE, *new_names]
    with preserve_permissions(directory, old_paths):
        remove_run_files(directory, obsolete_paths)
        for name in ordered_names:
            with write_atomically(directory / name) as staged_path:
                shutil.move(replacement_directory / name, staged_path)
        for path in list_run_files(replacement_directory, command):
            destination = directory / path.relative_to(replacement_directory)
            destination.parent.mkdir(parents=True, exist_ok=True)
            shutil.move(path, destination)
