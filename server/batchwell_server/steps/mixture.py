"""Which source a mixture draws on next."""

import math
from collections.abc import Sequence
from fractions import Fraction
from heapq import heappop, heappush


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
        self._periods = [math.lcm(*self._weights) // weight for weight in self._weights]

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
