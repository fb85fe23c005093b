"""Which source each row of a stream comes from.

Rows are drawn one at a time, so their order doesn't depend on the batch shape. Only a job that needs whole
steps from one source draws a step at a time. Saved positions depend on every choice here.
"""

import math
from collections.abc import Iterator, Sequence
from heapq import heappop, heappush
from typing import NamedTuple

from batchwell_server.core.spec import Spec
from batchwell_server.layouts import takes_whole_steps
from batchwell_server.steps.position import Balance, Position
from batchwell_server.steps.quota import quota_for
from batchwell_server.steps.schedule import period_at
from batchwell_server.steps.walk import Draw, Walk


class Drawn(NamedTuple):
    # The source of each row. Empty for a single source.
    turns: list[int]
    # For each source: the rows to take from it.
    rows: list[int]
    # For each source: how many rows it must have loaded, or be known to lack, for this result to be final.
    needs: list[int]


class Mixer:
    """It reads the walks as they are when it is created. Take from them exactly the rows that it draws."""

    def __init__(self, spec: Spec, start: Position, walks: Sequence[Walk], step_rows: int) -> None:
        self._spec = spec
        self._rows_per_draw = step_rows if takes_whole_steps(spec) else 1
        self._quota = quota_for(tuple(source.weight for source in spec.sources))
        self._draws = list(start.draws)
        self._balance = start.balance
        self._tokens = start.tokens
        self._count = len(walks)
        self._looks_ahead = self._count > 1 and bool(
            spec.stages or spec.weight_by == "tokens" or spec.has_epochs
        )
        if self._looks_ahead:
            self._upcoming = [walk.upcoming(self._rows_per_draw) for walk in walks]
            self._ends = [walk.reaches_end for walk in walks]
            # For each source: its next draw if that was peeked at, and the rows that peeking has needed.
            self._next: list[Draw | None] = [None] * self._count
            self._seen = [0] * self._count
            self._choices = self._by_progress() if spec.has_epochs else self._by_weight()

    @property
    def counts(self) -> tuple[tuple[int, ...], Balance]:
        """`Position.draws` and `Position.balance`, after all that was drawn."""
        return tuple(self._draws), self._balance

    def draw(self, count: int) -> Drawn:
        """Draw `count` rows, a multiple of the step size. Fewer at the end, or if a window is missing."""
        if self._count == 1:
            return Drawn([], [count], [count])
        if not self._looks_ahead:
            turns, draws = self._quota.draw(self._draws, count // self._rows_per_draw)
            rows = [(new - old) * self._rows_per_draw for old, new in zip(self._draws, draws, strict=True)]
            self._draws = list(draws)
            return Drawn([turn for turn in turns for _ in range(self._rows_per_draw)], rows, rows)
        turns, rows = [], [0] * self._count
        for source, (size, _, _) in self._choices:
            rows[source] += size
            turns += [source] * size
            if len(turns) >= count:
                break
        needs = self._seen
        self._seen = [max(seen - taken, 0) for seen, taken in zip(needs, rows, strict=True)]
        return Drawn(turns, rows, needs)

    def _peek(self, source: int) -> Draw | None:
        if (draw := self._next[source]) is None:
            draw = self._next[source] = next(self._upcoming[source], None)
            self._seen[source] += self._rows_per_draw if draw is None else draw[0]
        return draw

    def _by_weight(self) -> Iterator[tuple[int, Draw]]:
        by_tokens = self._spec.weight_by == "tokens"
        while True:
            period = period_at(self._spec, self._tokens)
            if period.start != self._balance.since:
                self._carry_over(period.start)
            if period.is_before_stages and not by_tokens:
                sources = self._quota.turns(self._draws)
            else:
                sources = self._fair_turns(period.shares, by_tokens)
            while self._tokens < period.end:
                if (source := next(sources, None)) is None or (draw := self._peek(source)) is None:
                    return
                self._next[source] = None
                self._tokens += draw[1]
                self._draws[source] += draw[1] if by_tokens else 1
                yield source, draw

    def _fair_turns(self, shares: Sequence[float], by_tokens: bool) -> Iterator[int]:
        """Weighted fair queuing: the next draw is the one whose midpoint is due first."""
        credits = self._balance.credits or [0.0] * self._count
        waiting: list[tuple[float, int]] = []

        def enqueue(source: int) -> bool:
            if draw := self._peek(source):
                due = self._draws[source] + (draw[1] if by_tokens else 1) / 2 - credits[source]
                heappush(waiting, (due / shares[source], source))
            return draw is not None

        # A list, not a generator: all sources must be peeked at, so that their missing windows load together.
        are_known = all([enqueue(source) for source, share in enumerate(shares) if share])  # noqa: C419
        while are_known:
            yield (source := heappop(waiting)[1])
            are_known = enqueue(source)

    def _carry_over(self, since: int) -> None:
        """Restart the counts for new weights, and keep each source's deficit as a credit.

        Otherwise the many short periods of a ramp would starve a small source.
        """
        shares, total = period_at(self._spec, self._balance.since).shares, sum(self._draws)
        old = zip(self._balance.credits or [0.0] * self._count, shares, self._draws, strict=True)
        self._balance = Balance(since, tuple(credit + share * total - drawn for credit, share, drawn in old))
        self._draws = [0] * self._count

    def _by_progress(self) -> Iterator[tuple[int, Draw]]:
        """Under `epochs`, the source that has delivered the smallest share of its data goes next."""
        origins = self._balance.credits or [0.0] * self._count
        waiting: list[tuple[tuple[float, float], int, Draw]] = []
        unseen = list(range(self._count))
        while True:
            draws = list(map(self._peek, unseen))
            for source, draw in zip(unseen, draws, strict=True):
                if draw is not None:
                    heappush(waiting, (_rescale(draw[2], origins[source]), source, draw))
                elif not self._ends[source]:
                    return
            if not waiting:
                return
            _, source, draw = heappop(waiting)
            self._next[source], unseen = None, [source]
            yield source, draw


def _rescale(time: float, origin: float) -> tuple[float, float]:
    """The epoch, and how far a source is through what it had left of that epoch at `origin`.

    >>> _rescale(3.75, origin=3.5), _rescale(4.25, origin=3.5)
    ((3, 0.5), (4, 0.25))
    """
    if time == math.inf:
        return time, 0
    epoch = math.floor(time)
    start = origin if math.floor(origin) == epoch else epoch
    return epoch, (time - start) / (epoch + 1 - start)


def expected_rows(spec: Spec, start: Position, walks: Sequence[Walk], rows: int) -> list[int]:
    """Estimate each source's part of the next `rows` rows. It only decides what is prefetched."""
    if len(walks) == 1 and not spec.has_epochs:
        return [rows]
    if spec.has_epochs:
        shares = [_normalized([walk.rows_per_epoch for walk in walks])]
    else:
        soon = start.tokens + 8 * rows * spec.max_length
        shares = [list(period_at(spec, tokens).shares) for tokens in (start.tokens, soon)]
    if spec.weight_by == "tokens":
        sizes = [walk.windows[0].mean_cost if walk.windows else spec.max_length for walk in walks]
        shares = [_normalized([a / b for a, b in zip(some, sizes, strict=True)]) for some in shares]
    return [min(int(share * rows) + 2, rows) if share else 0 for share in map(max, shares[0], shares[-1])]


def _normalized(weights: list[float]) -> list[float]:
    total = sum(weights) or 1
    return [weight / total for weight in weights]
