"""Which tokens `mlm` chooses. A pattern sees only the eligible tokens, at least one per example.

token   . x . . . x . . . . . . x .
word    . . . x x x . . . . . . . .
span    . . . . . . . x x x x x . .
upper   . . . . . . . . . x x x x x
lower   x x x . . . . . . . . . . .
"""

from collections.abc import Callable

import numpy as np

from batchwell_server.core.arrays import Bools, Ints, indices_of, starts_of, weave
from batchwell_server.core.randomness import derive
from batchwell_server.tasks.sampling import below, choose, place_spans, stochastic_round, weighted

# Takes a key, the number of units (tokens or words) per example, and `mask_prob`. Marks the chosen units.
Choice = Callable[[int, Ints, float], Bools]

# The weights of span lengths from 1 to 10 words. Each length is 4/5 as likely as the one before.
_SPAN_WEIGHTS = [4**shorter * 5 ** (9 - shorter) for shorter in range(10)]


def _singles(key: int, sizes: Ints, share: float) -> Bools:
    return choose(derive(key, "places"), sizes, stochastic_round(derive(key, "count"), sizes * share))


def _spans(key: int, sizes: Ints, share: float) -> Bools:
    """Draw lengths until the share is reached. The span that reaches it is cut short."""
    budgets = stochastic_round(derive(key, "count"), sizes * share)
    gaps, firsts = sizes - budgets, starts_of(budgets)
    drawn = 1 + weighted(derive(key, "lengths"), _SPAN_WEIGHTS, budgets.sum())
    spent = starts_of(drawn)
    spent -= np.repeat(spent[firsts], budgets)
    counts = np.add.reduceat(spent < np.repeat(budgets, budgets), firsts, dtype=np.int64)
    counts = np.minimum(counts, gaps + 1)
    lasts = firsts + counts - 1
    drawn[lasts] = budgets - spent[lasts]
    # Start anywhere in the list, so that the short span isn't always the last.
    turned = indices_of(below(derive(key, "turn"), counts), counts) % np.repeat(counts, counts)
    return place_spans(derive(key, "places"), gaps, counts, drawn[np.repeat(firsts, counts) + turned])


def _upper(key: int, sizes: Ints, share: float) -> Bools:
    chosen = _one_side_of_cut(key, sizes)
    return np.repeat(np.tile([False, True], len(sizes)), weave(sizes - chosen, chosen))


def _lower(key: int, sizes: Ints, share: float) -> Bools:
    chosen = _one_side_of_cut(key, sizes)
    return np.repeat(np.tile([True, False], len(sizes)), weave(chosen, sizes - chosen))


def _one_side_of_cut(key: int, sizes: Ints) -> Ints:
    """Return how many tokens lie on one side of a random cut. For a single token, the result is 1."""
    return 1 + below(key, sizes - 1)


# Each pattern's choice, and whether its units are words.
PATTERNS: dict[str, tuple[Choice, bool]] = {
    "token": (_singles, False),
    "word": (_singles, True),
    "span": (_spans, True),
    "upper": (_upper, False),
    "lower": (_lower, False),
}

AUTO = {"token": 0.9, "upper": 0.025, "lower": 0.025, "span": 0.05}
