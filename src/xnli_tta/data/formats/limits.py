"""The limit on the decompressed size of a file."""

import gzip
import os
from typing import IO

from xnli_tta.errors import InputError

MAX_EXPANSION_RATIO = 100  # text compresses about 3 to 10 times, and a workbook's XML up to about 30 times
MIN_EXPANSION_LIMIT = 64_000_000  # bytes, regardless of the compressed size
READ_SIZE = 1 << 20


def get_expansion_limit(file: IO[bytes]) -> int:
    compressed_size = file.seek(0, os.SEEK_END)
    file.seek(0)
    return max(MIN_EXPANSION_LIMIT, MAX_EXPANSION_RATIO * compressed_size)


def require_within_limit(expanded_size: int, limit: int, location: str) -> None:
    if expanded_size > limit:
        raise InputError(
            f"{location} expands to over {limit // 1_000_000:,} MB. The limit for a compressed file is "
            f"{MAX_EXPANSION_RATIO} times its size, or {MIN_EXPANSION_LIMIT // 1_000_000} MB if that is more. "
            "If the content is intended, save it as an uncompressed CSV or JSONL file."
        )


def open_gzip(file: IO[bytes], location: str) -> gzip.GzipFile:
    """Return a gzip stream of `file` after measuring its expanded size, which the trailer stores modulo 2**32."""
    limit = get_expansion_limit(file)
    stream = gzip.GzipFile(fileobj=file, mode="rb")
    while stream.read(READ_SIZE):
        require_within_limit(stream.tell(), limit, location)
    stream.seek(0)
    return stream
