import random

from batchwell_server.steps.quota import Quota


def test_no_source_is_ever_a_whole_draw_from_its_share():
    rng = random.Random(0)
    for _ in range(60):
        weights = [
            rng.choice([rng.random(), rng.randint(1, 500), 1 / 3, 1e-4]) for _ in range(rng.randint(2, 9))
        ]
        turns, draws = Quota(weights).draw([0] * len(weights), 300)
        assert draws == tuple(turns.count(source) for source in range(len(weights)))
        drawn = [0] * len(weights)
        for count, turn in enumerate(turns, 1):
            drawn[turn] += 1
            assert all(abs(n - count * w / sum(weights)) < 1 for n, w in zip(drawn, weights, strict=True))
