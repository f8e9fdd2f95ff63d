"""Atomic writes, fingerprints and format versions."""

import glob
import hashlib
import json
import os
import shutil
import stat
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import pandas as pd
import platformdirs
import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

from xnli_tta.core.ownership import MODEL_FILES, find_files
from xnli_tta.errors import InputError

FORMAT_VERSION = 1
PRIVATE_DIRECTORY_MODE = 0o700


class CorruptFileError(InputError):
    """A file that xnli_tta wrote fails its checksum or cannot be decoded."""


def get_cache_directory() -> Path:
    return Path(os.environ.get("XNLI_TTA_CACHE") or platformdirs.user_cache_dir("xnli_tta"))


def remove_path(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def is_utf8_path(path: Path) -> bool:
    return os.fsencode(path).decode(errors="replace") == str(path)


def _resolve_symlink(path: Path) -> Path:
    return path.resolve() if path.is_symlink() or path.name in ("", "..") else path


@contextmanager
def write_atomically(path: Path, error_type: type[Exception] = OSError, fsync: bool = True) -> Iterator[Path]:
    """Yield a private path at which to write a file or a directory, which replaces `path` if the block succeeds.

    A symbolic link at `path` is followed, and existing permissions are preserved. A directory retains every entry
    that is not in MODEL_FILES. `error_type` is the exception that the block's writer raises instead of OSError.
    """
    target_path = _resolve_symlink(path)
    staging_directory = target_path.with_name(f".{target_path.name}.{uuid.uuid4().hex[:8]}.tmp")
    staged_path = staging_directory / target_path.name
    try:
        if target_path.exists() and not (target_path.is_file() or target_path.is_dir()):
            raise InputError(f"Cannot write {path}: {target_path} is a device or a pipe. Choose a regular file.")
        staging_directory.mkdir(PRIVATE_DIRECTORY_MODE, parents=True)
        yield staged_path
        for entry in [*staged_path.rglob("*"), staged_path]:
            if fsync and entry.is_file():  # without fsync, a power failure could leave the new name on an empty file
                with entry.open("rb+") as file:
                    os.fsync(file.fileno())
            existing_path = target_path / entry.relative_to(staged_path)
            if existing_path.exists():
                copy_permissions(existing_path.stat(), entry)
        if staged_path.is_dir() and target_path.is_dir():
            _replace_directory(staged_path, target_path, staging_directory.with_suffix(".old"))
        else:
            staged_path.replace(target_path)
    except (OSError, error_type) as error:
        reason = getattr(error, "strerror", None) or getattr(error.__context__, "strerror", None) or error
        raise InputError(
            f"Cannot write {path}: {reason}. Existing files are unchanged. Check the free disk space and permissions."
        ) from error
    finally:
        shutil.rmtree(staging_directory, ignore_errors=True)


def copy_permissions(source_status: os.stat_result, path: Path) -> None:
    """Apply the mode, group and owner in `source_status` to `path`, if the user and file system permit it."""
    with suppress(OSError):
        os.chown(path, -1, source_status.st_gid)
        os.chown(path, source_status.st_uid, -1)
    with suppress(OSError):
        path.chmod(stat.S_IMODE(source_status.st_mode))


def _replace_directory(staged_path: Path, target_directory: Path, backup_directory: Path) -> None:
    """Move `target_directory` to `backup_directory` first, because a rename cannot replace a directory.

    No cleanup handler deletes `backup_directory`.
    """
    target_directory.rename(backup_directory)
    try:
        staged_path.rename(target_directory)
    except OSError:
        backup_directory.rename(target_directory)
        raise
    try:
        _merge_backup(backup_directory, target_directory)
    except OSError as error:
        raise InputError(
            f"{target_directory} was written, but its other files could not be moved back from {backup_directory}: "
            f"{error.strerror}. Move them, and delete that directory."
        ) from error


def _merge_backup(backup_directory: Path, target_directory: Path) -> None:
    """Move the user's files from `backup_directory` to `target_directory`, and delete the rest."""
    for path in find_files(backup_directory, MODEL_FILES):
        if not path.parent.is_symlink():
            path.unlink()
    _move_missing_entries(backup_directory, target_directory)
    shutil.rmtree(backup_directory)


def _move_missing_entries(source_directory: Path, target_directory: Path) -> None:
    for entry in source_directory.iterdir():
        destination_path = target_directory / entry.name
        is_directory = entry.is_dir() and not entry.is_symlink()
        if is_directory and entry.name == "encoder" and not any(entry.iterdir()):
            continue  # it contained only MODEL_FILES, and its presence indicates a custom head
        if not destination_path.exists():
            entry.rename(destination_path)
        elif is_directory:
            _move_missing_entries(entry, destination_path)


def recover_interrupted_write(path: Path) -> None:
    """Finish or undo a killed process's replacement of `path`. The caller holds the lock for `path`."""
    target_path = _resolve_symlink(path)
    pattern = f".{glob.escape(target_path.name)}.{'[0-9a-f]' * 8}"
    for staging_directory in target_path.parent.glob(f"{pattern}.tmp"):
        remove_path(staging_directory)
    for backup_directory in target_path.parent.glob(f"{pattern}.old"):
        if target_path.exists():
            _merge_backup(backup_directory, target_path)
        else:
            backup_directory.rename(target_path)


def write_text(path: Path, text: str) -> None:
    """Write UTF-8. The surrogates of a file name that is not UTF-8 become escapes, which JSON reads back exactly."""
    with write_atomically(path) as staged_path:
        staged_path.write_text(text, encoding="utf-8", errors="backslashreplace")


def add_format_version(content: Mapping[str, Any]) -> dict[str, Any]:
    return {"format_version": FORMAT_VERSION, **content}


def check_version(content: dict[str, Any], path: Path) -> dict[str, Any]:
    version = content.get("format_version") if isinstance(content, dict) else None
    if version != FORMAT_VERSION:
        raise InputError(
            f"{path} has format version {version}; this release of xnli_tta reads {FORMAT_VERSION}. Use the release "
            "that wrote the file, or create it again with this release."
        )
    return content


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    write_text(path, json.dumps(add_format_version(content), indent=2, ensure_ascii=False, allow_nan=False) + "\n")


def read_json(path: Path) -> dict[str, Any]:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON: {error}. Restore the file, or create it again.") from error


def read_versioned_json(path: Path) -> dict[str, Any]:
    return check_version(read_json(path), path)


@contextmanager
def create_table(path: Path, schema: pa.Schema, compression: str = "snappy") -> Iterator[pq.ParquetWriter]:
    """Yield a writer of a Parquet file with page checksums. It stores no Arrow schema, so categories read as text."""
    with (
        write_atomically(path) as staged_path,
        staged_path.open("wb") as file,  # Arrow cannot open a path that is not UTF-8
        pq.ParquetWriter(file, schema, compression=compression, store_schema=False, write_page_checksum=True) as writer,
    ):
        yield writer


def write_table(path: Path, table: pd.DataFrame | pa.Table, metadata: Mapping[str, Any] | None = None) -> None:
    arrow_table = table if isinstance(table, pa.Table) else pa.Table.from_pandas(table, preserve_index=False)
    with create_table(path, arrow_table.schema) as writer:
        writer.write_table(arrow_table, row_group_size=100_000)
        writer.add_key_value_metadata({"xnli_tta": json.dumps(add_format_version(metadata or {}))})


@contextmanager
def open_table(path: Path) -> Iterator[tuple[pq.ParquetFile, dict[str, Any]]]:
    """Yield a Parquet file from `create_table`, and its metadata. Reading verifies the page checksums."""
    try:
        with (
            pa.OSFile(os.fsencode(path)) as source,
            pq.ParquetFile(source, pre_buffer=False, page_checksum_verification=True) as file,
        ):
            key_values = file.metadata.metadata or {}
            metadata = json.loads(key_values.get(b"xnli_tta", "{}"))
            yield file, check_version(metadata, path)
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError, OSError, UnicodeDecodeError, json.JSONDecodeError) as error:
        if getattr(error, "errno", None):  # Arrow reports corruption as an OSError without an errno
            raise
        raise CorruptFileError(f"{path} is corrupt. Remove it, and rerun the command that wrote it.") from error


def compute_file_fingerprint(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_64).hexdigest()


def compute_fingerprint(values: Iterable[Any]) -> str:
    """Hash strings, numbers and tuples of them by their `ascii` representation, and memory views by their bytes."""
    digest = xxhash.xxh3_64()
    for value in values:
        digest.update(value if isinstance(value, memoryview) else ascii(value).encode())
        digest.update(b"\0")
    return digest.hexdigest()
