import numpy as np
import pytest

from batchwell_server.core.arrays import count_true


@pytest.mark.parametrize("size", [0, 1, 7, 8, 63, 64, 65, 128, 1000])
@pytest.mark.parametrize("share", [0, 0.15, 1])
def test_true_values_are_counted_as_in_a_slice(size, share):
    random = np.random.default_rng(size)
    mask = random.random(size) < share
    starts, stops = np.sort(random.integers(0, size + 70, (2, 300)), axis=0)

    expected = [sum(mask[start:stop].tolist()) for start, stop in zip(starts, stops, strict=True)]
    assert count_true(mask, starts, stops).tolist() == expected
