"""Output directories: which run a directory contains, and whether a command may resume or replace it."""

import itertools
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from xnli_tta.core.ownership import CONFIG_FILE, MANIFEST_FILE, OUTPUT_FILES, find_files
from xnli_tta.core.redaction import redact_values
from xnli_tta.core.storage import (
    PRIVATE_DIRECTORY_MODE,
    is_utf8_path,
    read_versioned_json,
    recover_interrupted_write,
    remove_path,
    write_json,
    write_text,
)
from xnli_tta.errors import InputError
from xnli_tta.runtime.locks import LOCK_FILE, lock_directory
from xnli_tta.runtime.replacement import (
    REPLACEMENT_DIRECTORY,
    list_run_files,
    preserve_permissions,
    publish_replacement,
    remove_run_files,
)

MAX_LISTED_DIFFERENCES = 5
# Recorded but not compared: each value has separate part files, and earlier versions defaulted to true.
UNCOMPARED_SETTINGS = ("int8",)


@dataclass(frozen=True)
class RunIdentity:
    """The values that identify a run. The field names are the keys of run.json.

    To resume a run, `settings` must be equal. Keys, such as languages and views, may be added to `contents`.
    """

    command: str
    settings: Mapping[str, Any]
    contents: dict[str, str] = field(default_factory=dict)


def find_conflict(directory: Path, identity: RunIdentity) -> str | None:
    """Return the reason why the run of `identity` cannot write to `directory`, or None."""
    if not (directory / MANIFEST_FILE).exists():
        paths = find_files(directory, [CONFIG_FILE, *OUTPUT_FILES[identity.command]])
        file_names = [str(path.relative_to(directory)) for path in paths]
        return f"already contains {_format_names(file_names)}" if file_names else None
    stored_identity = _read_identity(directory)
    if stored_identity.command != identity.command:
        return f"contains the output of {stored_identity.command}"
    stored_settings, stored_contents = redact_values([stored_identity.settings, stored_identity.contents])
    settings, contents = redact_values([identity.settings, identity.contents])
    compared_keys = [key for key in stored_settings | settings if key not in UNCOMPARED_SETTINGS]
    changed_keys = [key for key in compared_keys if stored_settings.get(key) != settings.get(key)]
    if not changed_keys:
        changed_keys = [key for key, value in contents.items() if stored_contents.get(key, value) != value]
    if changed_keys:
        return f"contains a run that differs in: {_format_names(changed_keys)}"
    if omitted_keys := [key for key in stored_contents if key not in contents]:
        return f"contains languages or views that this command omits: {_format_names(omitted_keys)}"
    return None


def _format_names(names: list[str]) -> str:
    return ", ".join(names[:MAX_LISTED_DIFFERENCES])


def _read_identity(directory: Path) -> RunIdentity:
    manifest = read_versioned_json(directory / MANIFEST_FILE)
    expected_types = {"command": str, "settings": dict, "contents": dict}
    if not all(isinstance(manifest.get(key), expected_type) for key, expected_type in expected_types.items()):
        raise InputError(f"{directory / MANIFEST_FILE} is corrupt. Choose another --out, or remove {directory}.")
    return RunIdentity(manifest["command"], manifest["settings"], manifest["contents"])


def choose_run_directory(
    requested_directory: str | Path | None, default_directory: Path, identity: RunIdentity, overwrite: bool
) -> Path:
    """Return `requested_directory`, or if it is None, `default_directory`.

    The default has the suffix -2, -3, ... if that is necessary to avoid a conflict with `identity`.
    Every rank returns the same directory.
    """
    if requested_directory is None:
        base_name = re.sub(r"[^\w.-]+", "-", default_directory.name)
        directory_names = itertools.chain([base_name], (f"{base_name}-{suffix}" for suffix in itertools.count(2)))
        candidates = map(default_directory.with_name, directory_names)
        return next(candidate for candidate in candidates if not find_conflict(candidate, identity))
    directory = Path(requested_directory).expanduser()
    _validate_directory(directory, identity, overwrite)
    return directory


def _validate_directory(directory: Path, identity: RunIdentity, overwrite: bool) -> None:
    if identity.command == "fit" and not is_utf8_path(directory):
        raise InputError(f"--out {directory} is not UTF-8, so a tokenizer cannot be saved there. Choose another --out.")
    conflict = find_conflict(directory, identity)
    if conflict is None:
        return
    if not (directory / MANIFEST_FILE).exists():
        raise InputError(
            f"{directory} {conflict}, and no {MANIFEST_FILE} shows that xnli_tta wrote those files. "
            "Choose another --out, or move them: --overwrite replaces only the files of a run."
        )
    if _read_identity(directory).command != identity.command:
        raise InputError(f"{directory} {conflict}. Choose another --out.")
    if not overwrite:
        raise InputError(f"{directory} {conflict}. Choose another --out, or pass --overwrite to replace it.")


def get_working_directory(output_directory: Path, overwrite: bool) -> Path:
    """Return the directory that `tta-test` and `aggregate` write to inside `lock_run_directory`."""
    return output_directory / REPLACEMENT_DIRECTORY if overwrite else output_directory


@contextmanager
def lock_run_directory(
    directory: Path, identity: RunIdentity, config_yaml: str, overwrite: bool, active_fold_directory: Path | None = None
) -> Iterator[Callable[[], None]]:
    """Lock `directory` for this job and record the run in it. Call this on rank zero only.

    Call the yielded function once the job has passed validation. With `overwrite`, `fit` then removes the previous run,
    except `active_fold_directory`, which has a separate lock. The other commands write under `get_working_directory`,
    and the previous run remains until the block succeeds.
    """
    with lock_directory(directory, directory):
        _validate_directory(directory, identity, overwrite)  # another job may have finished since the first check
        top_level_names = {pattern.partition("/")[0] for pattern in OUTPUT_FILES[identity.command]}
        for name in {MANIFEST_FILE, CONFIG_FILE, *top_level_names}:
            recover_interrupted_write(directory / name)
        if not overwrite:
            with _resume_run(directory, identity, config_yaml):
                yield lambda: None
        elif identity.command == "fit":
            with preserve_permissions(directory, list_run_files(directory, identity.command)):
                yield partial(_restart_run, directory, identity, config_yaml, active_fold_directory)
        else:
            _prepare_replacement(directory / REPLACEMENT_DIRECTORY, identity, config_yaml)
            yield lambda: None
            publish_replacement(directory, identity.command)
        remove_path(directory / REPLACEMENT_DIRECTORY)


def _record_run(directory: Path, identity: RunIdentity, config_yaml: str) -> None:
    write_json(directory / MANIFEST_FILE, redact_values(vars(identity)))
    write_text(directory / CONFIG_FILE, config_yaml)


@contextmanager
def _resume_run(directory: Path, identity: RunIdentity, config_yaml: str) -> Iterator[None]:
    _record_run(directory, identity, config_yaml)
    try:
        yield
    finally:
        if not list_run_files(directory, identity.command):  # a corrected command must not conflict with an empty run
            remove_run_files(directory, [directory / CONFIG_FILE, directory / MANIFEST_FILE])


def _restart_run(directory: Path, identity: RunIdentity, config_yaml: str, active_fold_directory: Path | None) -> None:
    paths = list_run_files(directory, identity.command) + find_files(directory, [f"folds/[0-9]*/{LOCK_FILE}"])
    if active_fold_directory:
        paths = [path for path in paths if not path.is_relative_to(active_fold_directory)]
    remove_run_files(directory, paths)
    _record_run(directory, identity, config_yaml)


def _prepare_replacement(replacement_directory: Path, identity: RunIdentity, config_yaml: str) -> None:
    """Reuse an unfinished replacement with the same `identity`, so that the command resumes from its part files."""
    if find_conflict(replacement_directory, identity):
        remove_path(replacement_directory)
    replacement_directory.mkdir(PRIVATE_DIRECTORY_MODE, exist_ok=True)
    _record_run(replacement_directory, identity, config_yaml)
