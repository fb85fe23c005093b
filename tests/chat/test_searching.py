"""The search of a very long conversation's text. `make memory` shows that its time is linear."""

import random

from batchwell_server.chat.searching import searchable


def test_a_long_text_holds_what_a_plain_one_does_in_any_order_of_asking():
    rng = random.Random(0)
    text = rng.randbytes(50_000).hex()
    long = searchable(text)
    assert type(long) is not str
    for _ in range(1000):
        start = rng.choice([0, len(text) - 5, rng.randrange(len(text))])
        sought = text[start : start + rng.choice([0, 3, 12, 6000])] + rng.choice(["", "", "0", "x"])
        assert (sought in long) == (sought in text)
