"""Read long extents side by side, each at the speed at which they all end together.

Lengths here are in *parts*. A part is the size of an extent's small first chunks, and
`ChunkSizes.first_parts` parts make one later chunk. All decisions use integers, so every machine agrees.
"""

import math
from dataclasses import dataclass
from typing import Annotated, Self

import msgspec
import numpy as np

from batchwell_server.core.arrays import Ints
from batchwell_server.orders.order import Reached

_MAX_COUNT = 1 << 31
_Count = Annotated[int, msgspec.Meta(ge=0, le=_MAX_COUNT)]
_Stretch = Annotated[int, msgspec.Meta(ge=1, le=_MAX_COUNT)]
_decoder = msgspec.msgpack.Decoder(
    tuple[Annotated[int, msgspec.Meta(ge=0)], list[_Count], list[_Count], _Stretch]
)


@dataclass(frozen=True)
class GroupOffsets:
    """How far a group has been read. Users keep this in checkpoints, as `WindowId.offsets`."""

    # How many of the randomly drawn chunks have been read.
    drawn: int
    # For each long extent: the chunks that have been read, and an estimate of the parts that are left. The
    # estimate is 0 only once the extent's end has been seen.
    read: Ints
    left: Ints
    # The latest chunks' real size over their requested size. Only very long records make it more than 1.
    stretch: int = 1

    def dump(self) -> bytes:
        return msgspec.msgpack.encode((self.drawn, self.read.tolist(), self.left.tolist(), self.stretch))

    @classmethod
    def load(cls, data: bytes) -> Self:
        drawn, read, left, stretch = _decoder.decode(data)
        return cls(drawn, np.array(read, np.int64), np.array(left, np.int64), stretch)


def parts_before(chunks: Ints, first_parts: int) -> Ints:
    """
    >>> parts_before(np.array([0, 3, 4, 5, 6]), first_parts=4)
    array([ 0,  3,  4,  8, 12])
    """
    parts: Ints = np.maximum(chunks, first_parts + (chunks - first_parts) * first_parts)
    return parts


def next_stops(offsets: GroupOffsets, windows: int, first_parts: int, key: int) -> Ints:
    """The chunk before which each extent stops, if it gives `1 / windows` of what it has left.

    Only whole chunks are read. One extent's rounding error is carried to its neighbour, whose data is the
    most similar.

    >>> offsets = GroupOffsets(0, np.array([0, 0, 7]), np.array([30, 10, 60]))
    >>> next_stops(offsets, windows=10, first_parts=1, key=0)
    array([ 3,  1, 13])
    """
    stop = parts_before(offsets.read, first_parts) * windows + offsets.left
    # From parts times `windows`, to chunks times `scale`.
    scale = windows * first_parts
    whole, fractions = np.divmod(np.minimum(stop * first_parts, stop + scale * (first_parts - 1)), scale)
    stops: Ints = whole + np.diff((key % scale + fractions.cumsum()) // scale, prepend=0)
    return stops


def estimate_left(stop: int, reached: Reached, first_parts: int) -> int:
    """Estimate the parts of an extent from the chunk `stop` on, using the progress of the chunk before it."""
    if reached.ended:
        return 0
    before = int(parts_before(np.array(stop), first_parts))
    return min(max(math.ceil(before / max(reached.progress, 1 / _MAX_COUNT)) - before, 1), _MAX_COUNT - 1)
