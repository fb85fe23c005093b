"""What every order is: a chain of windows, each of which picks some chunks."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import msgspec

from batchwell_server.core.randomness import derive
from batchwell_server.sources.extents import CHUNK_BYTES, Extent, Listing

_LARGEST_SHARE = 0.9


def chunk_bytes_for(shuffle_window: int) -> int:
    """A very small window gets smaller chunks, so that it still draws on several places."""
    return min(CHUNK_BYTES, shuffle_window // 8)


def least_bytes(chunk_bytes: int) -> int:
    """What a file counts for however small it is: opening it costs about as much as reading this."""
    return chunk_bytes // 16


class WindowId(msgspec.Struct, frozen=True, array_like=True):
    """All that an order needs to find a window's chunks. A position holds one."""

    epoch: int
    # The extents that are read side by side, and the window's number among theirs.
    group: int = 0
    window: int = 0
    # What the earlier windows of the group have read, in a form that only the order knows.
    offsets: bytes = b""
    # The rows of it that were given under earlier keywords. See `windows/leftover.py`.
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
    """What the chunks of a pick have told about their extent."""

    # `Chunk.progress` and `Chunk.last` of the last one, and `Chunk.size` of all together.
    progress: float
    ended: bool
    size: int


class ExtentSize(NamedTuple):
    """Of a long extent that has been read to its end."""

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
        """All the randomness of one window."""
        return derive(self._key, at.epoch, at.group, at.window)

    @abstractmethod
    def has(self, at: WindowId) -> bool:
        """Whether this could be one of its windows. Positions come from clients."""

    @abstractmethod
    def picks(self, at: WindowId) -> list[Pick]: ...

    @abstractmethod
    def after(self, at: WindowId, reached: Sequence[Reached]) -> WindowId:
        """The next window, which may be the first of the next epoch. `reached` has an entry for each pick."""

    @abstractmethod
    def predict(self, at: WindowId) -> WindowId | None:
        """What `after` will give, unless that depends on the chunks. It lets replicas build side by side."""

    @abstractmethod
    def progress(self, at: WindowId) -> float:
        """Roughly how much of the epoch lies before this window, below 1."""

    def share_of_rest(self, at: WindowId, following: WindowId) -> float:
        """Roughly how much of what is left of the pass this window holds: 1 for the last, and else less.

        Unlike `progress`, a product of these never goes back when an estimate is corrected.
        """
        if following.epoch != at.epoch:
            return 1
        return min(self._guess_share(at, following), _LARGEST_SHARE)

    def epoch_of(self, at: WindowId) -> int:
        """The epoch of the stream that this window is in."""
        return at.epoch

    def sample(self, at: WindowId) -> float:
        """The share of this window's records that are given."""
        return 1

    def time(self, at: WindowId, reached: float) -> float:
        """The epoch, plus the share of it that is over when so much of this window's pass is."""
        return at.epoch + reached

    def name_files(self, at: WindowId | None = None) -> str:
        """Of one window or of the source, for an error."""
        files = self.listing.files if at is None else [pick.extent.file for pick in self.picks(at)]
        names = sorted({file.name for file in files})
        return ", ".join(names[:3]) + (f" and {len(names) - 3:,} more files" if len(names) > 3 else "")

    def _guess_share(self, at: WindowId, following: WindowId) -> float:
        start = self.progress(at)
        return (self.progress(following) - start) / (1 - start)
