"""The interface of an order: a chain of windows, each of which picks some chunks."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import msgspec

from batchwell_server.core.randomness import derive
from batchwell_server.sources.extents import CHUNK_BYTES, Extent, Listing

_LARGEST_SHARE = 0.9


def chunk_bytes_for(shuffle_window: int) -> int:
    """A very small window gets smaller chunks, so that it still mixes several parts of the data."""
    return min(CHUNK_BYTES, shuffle_window // 8)


def least_bytes(chunk_bytes: int) -> int:
    """The minimum size that a file counts for, since opening it costs about as much as reading this much."""
    return chunk_bytes // 16


class WindowId(msgspec.Struct, frozen=True, array_like=True):
    """All that an order needs to find a window's chunks. A position holds one."""

    epoch: int
    # The group of extents that are read side by side, and the window's number within that group.
    group: int = 0
    window: int = 0
    # What the earlier windows of the group have read, in a form that only the order knows.
    offsets: bytes = b""
    # The window's rows that were already delivered before the spec changed. See `windows/leftover.py`.
    given: bytes = b""


@dataclass(frozen=True)
class Pick:
    """The chunks of one extent that a window reads. The extent may end before or among them."""

    file_index: int
    extent: Extent
    chunks: range
    # Whether they are read only to learn the extent's length. Their records then belong to a later window.
    only_measured: bool = False


class Reached(NamedTuple):
    """What reading a pick's chunks revealed about their extent."""

    # `Chunk.progress` and `Chunk.last` of the last one, and `Chunk.size` of all together.
    progress: float
    ended: bool
    size: int


class ExtentSize(NamedTuple):
    """The size of a long extent that has been read to its end."""

    chunks: int
    # Its bytes of records, and what its tokens take in the cache.
    size: int
    stored_bytes: int


class Order(ABC):
    def __init__(self, listing: Listing, key: int, window_bytes: int) -> None:
        self.listing = listing
        self.window_bytes = window_bytes
        self._key = key

    def key(self, at: WindowId) -> int:
        """The random key from which all randomness of this window derives."""
        return derive(self._key, at.epoch, at.group, at.window)

    @abstractmethod
    def has(self, at: WindowId) -> bool:
        """Whether this could be one of its windows. Positions come from clients, so they must be checked."""

    @abstractmethod
    def picks(self, at: WindowId) -> list[Pick]: ...

    @abstractmethod
    def after(self, at: WindowId, reached: Sequence[Reached]) -> WindowId:
        """The next window, which may be the first of the next epoch. `reached` has an entry for each pick."""

    @abstractmethod
    def predict(self, at: WindowId) -> WindowId | None:
        """What `after` will give, or None if that depends on the chunks. Replicas use it to build ahead."""

    @abstractmethod
    def progress(self, at: WindowId) -> float:
        """Roughly how much of the epoch lies before this window, below 1."""

    def share_of_rest(self, at: WindowId, following: WindowId) -> float:
        """Roughly this window's share of the rest of the pass. It is 1 only for the last window.

        Progress that is computed from these shares never decreases when an estimate is corrected, unlike
        `progress`.
        """
        if following.epoch != at.epoch:
            return 1
        return min(self._guess_share(at, following), _LARGEST_SHARE)

    def epoch_of(self, at: WindowId) -> int:
        """The epoch of the stream that this window is in."""
        return at.epoch

    def sample(self, at: WindowId) -> float:
        """The share of this window's records that are delivered."""
        return 1

    def time(self, at: WindowId, reached: float) -> float:
        """The position in epochs, as a fraction, when the share `reached` of this window's pass is done."""
        return at.epoch + reached

    def name_files(self, at: WindowId | None = None) -> str:
        """The names of the files of one window or of the whole source, for an error message."""
        files = self.listing.files if at is None else [pick.extent.file for pick in self.picks(at)]
        names = sorted({file.name for file in files})
        return ", ".join(names[:3]) + (f" and {len(names) - 3:,} more files" if len(names) > 3 else "")

    def _guess_share(self, at: WindowId, following: WindowId) -> float:
        start = self.progress(at)
        return (self.progress(following) - start) / (1 - start)
