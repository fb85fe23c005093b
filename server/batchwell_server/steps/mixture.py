"""Which source a mixture draws on next."""

import math
from collections.abc import Sequence
from fractions import Fraction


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
        drawn, chosen = list(draws), []
        for turn in range(sum(draws) + 1, sum(draws) + count + 1):
            _, source = min(
                ((drawn[source] + 1) * self._periods[source], source)
                for source, weight in enumerate(self._weights)
                if drawn[source] * self._total < weight * turn
            )
            drawn[source] += 1
            chosen.append(source)
        return chosen, tuple(drawn)
