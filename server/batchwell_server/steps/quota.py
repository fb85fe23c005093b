"""The order in which sources are drawn, if their weights are fixed shares of the rows."""

import math
from collections.abc import Iterator, Sequence
from fractions import Fraction
from functools import lru_cache
from heapq import heappop, heappush
from itertools import count, islice


@lru_cache(maxsize=64)
def quota_for(weights: tuple[float, ...]) -> "Quota":
    return Quota(weights)


class Quota:
    """After any number of draws, each source has its exact share of them, rounded up or down.

    Of the sources that are not ahead of their share, the one that would fall behind first is drawn (the quota
    method of Balinski and Young). All decisions use integers, so every machine agrees.

    >>> Quota([0.75, 0, 0.25]).draw((0, 0, 0), 8)
    ([0, 0, 0, 2, 0, 0, 0, 2], (6, 0, 2))
    """

    def __init__(self, weights: Sequence[float]) -> None:
        exact = [Fraction(repr(weight)) for weight in weights]
        scale = math.lcm(*(weight.denominator for weight in exact))
        self._weights = [int(weight * scale) for weight in exact]
        self._total = sum(self._weights)
        cycle = math.lcm(*filter(None, self._weights))
        self._periods = [weight and cycle // weight for weight in self._weights]

    def draw(self, draws: Sequence[int], count: int) -> tuple[list[int], tuple[int, ...]]:
        """The next `count` sources, and how often each has been drawn after them."""
        chosen, drawn = list(islice(self.turns(draws), count)), list(draws)
        for source in chosen:
            drawn[source] += 1
        return chosen, tuple(drawn)

    def turns(self, draws: Sequence[int]) -> Iterator[int]:
        """Yield the next sources without end. `draws` says how often each has been drawn so far."""
        drawn, weights = list(draws), self._weights
        # Two heaps of sources. `ahead` is ordered by the last turn at which a source is ahead of its share,
        # and `due` by when it would fall behind.
        ahead = sorted(
            (drawn[source] * self._total // weight, source) for source, weight in enumerate(weights) if weight
        )
        due: list[tuple[int, int]] = []
        for turn in count(sum(times for times, weight in zip(drawn, weights, strict=True) if weight) + 1):
            while ahead and ahead[0][0] < turn:
                _, source = heappop(ahead)
                heappush(due, ((drawn[source] + 1) * self._periods[source], source))
            _, source = heappop(due)
            drawn[source] += 1
            heappush(ahead, (drawn[source] * self._total // weights[source], source))
            yield source
