"""Build the messages of `run.proto` from arrays. Each covers all the batches of a packet."""

from typing import Any

import numpy as np

from batchwell.v1.run_pb2 import Floats, Integers, Ramps, Tensor
from batchwell_server.core.arrays import Array, Ints, weave

# The width on the wire, indexed by the bytes that the largest value needs.
_WIDTHS = (1, 1, 2, 3, 4, 8, 8, 8, 8)
_TYPES = {width: np.dtype(f"<u{width}") for width in (1, 2, 4, 8)}


def integers(values: Array, into: Integers | None = None) -> Integers:
    """Encode non-negative values, each in as few bytes as the largest needs.

    Nesting a message copies it several times, so for many values, pass the nested message as `into`.
    """
    message = Integers() if into is None else into
    largest = int(np.maximum.reduce(values, initial=0))
    message.width = width = _WIDTHS[(largest.bit_length() + 7) // 8]
    if width == 3:
        quads = values.astype("<u4").view(np.uint8).reshape(-1, 4)
        message.data = weave(quads[:, 0], quads[:, 1], quads[:, 2]).tobytes()
    else:
        message.data = values.astype(_TYPES[width], copy=False).tobytes()
    return message


def floats(values: Array, repeats: Ints | None = None) -> Floats:
    """Encode values as float32. If `repeats` is given, it says how many times each value is repeated."""
    return Floats(
        data=values.astype("<f4", copy=False).tobytes(),
        repeats=None if repeats is None else integers(repeats),
    )


def ramps(lengths: Ints, firsts: Array, slopes: Array) -> Ramps:
    """Encode ranges that each stay at their first value (slope 0) or count up from it (slope 1)."""
    kept = lengths > 0
    return Ramps(
        lengths=integers(lengths[kept]), firsts=integers(firsts[kept]), slopes=integers(slopes[kept])
    )


def alternate(starts: Ints, stops: Ints, size: int) -> Ints:
    """Return the lengths of the gaps and of the given ranges, alternating, over `size` elements.

    >>> alternate(np.array([1, 5]), np.array([3, 6]), 9)
    array([1, 2, 2, 1, 3])
    """
    edges = np.zeros(2 * len(starts) + 2, np.int64)
    edges[1:-1:2], edges[2::2], edges[-1] = starts, stops, size
    return edges[1:] - edges[:-1]


def tensor(dtype: str, *shape: Ints, **encoding: Any) -> Tensor:
    """One tensor for all batches. Each entry of `shape` is a dimension, with one size per batch."""
    sizes = weave(*shape) if shape else np.zeros(0, np.int64)
    return Tensor(dtype=dtype, dimensions=len(shape), shapes=integers(sizes), **encoding)
