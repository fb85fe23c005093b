"""Whole-array operations on flat values that are divided into sequences."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Ints = NDArray[np.int64]
Bools = NDArray[np.bool_]

# At this mean length and above, copying slice by slice is faster than building an index for every value.
_SLICE_LENGTH = 24


def starts_of(lengths: Ints) -> Ints:
    """Where each sequence starts when they lie end to end.

    >>> starts_of(np.array([3, 2, 4]))
    array([0, 3, 5])
    """
    stops: Ints = lengths.cumsum(dtype=np.int64)
    return stops - lengths


def restart_positions(lengths: Ints) -> Ints:
    """Count from zero inside each sequence.

    >>> restart_positions(np.array([3, 2]))
    array([0, 1, 2, 0, 1])
    """
    return indices_of(np.zeros_like(lengths), lengths)


def indices_of(starts: Ints, lengths: Ints) -> Ints:
    """The index of every value in the given ranges.

    >>> indices_of(np.array([7, 2]), np.array([3, 2]))
    array([7, 8, 9, 2, 3])
    """
    indices = (starts - starts_of(lengths)).repeat(lengths)
    indices += np.arange(len(indices))
    return indices


def gather(values: Array, starts: Ints, lengths: Ints) -> Array:
    """The given ranges of `values`, end to end. The result may be a view, so don't write to it.

    >>> gather(np.arange(10, 20), np.array([7, 2]), np.array([3, 2]))
    array([17, 18, 19, 12, 13])
    """
    if not len(starts):
        return values[:0]
    stops = starts + lengths
    if (starts[1:] == stops[:-1]).all():
        return values[starts[0] : stops[-1]]
    if lengths.sum() < _SLICE_LENGTH * len(lengths):
        return values[indices_of(starts, lengths)]
    view = np.ascontiguousarray(values).data
    slices = [view[start:stop] for start, stop in zip(starts.tolist(), stops.tolist(), strict=True)]
    return np.frombuffer(b"".join(slices), values.dtype)


def sum_each(values: Array, lengths: Ints) -> Ints:
    """The sum of each sequence, empty ones included.

    >>> sum_each(np.array([1, 2, 3]), np.array([2, 0, 1]))
    array([3, 0, 3])
    """
    totals = np.zeros(len(values) + 1, np.int64)
    values.cumsum(out=totals[1:])
    stops = lengths.cumsum()
    sums: Ints = totals[stops] - totals[stops - lengths]
    return sums


def round_up(lengths: Ints, multiple: int) -> Ints:
    """
    >>> round_up(np.array([1, 4, 5]), 4)
    array([4, 4, 8])
    """
    return -(-lengths // multiple) * multiple


def true_ranges(mask: Bools) -> tuple[Ints, Ints]:
    """The starts and stops of the stretches of True.

    >>> true_ranges(np.array([0, 1, 1, 0, 1], bool))
    (array([1, 4]), array([3, 5]))
    """
    padded = np.zeros(len(mask) + 2, bool)
    padded[1:-1] = mask
    edges = np.flatnonzero(padded[1:] != padded[:-1])
    return edges[::2], edges[1::2]


def count_true(mask: Bools, starts: Ints, stops: Ints) -> Ints:
    """How many values are True in each range. Ranges may overlap and come in any order.

    >>> count_true(np.array([0, 1, 1, 0, 1], bool), np.array([2, 0]), np.array([5, 2]))
    array([2, 1])
    """
    # The mask as words of 64 bits, with room for an index just past its end.
    words = np.zeros(len(mask) // 64 + 1, "<u8")
    packed = np.packbits(mask, bitorder="little")
    words.view(np.uint8)[: len(packed)] = packed
    totals = np.bitwise_count(words).cumsum(dtype=np.int64)

    def before(indices: Ints) -> Ints:
        word, bit = np.divmod(np.minimum(indices, len(mask)), 64)
        counts: Ints = totals[word] - np.bitwise_count(words[word] >> bit.astype(np.uint64))
        return counts

    return before(stops) - before(starts)


def weave(*arrays: Array) -> Array:
    """Interleave the arrays: one value of each in turn.

    >>> weave(np.array([1, 2]), np.array([8, 9]))
    array([1, 8, 2, 9])
    """
    woven = np.empty(len(arrays[0]) * len(arrays), np.result_type(*arrays))
    for index, array in enumerate(arrays):
        woven[index :: len(arrays)] = array
    return woven
