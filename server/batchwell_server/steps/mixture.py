"""Which source a mixture draws on next, and how large each source's windows are."""

import math
from collections.abc import Sequence
from fractions import Fraction
from functools import lru_cache
from heapq import heappop, heappush

_MOST_HALVINGS = 6


def window_halvings(weights: Sequence[float]) -> list[int]:
    """How often each source's `shuffle_window` is halved: to between two and four times its share.

    The windows of all sources then last about equally many steps, and take at most eight windows' memory.

    >>> window_halvings([0.7, 0.26, 0.039, 0.001])
    [0, 0, 3, 6]
    """
    total = sum(exact := list(map(Fraction, weights)))
    return [min(max((total // (2 * weight)).bit_length() - 1, 0), _MOST_HALVINGS) for weight in exact]


@lru_cache(maxsize=64)
def quota_for(weights: tuple[float, ...]) -> "Quota":
    return Quota(weights)


class Quota:
    """After any number of draws, each source has its exact share of them, rounded up or down.

    Of the sources that are not ahead of their share, the one that would fall behind first is drawn
    (the quota method of Balinski and Young). Integers alone decide, so every machine agrees.

    >>> Quota([0.75, 0.25]).draw((0, 0), 8)
    ([0, 0, 0, 1, 0, 0, 0, 1], (6, 2))
    """

    def __init__(self, weights: Sequence[float]) -> None:
        exact = [Fraction(repr(weight)) for weight in weights]
        scale = math.lcm(*(weight.denominator for weight in exact))
        self._weights = [int(weight * scale) for weight in exact]
        self._total = sum(self._weights)
        cycle = math.lcm(*self._weights)
        self._periods = [cycle // weight for weight in self._weights]

    def draw(self, draws: Sequence[int], count: int) -> tuple[list[int], tuple[int, ...]]:
        """The next `count` sources, and how often each has been drawn after them."""
        drawn, chosen, first = list(draws), [], sum(draws) + 1
        # Two heaps of sources: by the last turn at which they are ahead, and then by when they fall behind.
        ahead = sorted(
            (drawn[source] * self._total // weight, source) for source, weight in enumerate(self._weights)
        )
        due: list[tuple[int, int]] = []
        for turn in range(first, first + count):
            while ahead and ahead[0][0] < turn:
                _, source = heappop(ahead)
                heappush(due, ((drawn[source] + 1) * self._periods[source], source))
            _, source = heappop(due)
            drawn[source] += 1
            chosen.append(source)
            heappush(ahead, (drawn[source] * self._total // self._weights[source], source))
        return chosen, tuple(drawn)
