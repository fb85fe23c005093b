"""Summaries of {length: number of examples}."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np


class Bin(NamedTuple):
    shortest: int
    longest: int
    examples: int


def percentiles(lengths: Mapping[int, int]) -> dict[str, int]:
    """Percentiles by nearest rank, so each is the length of a real example.

    >>> percentiles({3: 9, 70: 1})
    {'min': 3, 'p50': 3, 'p90': 3, 'p99': 70, 'max': 70}
    """
    ordered = sorted(lengths)
    reached = np.cumsum([lengths[length] for length in ordered])
    shares = {"min": 0, "p50": 50, "p90": 90, "p99": 99, "max": 100} if ordered else {}
    return {
        name: ordered[np.searchsorted(100 * reached, share * reached[-1])] for name, share in shares.items()
    }


def histogram(lengths: Mapping[int, int], most_bins: int) -> list[Bin]:
    """Bin the lengths from 1 up. The width is a power of two, so that a bin ends at a usual `max_length`.

    >>> histogram({3: 9, 8: 1}, 3)
    [Bin(shortest=1, longest=4, examples=9), Bin(shortest=5, longest=8, examples=1)]
    """
    longest = max(lengths, default=0)
    width = 1 << max(-(-longest // most_bins) - 1, 0).bit_length()
    counts = [0] * -(-longest // width)
    for length, examples in lengths.items():
        counts[(length - 1) // width] += examples
    return [Bin(index * width + 1, (index + 1) * width, examples) for index, examples in enumerate(counts)]
