"""One append-only file of the translation cache: its line format and its in-memory index.

A line is `SENTENCE_HASH CHECKSUM OUTPUT_HASH SOURCE<tab>OUTPUT`, where SOURCE and OUTPUT are JSON. Lines of the form
`SENTENCE_HASH<tab>OUTPUT`, which have no checksum, are read too, and compaction adds the checksum.
"""

import itertools
import json
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xxhash

from xnli_tta.translation.checks import TranslationOutput
from xnli_tta.translation.non_translations import get_output_key

INDEX_BUFFER_SIZE = 20_000
SENTENCE_HASH_END = 32
KEY_FIELD = slice(0, 16)
CHECKSUM_FIELD = slice(33, 49)
OUTPUT_HASH_FIELD = slice(50, 66)
SOURCE_START = 67


class CacheEntry(NamedTuple):
    sentence_hash: bytes
    output: TranslationOutput
    source: str | None  # stored for translator functions, so that outputs of separate calls can be compared

    @classmethod
    def parse_line(cls, line: bytes) -> CacheEntry | None:
        """Return the entry in `line`, or None if `line` is corrupt."""
        header, _, body = line.partition(b"\t")
        has_checksum = len(header) != SENTENCE_HASH_END
        if has_checksum and not has_valid_checksum(line):
            return None
        try:
            int(header[:SENTENCE_HASH_END], 16)  # validates the hash
            texts, truncated_flags, unknown_shares = json.loads(body)
            source = json.loads(header[SOURCE_START:]) if has_checksum else None
            is_complete = len(texts) == len(truncated_flags) == len(unknown_shares) > 0 and isinstance(texts[0], str)
        except ValueError, TypeError:
            return None
        if not is_complete:
            return None
        return cls(header[:SENTENCE_HASH_END], TranslationOutput(texts, truncated_flags, unknown_shares), source)

    def format_line(self) -> bytes:
        output_json = json.dumps([self.output.texts, self.output.truncated_flags, self.output.unknown_shares])
        content = f"{hash_output(self.output):016x} {json.dumps(self.source)}\t{output_json}\n".encode()
        return b"%s %s %s" % (self.sentence_hash, _compute_checksum(self.sentence_hash, content), content)


def hash_sentence(sentence: str) -> bytes:
    return xxhash.xxh3_128_hexdigest(sentence.encode()).encode()


def get_sentence_key(sentence: str) -> int:
    return int(hash_sentence(sentence)[KEY_FIELD], 16)


def hash_output(output: TranslationOutput) -> int:
    return xxhash.xxh3_64_intdigest(get_output_key(output.texts[0]).encode(errors="replace"))


def has_valid_checksum(line: bytes) -> bool:
    return line[CHECKSUM_FIELD] == _compute_checksum(line[:SENTENCE_HASH_END], line[OUTPUT_HASH_FIELD.start :])


def _compute_checksum(sentence_hash: bytes, content: bytes) -> bytes:
    return xxhash.xxh3_64_hexdigest(sentence_hash + content).encode()


class OffsetIndex:
    """A multimap from 64-bit keys to file offsets, using 16 bytes per entry."""

    def __init__(self) -> None:
        self.keys = np.empty(0, np.uint64)  # sorted
        self.offsets = np.empty(0, np.int64)
        self.buffer: dict[int, list[int]] = {}  # entries that are not yet merged into the arrays

    def add_offset(self, key: int, offset: int) -> None:
        self.buffer.setdefault(key, []).append(offset)
        if len(self.buffer) < INDEX_BUFFER_SIZE:
            return
        pairs = [(key, offset) for key in sorted(self.buffer) for offset in self.buffer[key]]
        keys = np.array([key for key, _ in pairs], np.uint64)
        indices = np.searchsorted(self.keys, keys, side="right")
        self.keys = np.insert(self.keys, indices, keys)
        self.offsets = np.insert(self.offsets, indices, [offset for _, offset in pairs])
        self.buffer.clear()

    def find_offsets(self, keys: Collection[int]) -> dict[int, list[int]]:
        """Return the offsets, in ascending order, of each of `keys` that is in the index."""
        offsets = {}
        if len(self.keys):
            key_array = np.fromiter(keys, np.uint64, len(keys))
            starts = np.searchsorted(self.keys, key_array, side="left").tolist()
            ends = np.searchsorted(self.keys, key_array, side="right").tolist()
            ranges = zip(keys, starts, ends, strict=True)
            offsets = {key: self.offsets[start:end].tolist() for key, start, end in ranges if start < end}
        for key in self.buffer.keys() & keys:
            offsets[key] = offsets.get(key, []) + self.buffer[key]
        return offsets


class CacheLog:
    """The offsets of a file's lines by sentence and, if `index_outputs`, by output. Texts are not kept in memory."""

    def __init__(self, path: Path, index_outputs: bool) -> None:
        self.path = path
        self.index_outputs = index_outputs
        self.indexed_size = 0
        self.line_count = 0
        self.sentence_index = OffsetIndex()
        self.output_index = OffsetIndex()

    def update_index(self) -> None:
        if self.path.stat().st_size == self.indexed_size:
            return
        with self.path.open("rb") as file:
            file.seek(self.indexed_size)
            for line in file:
                if not line.endswith(b"\n"):  # still being written, or its writer was killed
                    break
                self._index_line(line, self.indexed_size)
                self.indexed_size += len(line)
                self.line_count += 1

    def _index_line(self, line: bytes, offset: int) -> None:
        try:
            sentence_key = int.from_bytes(bytes.fromhex(line[KEY_FIELD].decode()))
        except ValueError:
            return
        self.sentence_index.add_offset(sentence_key, offset)
        if not self.index_outputs:
            return
        if has_valid_checksum(line):
            self.output_index.add_offset(int(line[OUTPUT_HASH_FIELD], 16), offset)
        elif entry := CacheEntry.parse_line(line):
            self.output_index.add_offset(hash_output(entry.output), offset)

    def find_sentence_offsets(self, sentence_keys: Collection[int]) -> Iterable[int]:
        return itertools.chain.from_iterable(self.sentence_index.find_offsets(sentence_keys).values())

    def find_output_offsets(self, output_hashes: Collection[int], max_count: int) -> list[int]:
        """Return the offsets of the last `max_count` lines of each output."""
        offsets_by_output = self.output_index.find_offsets(output_hashes)
        return [offset for offsets in offsets_by_output.values() for offset in offsets[-max_count:]]

    def read_entries(self, offsets: Iterable[int]) -> Iterator[CacheEntry]:
        """Yield the valid entries at `offsets`, in file order."""
        sorted_offsets = sorted(offsets)
        if not sorted_offsets:
            return
        with self.path.open("rb") as file:
            for offset in sorted_offsets:
                file.seek(offset)
                if entry := CacheEntry.parse_line(file.readline()):
                    yield entry
