import numpy as np

from batchwell_server.layouts.pack import best_fit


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
