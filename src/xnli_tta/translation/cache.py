"""The on-disk translation cache.

Each process appends to its own log and reads all logs, without locks. That keeps the cache consistent on a
network file system and under SIGKILL.
"""

import logging
import os
import tempfile
import time
import uuid
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from filelock import FileLock

from xnli_tta.core.storage import FORMAT_VERSION, get_cache_directory
from xnli_tta.errors import InputError
from xnli_tta.translation.cache_log import CacheEntry, CacheLog, get_sentence_key, has_valid_checksum, hash_sentence
from xnli_tta.translation.checks import TranslationOutput

log = logging.getLogger(__name__)

MAX_LOG_COUNT = 16
REJECTED_SUFFIX = ".rejected"  # an empty file, named by the hash of a rejected output


class Cache:
    """The translations of one model revision, with one set of decoding settings, for one pair of languages.

    With `track_sources`, entries store their source sentence and can be found by output. The caches named by
    `aliases` are read too.
    """

    def __init__(self, name: str, track_sources: bool = False, aliases: Sequence[str] = ()) -> None:
        self.directory = get_cache_directory() / "translations" / f"v{FORMAT_VERSION}" / name
        self.directories = [*map(self.directory.with_name, aliases), self.directory]  # the last is the write target
        self.track_sources = track_sources
        self.active_log_path: Path | None = None
        self.logs: dict[Path, CacheLog] = {}
        self.temporary_directory: tempfile.TemporaryDirectory[str] | None = None
        if len(list(self.directory.glob("*.log"))) > MAX_LOG_COUNT:
            # The cache may be read-only or full, or another process may be compacting it.
            with suppress(OSError), FileLock(self.directory / ".compaction.lock", blocking=False):
                _compact_logs(self.directory)

    def get_outputs(self, sentences: Iterable[str]) -> dict[str, TranslationOutput]:
        """Return each cached sentence's oldest output, so that all processes use the same output."""
        return {sentence: entries[0].output for sentence, entries in self.find_entries(sentences).items()}

    def find_entries(self, sentences: Iterable[str]) -> dict[str, list[CacheEntry]]:
        """Return each cached sentence's entries, oldest first."""
        sentence_by_hash = {hash_sentence(sentence): sentence for sentence in sentences}
        keys = set(map(get_sentence_key, sentence_by_hash.values()))
        entries: dict[str, list[CacheEntry]] = {}
        for entry in self._read_logs(lambda cache_log: cache_log.find_sentence_offsets(keys)):
            if entry.sentence_hash in sentence_by_hash:
                entries.setdefault(sentence_by_hash[entry.sentence_hash], []).append(entry)
        return entries

    def count_outputs(self, output_hashes: Collection[int]) -> tuple[dict[int, int], int]:
        """Return the number of lines with each output, and the total line count."""
        self._read_logs(lambda _: ())  # updates the indices
        counts = dict.fromkeys(output_hashes, 0)
        for cache_log in self.logs.values():
            for output_hash, offsets in cache_log.output_index.find_offsets(output_hashes).items():
                counts[output_hash] += len(offsets)
        return counts, sum(cache_log.line_count for cache_log in self.logs.values())

    def sample_entries(self, output_hashes: Collection[int], max_count: int) -> list[CacheEntry]:
        """Return the last `max_count` entries of each log for each output."""
        return self._read_logs(lambda cache_log: cache_log.find_output_offsets(output_hashes, max_count))

    def list_rejected_output_ids(self) -> set[str]:
        return {path.stem for path in self._list_files(f"*{REJECTED_SUFFIX}")}

    def mark_output_rejected(self, output_id: str) -> None:
        self._write_with_fallback(lambda directory: (directory / f"{output_id}{REJECTED_SUFFIX}").touch())

    def add_outputs(self, outputs: Mapping[str, TranslationOutput]) -> None:
        lines = b"".join(
            CacheEntry(hash_sentence(sentence), output, sentence if self.track_sources else None).format_line()
            for sentence, output in outputs.items()
        )
        if lines:
            self._write_with_fallback(lambda directory: self._append_lines(directory, lines))

    def _list_files(self, pattern: str) -> list[Path]:
        return [path for directory in self.directories for path in sorted(directory.glob(pattern))]

    def _read_logs(self, select_offsets: Callable[[CacheLog], Iterable[int]]) -> list[CacheEntry]:
        paths = self._list_files("*.log")
        self.logs = {path: self.logs.get(path) or CacheLog(path, self.track_sources) for path in paths}
        entries: list[CacheEntry] = []
        for cache_log in self.logs.values():
            try:
                cache_log.update_index()
                entries += cache_log.read_entries(select_offsets(cache_log))
            except PermissionError:  # another user's log in a shared cache
                continue
            except OSError:
                if self._list_files("*.log") == paths:
                    raise
                return self._read_logs(select_offsets)  # another process compacted the logs
        return entries

    def _append_lines(self, directory: Path, lines: bytes) -> None:
        path = self.active_log_path
        self.active_log_path = None  # a failed write may leave a partial line, so the next write starts a new log
        if path is None:
            path = directory / _create_log_name(str(time.time_ns()))
            path.touch()
        with suppress(FileNotFoundError), open(os.open(path, os.O_WRONLY | os.O_APPEND), "wb") as file:  # noqa: PTH123
            file.write(lines)
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            self.active_log_path = path
        else:  # a compaction renamed the log, and may have read it before this write
            self._append_lines(directory, lines)

    def _write_with_fallback(self, write: Callable[[Path], None]) -> None:
        """Call `write` on the cache directory or, if that is read-only or full, on a temporary directory."""
        directory = self.directories[-1]
        try:
            directory.mkdir(parents=True, exist_ok=True)
            write(directory)
        except OSError as error:
            if self.temporary_directory:
                raise InputError(
                    f"Cannot write translations to {self.directory} or {directory}: {error.strerror}. Free disk "
                    "space, or set XNLI_TTA_CACHE to a writable directory."
                ) from error
            log.warning(
                "Cannot write to the translation cache %s: %s. New translations are discarded when this process "
                "exits. Set XNLI_TTA_CACHE to a writable directory to store them.",
                directory,
                error.strerror,
            )
            self.temporary_directory = tempfile.TemporaryDirectory(prefix="xnli_tta-")
            self.directories.append(Path(self.temporary_directory.name))
            self.active_log_path = None
            self._write_with_fallback(write)


def _create_log_name(timestamp: str) -> str:
    """Return a unique name that sorts by `timestamp`. The oldest log's translation of a sentence takes precedence."""
    return f"{timestamp}-{uuid.uuid4().hex[:8]}.log"


def _create_sibling_path(log_path: Path) -> Path:
    """Return a new log path with the timestamp of `log_path`."""
    timestamp = log_path.name.partition("-")[0]
    return log_path.with_name(_create_log_name(timestamp))


def _compact_logs(directory: Path) -> None:
    """Merge the logs, discarding corrupt lines. Every entry remains readable if this is interrupted."""
    for stale_path in directory.glob("*.tmp"):
        stale_path.unlink()
    # A writer never reopens a renamed log, and repeats a write that was concurrent with the rename.
    paths = [path.rename(_create_sibling_path(path)) for path in sorted(directory.glob("*.log"))]
    if len(paths) < 2:
        return
    merged_path = _create_sibling_path(paths[0])
    staged_path = merged_path.with_suffix(".tmp")
    try:
        with staged_path.open("wb") as merged_file:
            for path in paths:
                with path.open("rb") as file:
                    merged_file.writelines(map(_upgrade_line, file))
            merged_file.flush()
            os.fsync(merged_file.fileno())
        staged_path.rename(merged_path)
    finally:
        staged_path.unlink(missing_ok=True)
    for path in paths:
        path.unlink()


def _upgrade_line(line: bytes) -> bytes:
    """Return `line` with a checksum, or empty bytes if it is corrupt."""
    if has_valid_checksum(line):
        return line
    entry = CacheEntry.parse_line(line)
    return entry.format_line() if entry else b""
