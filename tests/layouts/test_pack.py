from itertools import combinations

import numpy as np

from batchwell_server.layouts.pack import best_fit, fullest_subsets


def test_best_fit_fills_rows_as_a_search_of_every_row_does():
    rng = np.random.default_rng(0)
    for _ in range(100):
        capacity = int(rng.integers(1, 50))
        lengths = rng.integers(1, capacity + 1, rng.integers(1, 80))
        fills = []
        for length in sorted(lengths, reverse=True):
            fullest = max((fill for fill in fills if fill + length <= capacity), default=0)
            if fullest:
                fills.remove(fullest)
            fills.append(fullest + length)
        assert sorted(np.bincount(best_fit(lengths, capacity), lengths)) == sorted(fills)


def test_each_row_of_fullest_subsets_is_as_full_as_a_search_of_every_subset_makes_it():
    rng = np.random.default_rng(0)
    for _ in range(100):
        capacity = int(rng.integers(1, 50))
        lengths = rng.integers(1, capacity + 1, rng.integers(1, 10))
        rows = fullest_subsets(lengths, capacity)
        for row in range(rows.max() + 1):
            first, *others = lengths[rows >= row]
            sums = (first + sum(some) for size in range(9) for some in combinations(others, size))
            assert lengths[rows == row].sum() == max(one for one in sums if one <= capacity)


def test_fullest_subsets_wastes_under_a_row_on_many_similar_lengths():
    lengths = np.random.default_rng(0).integers(400, 700, 1000)
    fills = np.bincount(fullest_subsets(lengths, 4096), lengths)
    assert fills.max() <= 4096 and len(fills) - 1 < lengths.sum() / 4096 < best_fit(lengths, 4096).max() - 2
