"""Random choices inside many sequences at once. All arithmetic is exact, so every platform draws the same."""

from collections.abc import Sequence

import numpy as np

from batchwell_server.core.arrays import Array, Bools, Ints, indices_of, starts_of
from batchwell_server.core.randomness import derive, uniform


def below(key: int, limits: Ints) -> Ints:
    """For each limit, a random integer in `range(limit)`."""
    return (uniform(key, len(limits)) * limits).astype(np.int64)


def weighted(key: int, weights: Sequence[float], count: int) -> Ints:
    """Draw `count` indices into `weights`, each with a probability proportional to its weight."""
    totals = np.cumsum(weights)
    return np.searchsorted(totals[:-1] / totals[-1], uniform(key, count), "right")


def stochastic_round(key: int, values: Array) -> Ints:
    """Round up or down at random, so that the mean is preserved, but never to less than 1."""
    floors = values.astype(np.int64)
    return np.maximum(floors + (uniform(key, len(values)) < values - floors), 1)


def choose(key: int, sizes: Ints, counts: Ints) -> Bools:
    """Mark exactly `counts` random positions in each of the concatenated sequences of these `sizes`.

    >>> choose(7, np.array([4, 0, 2]), np.array([1, 0, 2])).sum().item()
    3
    """
    # Draw again for each position that was drawn twice. To keep that rare, draw the unchosen positions
    # instead where those are fewer.
    inverted = 2 * counts > sizes
    missing = np.where(inverted, sizes - counts, counts)
    starts, chosen, attempt = starts_of(sizes), np.zeros(sizes.sum(), bool), 0
    limits = sizes
    while (unfinished := missing > 0).any():
        starts, limits, missing = starts[unfinished], limits[unfinished], missing[unfinished]
        places = below(derive(key, attempt), np.repeat(limits, missing))
        places += np.repeat(starts, missing)
        places.sort()
        wasted = chosen[places]
        wasted[1:] |= places[1:] == places[:-1]
        chosen[places] = True
        missing = np.add.reduceat(wasted, starts_of(missing), dtype=np.int64)
        attempt += 1
    return chosen ^ np.repeat(inverted, sizes) if inverted.any() else chosen


def divide(key: int, totals: Ints, parts: Ints) -> Ints:
    """Split each total at random into its number of `parts`, each at least 1. All splits are equally likely.

    >>> divide(7, np.array([3, 5]), np.array([3, 1]))
    array([1, 1, 1, 5])
    """
    ends = np.insert(choose(key, totals - 1, parts - 1), np.cumsum(totals - 1), True)
    return np.diff(np.flatnonzero(ends), prepend=-1)


def place_spans(key: int, gaps: Ints, counts: Ints, lengths: Ints) -> Bools:
    """Sequences of `gaps` False values each, with `counts` spans of True put in at random, no two adjacent.

    `lengths` are those of all spans, in order. There is room for one span more than there are False values.

    >>> place_spans(7, np.array([1]), np.array([2]), np.array([2, 1]))
    array([ True,  True, False,  True])
    """
    slots = np.flatnonzero(choose(key, gaps + 1, counts))
    false_before = slots - np.repeat(np.arange(len(gaps)), counts)
    placed = np.zeros(gaps.sum() + lengths.sum(), bool)
    placed[indices_of(false_before + starts_of(lengths), lengths)] = True
    return placed
