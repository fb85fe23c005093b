"""Open readers in the middle of an extent, kept so that its next chunk needs no reading from the start."""

import logging
import sys
import time
from collections.abc import Hashable, Iterator
from dataclasses import dataclass

from batchwell_server.sources.formats.blocks import Block

log = logging.getLogger(__name__)

# A reader that is closed too early has to decompress its file from the start, so these leave room for all
# that one job opens, even on a single worker.
MAX_READERS = 2048
MAX_BYTES = 1 << 30
# A reader counts as abandoned once this many others were returned after it, or fewer if the pool is full.
_IDLE_RETURNS = 8192
_SECONDS_BETWEEN_WARNINGS = 600


@dataclass(eq=False)
class Reader:
    key: Hashable
    blocks: Iterator[Block]
    # The index of the chunk that comes next.
    index: int = 0
    # An estimate of the memory that it holds, apart from pyarrow's.
    held_bytes: int = 0


class ReaderPool:
    """An LRU cache can't do this job: when extents are read in turn, it drops the reader that is next."""

    def __init__(self) -> None:
        self._by_key: dict[Hashable, list[Reader]] = {}
        # For each reader, the value of `_returns` when it was returned. The least recently used comes first.
        self._returned_at: dict[Reader, int] = {}
        self._returns = 0
        self._held_bytes = 0
        self._next_warning = 0.0

    def take(self, key: Hashable, index: int) -> Reader | None:
        """The furthest reader that is not past `index`."""
        fitting = [reader for reader in self._by_key.get(key, ()) if reader.index <= index]
        best = max(fitting, key=lambda reader: reader.index, default=None)
        if best:
            self._remove(best)
        return best

    def put(self, reader: Reader) -> None:
        self._returns += 1
        while self._returned_at:
            oldest = next(iter(self._returned_at))
            idle, is_full = self._returns - self._returned_at[oldest], self._is_full(reader)
            if idle > (2 * len(self._returned_at) + _IDLE_RETURNS // 16 if is_full else _IDLE_RETURNS):
                self._remove(oldest)
            elif is_full:
                # Extents are read in turn, so the oldest reader is needed next and the newest last.
                self._remove(next(reversed(self._returned_at)))
                self._warn()
            else:
                break
        self._by_key.setdefault(reader.key, []).append(reader)
        self._returned_at[reader] = self._returns
        self._held_bytes += reader.held_bytes

    def _warn(self) -> None:
        if time.monotonic() >= self._next_warning:
            self._next_warning = time.monotonic() + _SECONDS_BETWEEN_WARNINGS
            log.warning(
                "A batchwell worker can't keep more than %d files open, so it decompresses some from their "
                "start again, which is slow. Raise --workers, or pass a smaller shuffle_window.",
                len(self._returned_at) + 1,
            )

    def _is_full(self, coming: Reader) -> bool:
        pyarrow = sys.modules.get("pyarrow")
        held = self._held_bytes + coming.held_bytes + (pyarrow.total_allocated_bytes() if pyarrow else 0)
        return len(self._returned_at) >= MAX_READERS or held > MAX_BYTES

    def _remove(self, reader: Reader) -> None:
        del self._returned_at[reader]
        self._held_bytes -= reader.held_bytes
        self._by_key[reader.key].remove(reader)
        if not self._by_key[reader.key]:
            del self._by_key[reader.key]
