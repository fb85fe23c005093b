"""Counter-based randomness: a number is a hash of a key and a counter, so nothing has state.

It is implemented here because numpy's generators may change between releases, and a saved position must
always mean the same order. Any change here needs a new `ORDER_VERSION`.
"""

import numpy as np
import xxhash
from numpy.typing import NDArray

from batchwell_server.core.arrays import Array, Ints

ORDER_VERSION = 1

_FEISTEL_ROUNDS = 6
# A range up to this size is permuted once, as a table, however often the network has to be applied.
_LARGEST_TABLE = 1024


def derive(key: int, *labels: int | str) -> int:
    """An independent key for each list of labels."""
    return xxhash.xxh3_64_intdigest("\0".join(map(str, (key, *labels))).encode())


def bits(key: int, counters: Array) -> NDArray[np.uint64]:
    """64 random bits for each counter: the SplitMix64 sequence that starts at `key`."""
    state = counters.astype(np.uint64)
    state *= np.uint64(0x9E3779B97F4A7C15)
    state += np.uint64(key)
    for shift, multiplier in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        state ^= state >> np.uint64(shift)
        state *= np.uint64(multiplier)
    state ^= state >> np.uint64(31)
    return state


def uniform(key: int, count: int) -> NDArray[np.float64]:
    """`count` numbers in [0, 1)."""
    return (bits(key, np.arange(count)) >> np.uint64(11)) * 2.0**-53


def permutation(key: int, count: int) -> Ints:
    """The numbers below `count`, shuffled."""
    # Distinct counters have distinct bits, so the result doesn't depend on the sorting algorithm.
    return np.argsort(bits(key, np.arange(count)))


def permute(key: int, count: int, indices: Ints) -> Ints:
    """Some entries of a shuffle of the numbers below `count`, at a cost that doesn't grow with `count`.

    >>> sorted(permute(7, 5, np.arange(5)).tolist())
    [0, 1, 2, 3, 4]
    """
    half = np.uint64(max(((count - 1).bit_length() + 1) // 2, 2))
    low = (np.uint64(1) << half) - np.uint64(1)
    round_keys = [derive(key, number) for number in range(_FEISTEL_ROUNDS)]

    def feistel(values: Array) -> Array:
        left, right = values >> half, values & low
        for round_key in round_keys:
            left, right = right, left ^ (bits(round_key, right) & low)
        permuted: Array = (left << half) | right
        return permuted

    # A Feistel network permutes a range whose size is a power of four. Applying it again to each value until
    # that is below `count` permutes the smaller range (cycle walking).
    size = 4 ** int(half)
    table = feistel(np.arange(size, dtype=np.uint64)) if size <= _LARGEST_TABLE else None
    values = indices.astype(np.uint64)
    outside = np.ones(len(values), bool)
    while outside.any():
        values[outside] = feistel(values[outside]) if table is None else table[values[outside]]
        outside = values >= count
    return values.astype(np.int64)
