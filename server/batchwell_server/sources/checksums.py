"""Short checksums of files, by which a saved state recognises their content after they are copied."""

import zlib
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache

import xxhash

from batchwell_server.sources.extents import File
from batchwell_server.sources.places import fetch, local
from batchwell_server.sources.urls import scheme_of

# For a remote file, whose checksum would cost a request.
NO_CHECKSUM = 0

# A job reads this much before its first batch, or `MIN_CHECKSUM_BYTES` of each file if that is more.
_BYTES_PER_JOB = 32 << 20
MIN_CHECKSUM_BYTES, MAX_CHECKSUM_BYTES = 4 << 10, 16 << 20
_PIECE_BYTES = 256 << 10
_THREADS = 8


def checksum_bytes_for(files: int) -> int:
    """How much of each file is read.

    >>> checksum_bytes_for(1) >> 20, checksum_bytes_for(600) >> 10, checksum_bytes_for(30_000) >> 10
    (16, 32, 4)
    """
    return min(max(_BYTES_PER_JOB >> (files - 1).bit_length(), MIN_CHECKSUM_BYTES), MAX_CHECKSUM_BYTES)


def checksums_of(files: Sequence[File], checksum_bytes: int) -> list[int]:
    """A checksum per file: of all of a small file, and of evenly spaced pieces of a larger one.

    The last piece is the file's end, which holds gzip's own checksum or Parquet's statistics.
    """

    def of_share(first: int) -> list[int]:
        return [_checksum(file, checksum_bytes) for file in files[first::_THREADS]]

    if len(files) == 1:  # Starting a thread takes longer than a checksum that is remembered.
        return of_share(0)
    checksums = [NO_CHECKSUM] * len(files)
    with ThreadPoolExecutor(_THREADS) as threads:
        for first, share in enumerate(threads.map(of_share, range(min(_THREADS, len(files))))):
            checksums[first::_THREADS] = share
    return checksums


def time_hash(file: File, checksum_bytes: int) -> int:
    """A hash of the modification time or ETag. It is 0 if the checksum covers the whole file."""
    index = time_hash(file.index, checksum_bytes) if file.index else 0
    if file.size <= checksum_bytes and not scheme_of(file.url):
        return index
    version = file.version if scheme_of(file.url) else local.without_change_time(file.version)
    return (zlib.crc32(version.encode()) ^ index) & 0xFFFF


@lru_cache(maxsize=1 << 16)
def _checksum(file: File, checksum_bytes: int) -> int:
    if scheme_of(file.url):
        return NO_CHECKSUM
    hasher = xxhash.xxh3_64(seed=_checksum(file.index, checksum_bytes) if file.index else 0)
    size = min(checksum_bytes // 2, _PIECE_BYTES)
    starts: Iterable[int] = range(0, file.size, size)
    if file.size > checksum_bytes:
        pieces = checksum_bytes // size
        starts = ((file.size - size) * piece // (pieces - 1) for piece in range(pieces))
    for start in starts:
        hasher.update(fetch(file, start, start + size))
    return hasher.intdigest() >> 32 or 1
