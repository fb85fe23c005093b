import random

import numpy as np

from batchwell_server.orders.strata import interleave, stratified_groups, stratified_shuffle


def test_a_stratified_shuffle_has_every_number_once_for_any_count():
    rng = random.Random(0)
    for count in [*range(1, 70), *(rng.randrange(5000) + 1 for _ in range(30))]:
        shuffled = stratified_shuffle(
            rng.getrandbits(64), count, rng.choice([1, 3, 8, 128]), np.arange(count)
        )
        assert sorted(shuffled.tolist()) == list(range(count))


def test_each_number_is_equally_likely_at_each_place():
    places = np.array([stratified_shuffle(seed, 11, 4, np.arange(11)) for seed in range(440)])
    counts = np.array([np.bincount(column, minlength=11) for column in places.T])
    assert counts.min() > 18 and counts.max() < 62  # 40, give or take three and a half deviations.


def test_any_stretch_of_it_has_each_part_of_the_numbers_at_its_share():
    shuffled = stratified_shuffle(5, 100_000, 128, np.arange(100_000))
    for start in range(0, 99_000, 997):
        assert np.abs(np.bincount(shuffled[start : start + 128] // 12_500) - 16).max() <= 2


def test_groups_get_the_same_bytes_from_any_stretch_give_or_take_an_item():
    sizes = np.random.default_rng(0).lognormal(10, 1, 603).astype(np.int64)
    groups = stratified_groups(3, sizes, 4)
    assert set(np.bincount(groups).tolist()) == {150, 151}
    for start in range(0, 600, 50):
        loads = np.bincount(groups[start : start + 50], sizes[start : start + 50])
        assert np.ptp(loads) < 2 * sizes[max(start - 20, 0) : start + 50].max()


def test_seeds_choose_groups_independently():
    sizes = np.full(600, 1000)
    first = [set(np.flatnonzero(stratified_groups(seed, sizes, 4) == 0).tolist()) for seed in range(20)]
    assert all(20 < len(first[0] & other) < 56 for other in first[1:])  # A quarter of 150.


def test_interleaved_labels_are_never_more_than_two_from_their_share():
    labels = np.random.default_rng(0).choice(4, 3000, p=[0.6, 0.3, 0.09, 0.01])
    order = interleave(1, labels)
    assert sorted(order.tolist()) == list(range(3000))
    for label in range(4):
        due = np.arange(1, 3001) * np.mean(labels == label)
        assert np.abs(np.cumsum(labels[order] == label) - due).max() < 2.5
