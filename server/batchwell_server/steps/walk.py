"""Take the rows of one source in order, from window to window."""

import itertools
from collections import Counter
from collections.abc import Awaitable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from msgspec.structs import replace

from batchwell.errors import DataError, SpecError
from batchwell_server.core.arrays import Ints
from batchwell_server.steps.position import Cursor, damaged_position
from batchwell_server.windows.order import Order, WindowId
from batchwell_server.windows.window import Window

# Many ranks would want more for a whole run, but each takes memory, and is lost work if the job stops.
_MOST_WINDOWS_AHEAD = 4


class Supply(Protocol):
    """The windows of one source."""

    def load(self, at: WindowId) -> Awaitable[Window]: ...

    def find(self, at: WindowId) -> Window | None:
        """The window, if it is built."""


class Slice(NamedTuple):
    """Some rows of a window."""

    source: int
    window: Window
    rows: Ints


@dataclass(kw_only=True)
class Walk:
    source: int
    order: Order
    supply: Supply
    step_rows: int
    repeat: bool
    cursor: Cursor
    window: Window
    # The windows that this walk has left behind.
    passed: list[WindowId] = field(default_factory=list)
    # Of the windows that it has entered. Whoever reports them clears them.
    counts: Counter[str] = field(default_factory=Counter)

    @classmethod
    async def start(
        cls, source: int, order: Order, supply: Supply, cursor: Cursor, *, step_rows: int, repeat: bool
    ) -> "Walk":
        if cursor.group >= order.groups:
            raise damaged_position()
        window = await supply.load(cursor.at)
        if cursor.digest not in (0, window.digest):
            names = sorted({pick.extent.file.name for pick in order.picks(cursor.at)})
            raise SpecError(
                f"The data has changed since this position was reached, though not in size: see "
                f"{_some(names)}. Restore it, or go on with load_state_dict(state, strict=False)."
            )
        walk = cls(
            source=source,
            order=order,
            supply=supply,
            step_rows=step_rows,
            repeat=repeat,
            cursor=cursor,
            window=window,
        )
        if not cursor.step_rows:
            walk._enter(cursor.at, window, lead=0)
        return walk

    @property
    def left(self) -> int:
        """The rows left in the open window."""
        return max(len(self.window) - self.cursor.row, 0)

    async def take(self, count: int) -> list[Slice]:
        """The next `count` rows, or fewer where the epoch ends."""
        slices, last_fruitful = [], self.cursor.epoch
        while True:
            if (rows := min(self.left, count)) > 0:
                slices.append(self._take_here(rows))
                count, last_fruitful = count - rows, self.cursor.epoch
            if not count:
                return slices
            at, _ = next(self._windows_ahead())
            if not self._reaches(at):
                return slices
            if at.epoch > last_fruitful + 1:
                raise self.no_examples()
            self.passed.append(self.cursor.at)
            self._enter(at, await self.supply.load(at), lead=count % self.step_rows)

    def would_wait(self, count: int) -> bool:
        """Whether taking `count` rows needs a window that is not built."""
        rows = self.left
        for at, window in self._windows_ahead() if rows < count else ():
            if rows >= count or not self._reaches(at):
                break
            if window is None:
                return True
            rows += len(window)
        return False

    def next_to_build(self, count: int) -> WindowId | None:
        """What is missing for `count` rows after the open window, or for the start of the next epoch."""
        for at, window in itertools.islice(self._windows_ahead(), _MOST_WINDOWS_AHEAD):
            if window is None:
                return at
            count -= len(window)
            if count <= 0 or not self._reaches(at):
                break
        return None

    def no_examples(self) -> DataError:
        """For a source that gave no row in a whole epoch."""
        names = _some([file.name for file in self.order.listing.files])
        reasons = sorted(name for name in self.counts if name.startswith(("dropped.", "skipped.")))
        if not reasons:
            return DataError(f"The dataset is empty: {names} holds no record. Point data at other files.")
        return DataError(
            f"No record of {names} gives an example: all were left out, as {', '.join(reasons)}. "
            "Check columns, max_length, overlong and split against the data."
        )

    def _reaches(self, at: WindowId) -> bool:
        return self.repeat or at.epoch == self.cursor.epoch

    def _windows_ahead(self) -> Iterator[tuple[WindowId, Window | None]]:
        """Those after the open one, through the first that is not built."""
        at = self.cursor.at
        window: Window | None = self.window
        while window is not None:
            at = self.order.after(at, window.ends_group)
            window = self.supply.find(at)
            yield at, window

    def _take_here(self, count: int) -> Slice:
        old = self.cursor
        rows = self.window.row_order(old.lead, old.step_rows)[old.row : old.row + count]
        self.cursor = replace(old, row=old.row + count, digest=self.window.digest)
        return Slice(self.source, self.window, rows)

    def _enter(self, at: WindowId, window: Window, lead: int) -> None:
        self.window = window
        self.cursor = Cursor(at.epoch, at.group, at.window, 0, window.digest, lead, self.step_rows)
        self.counts.update(window.counts)


def _some(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3:,} more files" if len(names) > 3 else "")
