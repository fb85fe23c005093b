from collections import Counter

import numpy as np
import pytest

from batchwell_server.tasks.sampling import choose, divide, place_spans

DRAWS = 6000


def same(value):
    return np.full(DRAWS, value)


@pytest.mark.parametrize(
    ("draw", "outcomes"),
    [
        (lambda: choose(1, same(5), same(2)), 10),
        (lambda: choose(1, same(5), same(4)), 5),
        (lambda: divide(1, same(6), same(3)), 10),
        (lambda: place_spans(1, same(3), same(2), np.tile([2, 1], DRAWS)), 6),
    ],
)
def test_all_outcomes_are_equally_likely(draw, outcomes):
    counts = Counter(map(tuple, draw().reshape(DRAWS, -1).tolist()))
    assert len(counts) == outcomes
    assert all(abs(count - DRAWS / outcomes) < 4 * (DRAWS / outcomes) ** 0.5 for count in counts.values())
