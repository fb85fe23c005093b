"""Readers that stand in the middle of an extent, kept so that its next chunk is near."""

import sys
from collections.abc import Hashable, Iterator
from dataclasses import dataclass

from batchwell_server.sources.formats.blocks import Block

MAX_READERS = 300
MAX_BYTES = 384 << 20


@dataclass(eq=False)
class Reader:
    key: Hashable
    blocks: Iterator[Block]
    # The index of the chunk that comes next.
    index: int = 0
    # An estimate of the memory that it holds, apart from pyarrow's.
    held_bytes: int = 0
    returned_at: int = 0


class Pool:
    def __init__(self) -> None:
        # The one that was used longest ago comes first.
        self._readers: list[Reader] = []
        self._returns = 0

    def take(self, key: Hashable, index: int) -> Reader | None:
        """The furthest reader that is not past `index`."""
        fitting = [reader for reader in self._readers if reader.index <= index and reader.key == key]
        best = max(fitting, key=lambda reader: reader.index, default=None)
        if best:
            self._readers.remove(best)
        return best

    def put(self, reader: Reader) -> None:
        self._returns += 1
        reader.returned_at = self._returns
        self._readers.append(reader)
        while len(self._readers) > 1 and (len(self._readers) > MAX_READERS or self._held_bytes() > MAX_BYTES):
            # Extents are read in turn, so the oldest reader is needed next, unless it was abandoned.
            abandoned = self._returns - self._readers[0].returned_at > 2 * MAX_READERS
            del self._readers[0 if abandoned else -2]

    def _held_bytes(self) -> int:
        pyarrow = sys.modules.get("pyarrow")
        return sum(reader.held_bytes for reader in self._readers) + (
            pyarrow.total_allocated_bytes() if pyarrow else 0
        )
