"""Take the rows of one source in order, from window to window."""

from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from msgspec.structs import replace

from batchwell.errors import DataError, SpecError
from batchwell_server.core.arrays import Ints
from batchwell_server.steps.position import Cursor, damaged_position
from batchwell_server.windows.order import Order, WindowId
from batchwell_server.windows.window import Window

LoadWindow = Callable[[WindowId], Awaitable[Window]]


@dataclass(frozen=True)
class Slice:
    """Some rows of a window."""

    source: int
    window: Window
    rows: Ints


@dataclass(kw_only=True)
class Walk:
    source: int
    order: Order
    load: LoadWindow
    step_rows: int
    repeat: bool
    cursor: Cursor
    window: Window
    # Those of the windows that this walk has entered.
    counts: Counter[str]

    @classmethod
    async def start(
        cls, source: int, order: Order, load: LoadWindow, cursor: Cursor, *, step_rows: int, repeat: bool
    ) -> "Walk":
        if cursor.group >= order.groups:
            raise damaged_position()
        window = await load(cursor.at)
        if cursor.digest not in (0, window.digest):
            names = sorted({pick.extent.file.name for pick in order.picks(cursor.at)})
            raise SpecError(
                f"The data has changed since this position was reached, though not in size: see "
                f"{_some(names)}. Restore it, or go on with load_state_dict(state, strict=False)."
            )
        walk = cls(
            source=source,
            order=order,
            load=load,
            step_rows=step_rows,
            repeat=repeat,
            cursor=cursor,
            window=window,
            counts=Counter(),
        )
        if not cursor.step_rows:
            walk._enter(cursor.at, window, lead=0)
        return walk

    @property
    def left(self) -> int:
        """The rows left in the open window."""
        return max(len(self.window) - self.cursor.row, 0)

    @property
    def upcoming(self) -> WindowId:
        return self.order.after(self.cursor.at, self.window.ends_group)

    def needs_another_window(self, count: int) -> bool:
        """Whether taking `count` rows would open one."""
        return self.left < count and (self.repeat or self.upcoming.epoch == self.cursor.epoch)

    async def take(self, count: int) -> list[Slice]:
        """The next `count` rows, or fewer where the epoch ends."""
        slices, taken, last_fruitful = [], 0, self.cursor.epoch
        while True:
            if rows := min(self.left, count - taken):
                slices.append(self._take_here(rows))
                taken, last_fruitful = taken + rows, self.cursor.epoch
            if not self.needs_another_window(count - taken):
                return slices
            at = self.upcoming
            if at.epoch > last_fruitful + 1:
                raise self.no_examples()
            self._enter(at, await self.load(at), lead=(count - taken) % self.step_rows)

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
