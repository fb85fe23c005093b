import numpy as np
import pytest

from batchwell_server.core.randomness import bits, derive, permutation, permute


def test_bits_are_splitmix64():
    # The generator's published first outputs for the seed 1234567.
    assert bits(1234567, np.arange(1, 4)).tolist() == [
        6457827717110365317,
        3203168211198807973,
        9817491932198370423,
    ]


@pytest.mark.parametrize("count", [1, 2, 3, 16, 17, 1000])
def test_permute_is_a_permutation(count):
    assert sorted(permute(derive(0, count), count, np.arange(count))) == list(range(count))


@pytest.mark.parametrize("count", [1, 2, 17, 300, 1024])
def test_permute_gives_the_same_with_and_without_a_table(count, monkeypatch):
    with_table = permute(7, count, np.arange(count))
    monkeypatch.setattr("batchwell_server.core.randomness._LARGEST_TABLE", 0)
    assert permute(7, count, np.arange(count)).tolist() == with_table.tolist()


@pytest.mark.parametrize("shuffle", [permutation, lambda key, count: permute(key, count, np.arange(count))])
def test_every_number_is_as_likely_in_every_place(shuffle):
    places = np.zeros((6, 6))
    for trial in range(1500):
        places[np.arange(6), shuffle(derive(0, trial), 6)] += 1
    assert np.abs(places - 250).max() < 4 * np.sqrt(250)
