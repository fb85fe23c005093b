"""Stratified shuffles: each stretch of the result has every part of a sorted list at its true share.

A plain shuffle does that only on average. It matters because published shards are mostly sorted by domain or
date, so neighbours in a listing are alike.
"""

import numpy as np

from batchwell_server.core.arrays import Ints, restart_positions
from batchwell_server.core.randomness import bits, derive, permute, uniform


def stratified_shuffle(key: int, count: int, strata: int, places: Ints) -> Ints:
    """Some entries of a shuffle of the numbers below `count`, at a cost that doesn't grow with `count`.

    The numbers are cut into at most `strata` ranges. The ranges take turns, and each gives a random one of
    its numbers.

    >>> shuffled = stratified_shuffle(7, 1000, strata=4, places=np.arange(1000))
    >>> sorted(shuffled.tolist()) == list(range(1000))
    True
    >>> bool(np.diff(np.sort(shuffled[:4])).max() < 500)
    True
    """
    depth = min(strata, count).bit_length() - 1
    strata = 1 << depth
    borders = np.arange(strata + 1) * count // strata
    sizes, rounds = np.diff(borders), count // strata
    turns = _bit_reversed(depth) ^ derive(key, "turns") % strata
    # In the last round, only the ranges that have one number more take part.
    last_turns = np.resize(turns[sizes[turns] > rounds], strata)
    stratum = np.where(places < rounds * strata, turns[places % strata], last_turns[places % strata])
    shifts = (bits(derive(key, "shifts"), stratum) >> np.uint64(2)).astype(np.int64)
    within = (places // strata + shifts) % sizes[stratum]
    for size in {rounds, rounds + 1} - {1}:  # A range of one number has nothing to shuffle.
        chosen = sizes[stratum] == size
        within[chosen] = permute(derive(key, "within"), size, within[chosen])
    # Rotate by a random offset, which makes each number equally likely at each place.
    shuffled: Ints = (borders[stratum] + within + derive(key, "start") % count) % count
    return shuffled


def stratified_groups(key: int, sizes: Ints, groups: int) -> Ints:
    """The group of each item, such that all groups get about the same bytes from any stretch of the list.

    The items are assigned `groups` at a time, and the larger ones go to the groups with the fewest bytes so
    far.

    >>> np.bincount(stratified_groups(7, np.array([9, 9, 9, 9, 1, 1]), groups=2), [9, 9, 9, 9, 1, 1])
    array([19., 19.])
    """
    count = len(sizes)
    items = np.roll(np.arange(count), derive(key, "start") % count)
    # Sizes that are close count as equal, so that the seed decides between them.
    jittered = sizes * (1 + uniform(derive(key, "sizes"), count) / 4)
    loads, assigned = np.zeros(groups, np.int64), np.empty(count, np.int64)
    for start in range(0, count, groups):
        dealt = items[start : start + groups]
        largest_first = dealt[np.argsort(-jittered[dealt], kind="stable")]
        assigned[largest_first] = lightest_first = np.argsort(loads, kind="stable")[: len(dealt)]
        loads[lightest_first] += sizes[largest_first]
    return permute(derive(key, "groups"), groups, assigned)


def interleave(key: int, labels: Ints) -> Ints:
    """An order of the items that spreads those of each label evenly over the whole. They keep their order.

    >>> labels = np.array([5, 5, 5, 5, 8, 8])
    >>> sorted(labels[interleave(7, labels)][:3].tolist())
    [5, 5, 8]
    """
    by_label = np.argsort(labels, kind="stable")
    counts = np.unique(labels, return_counts=True)[1]
    times = (restart_positions(counts) + uniform(key, len(labels))) / counts.repeat(counts)
    return by_label[np.argsort(times, kind="stable")]


def _bit_reversed(depth: int) -> Ints:
    """The numbers below `2**depth` in bit-reversed order, so that any stretch is spread over all of them.

    >>> _bit_reversed(3)
    array([0, 4, 2, 6, 1, 5, 3, 7])
    """
    numbers = np.zeros(1, np.int64)
    for _ in range(depth):
        numbers = np.concatenate([2 * numbers, 2 * numbers + 1])
    return numbers
