"""Short checksums of files, by which a state knows their content wherever they are copied to."""

import zlib
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache

import xxhash

from batchwell_server.sources.extents import File
from batchwell_server.sources.places import fetch, local
from batchwell_server.sources.urls import scheme_of

# For a file in a store, which would cost a request.
NO_MARK = 0

# Every job reads so much before its first batch, or the least of each file if that is more.
_BYTES_PER_JOB = 32 << 20
LEAST_BYTES, MOST_BYTES = 4 << 10, 16 << 20
_PIECE_BYTES = 256 << 10
_THREADS = 8


def mark_bytes_for(files: int) -> int:
    """How much of each file is read.

    >>> mark_bytes_for(1) >> 20, mark_bytes_for(600) >> 10, mark_bytes_for(30_000) >> 10
    (16, 32, 4)
    """
    return min(max(_BYTES_PER_JOB >> (files - 1).bit_length(), LEAST_BYTES), MOST_BYTES)


def marks_of(files: Sequence[File], mark_bytes: int) -> list[int]:
    """Each is of the whole of a small file, and of pieces from the first byte to the last of a larger one.

    gzip's own checksum of the content is in its last bytes, and a Parquet file's statistics are too.
    """

    def of_share(first: int) -> list[int]:
        return [_mark(file, mark_bytes) for file in files[first::_THREADS]]

    marks = [NO_MARK] * len(files)
    with ThreadPoolExecutor(_THREADS) as threads:
        for first, share in enumerate(threads.map(of_share, range(min(_THREADS, len(files))))):
            marks[first::_THREADS] = share
    return marks


def time_mark(file: File, mark_bytes: int) -> int:
    """Of its modification time or ETag, which a copy changes too. 0 if its mark is of all of it."""
    index = time_mark(file.index, mark_bytes) if file.index else 0
    if file.size <= mark_bytes and not scheme_of(file.url):
        return index
    version = file.version if scheme_of(file.url) else local.without_change_time(file.version)
    return (zlib.crc32(version.encode()) ^ index) & 0xFFFF


@lru_cache(maxsize=1 << 16)
def _mark(file: File, mark_bytes: int) -> int:
    if scheme_of(file.url):
        return NO_MARK
    hasher = xxhash.xxh3_64(seed=_mark(file.index, mark_bytes) if file.index else 0)
    size = min(mark_bytes // 2, _PIECE_BYTES)
    starts: Iterable[int] = range(0, file.size, size)
    if file.size > mark_bytes:
        pieces = mark_bytes // size
        starts = ((file.size - size) * piece // (pieces - 1) for piece in range(pieces))
    for start in starts:
        hasher.update(fetch(file, start, start + size))
    return hasher.intdigest() >> 32 or 1
