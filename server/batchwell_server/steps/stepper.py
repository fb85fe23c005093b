"""Advance a position step by step, by taking rows from the sources' walks."""

from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from batchwell_server.core.spec import Spec
from batchwell_server.layouts import keeps_sources_apart
from batchwell_server.steps.mixture import Mixer
from batchwell_server.steps.position import Position
from batchwell_server.steps.walk import Slice, Walk


class Taken(NamedTuple):
    """The rows of some steps."""

    slices: list[Slice]
    # As `Drawn.turns`.
    turns: list[int]
    # After each of the steps.
    positions: list[Position]


class Stepper:
    """It starts at the walks' cursors. After windows are added to the walks, make a new one."""

    def __init__(self, start: Position, walks: Sequence[Walk], spec: Spec, step_rows: int) -> None:
        self.position = start
        self.ended = bool(spec.max_tokens) and start.tokens >= spec.max_tokens
        # The rows of a short last step that is left out.
        self.dropped: list[Slice] = []
        # For each source: the rows that the latest attempt needed. See `Walk.missing`.
        self.needs = [0] * len(walks)
        self._walks = walks
        self._spec = spec
        self._step_rows = step_rows
        self._mixer = Mixer(spec, start, walks, step_rows)

    def first_needs(self) -> list[int]:
        """The rows needed of each source, as far as the loaded windows tell. It uses up this stepper."""
        return self.needs if self.ended else self._mixer.draw(self._step_rows).needs

    def next_steps(self, most: int) -> Taken | None:
        """One step, or several of a single source's open window. None if a window is missing."""
        walk = self._walks[0]
        count = self._within_budget(min(walk.left // self._step_rows, most)) if len(self._walks) == 1 else 0
        if count <= 1:
            return self.leap(1)
        part, cursors = walk.take_here(self._step_rows, times=count)
        start = self.position
        positions = [replace(start, step=start.step + n, cursors=(one,)) for n, one in enumerate(cursors, 1)]
        self._move_to(positions[-1])
        return Taken([part], [], positions)

    def leap(self, most: int) -> Taken | None:
        """Take up to `most` steps, and give only the final position. None if a window is missing."""
        wanted = self._within_budget(most) * self._step_rows
        turns, counts, self.needs = self._mixer.draw(wanted)
        if any(walk.missing(need) for walk, need in zip(self._walks, self.needs, strict=True) if need):
            return None
        if self._spec.has_epochs and (empty := [walk for walk in self._walks if walk.is_empty]):
            raise empty[0].no_examples()
        is_last = len(self._walks) > 1 and len(turns) < wanted
        drops_rests = is_last and keeps_sources_apart(self._spec)
        if is_last and not drops_rests:
            # Asking for one row more opens their last windows, which may be empty.
            counts = [count + 1 for count in counts]
        slices = [part for walk, n in zip(self._walks, counts, strict=True) if n for part in walk.take(n)]
        rows = sum(len(part.rows) for part in slices)
        if drops_rests:
            self.dropped = [part for walk in self._walks for part in walk.take(self._step_rows)]
        if not (rows or self.dropped) and self.position.step == 0:
            raise self._walks[0].no_examples()
        steps, rest = divmod(rows, self._step_rows)
        self.ended = rows < wanted
        if rest and self._spec.last_step == "drop":
            self.dropped = slices
        elif rest:
            steps += 1
        if not steps:
            return Taken([], [], [])
        draws, balance = self._mixer.counts
        cursors = tuple(walk.cursor for walk in self._walks)
        step = self.position.step + steps
        self._move_to(replace(self.position, step=step, cursors=cursors, draws=draws, balance=balance))
        return Taken(slices, turns, [self.position])

    def _within_budget(self, steps: int) -> int:
        """Limit `steps` so that only the last can reach `max_tokens`, judging by the loaded windows."""
        if steps <= 1 or not self._spec.max_tokens:
            return steps
        longest = max((window.most_tokens for walk in self._walks for window in walk.windows), default=1)
        room = self._spec.max_tokens - self.position.tokens
        return min(max(room // (longest * self._step_rows), 1), steps)

    def _move_to(self, position: Position) -> None:
        self.position = position
        if self._spec.max_tokens and position.tokens >= self._spec.max_tokens:
            self.ended = True
