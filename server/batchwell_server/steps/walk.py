"""Take the rows of one source in order, from window to window."""

from collections import Counter, deque
from typing import NamedTuple

from msgspec.structs import replace

from batchwell.errors import DataError, SpecError
from batchwell_server.core.arrays import Ints
from batchwell_server.orders.order import Order, WindowId
from batchwell_server.steps.position import Cursor
from batchwell_server.windows.index import WindowIndex


class Slice(NamedTuple):
    """Some rows of a window."""

    source: int
    window: WindowIndex
    rows: Ints


class Walk:
    """It loads nothing itself: ask which window is `missing`, `add` that one's index, and then `take`."""

    def __init__(
        self,
        source: int,
        order: Order,
        cursor: Cursor,
        *,
        step_rows: int,
        repeat: bool,
        is_legacy: bool = False,
    ) -> None:
        self.source = source
        self.cursor = cursor
        # The open window, and those after it that have been added.
        self.windows: deque[WindowIndex] = deque()
        # The windows that this walk has left behind.
        self.passed: list[WindowId] = []
        # Of the windows that it has entered. Whoever reports them clears them.
        self.counts: Counter[str] = Counter()
        self.firsts: dict[str, int] = {}
        self._order = order
        self._step_rows = step_rows
        self._repeat = repeat
        self._is_legacy = is_legacy
        self._rows_ahead = 0
        self._last_epoch_with_rows = cursor.epoch

    @property
    def left(self) -> int:
        """The rows left in the open window."""
        return max(len(self.windows[0]) - self.cursor.row, 0) if self.windows else 0

    def missing(self, count: int) -> WindowId | None:
        """The next window to add, before `count` rows can be taken or the epoch is known to have fewer."""
        if not self.windows:
            # The first step opens every source, so that one that can't be read fails at once.
            return self.cursor.at if count or not self.cursor.step_rows else None
        following = self.windows[-1].facts.following
        if self._rows_ahead >= count or not (self._repeat or following.epoch == self.cursor.epoch):
            return None
        if following.epoch > self._last_epoch_with_rows + 1:
            raise self.no_examples()
        return following

    def add(self, window: WindowIndex) -> None:
        self.windows.append(window)
        if len(window):
            self._last_epoch_with_rows = window.facts.at.epoch
        if len(self.windows) > 1:
            self._rows_ahead += len(window)
            return
        if self.cursor.digest not in (0, window.facts.digest):
            self._start_again(window)
        elif not self.cursor.step_rows:
            self._enter(lead=0)
        self._rows_ahead = self.left

    def take(self, count: int) -> list[Slice]:
        """The next `count` rows, or fewer where the epoch ends. No window may be missing for them."""
        slices = []
        while True:
            if (rows := min(self.left, count)) > 0:
                slices.append(self._take_here(rows))
                count -= rows
            if not count or len(self.windows) < 2:
                return slices
            self.passed.append(self.windows.popleft().facts.at)
            self._enter(lead=count % self._step_rows)

    def no_examples(self) -> DataError:
        """For a source that gave no row in a whole epoch."""
        names = _some([file.name for file in self._order.listing.files])
        counted = {*self.counts, *(name for window in self.windows for name in window.facts.counts)}
        reasons = sorted(name for name in counted if name.startswith(("dropped.", "skipped.")))
        if not reasons:
            return DataError(f"The dataset is empty: {names} holds no record. Point data at other files.")
        remedy = "Check columns, max_length, overlong and split against the data."
        if "noted.no_reply" in counted:
            remedy = (
                "Its conversations have no assistant turn to train on. For prompts to generate from, pass "
                'the option generate=True: task={"sft": {"generate": True}}.'
            )
        elif "skipped.filtered" in counted:
            remedy = "Check where and transform against the data."
        elif {"skipped.undesirable", "skipped.zero_weight"} & counted:
            remedy = "If their label or weight means something else, name its column in ignore."
        return DataError(
            f"No record of {names} gives an example: all were left out, as {', '.join(reasons)}. {remedy}"
        )

    def name_firsts(self, source: str) -> dict[str, str]:
        """By counter, the first record that it counts, in words."""
        return {key: self._order.listing.name_record(source, origin) for key, origin in self.firsts.items()}

    def _start_again(self, window: WindowIndex) -> None:
        """For a window that is not what the position expects.

        A position of the legacy order may be from the first release, which read some records wrongly. Where
        the window holds such a record, its rows can't be matched up. Any other difference is an edit.
        """
        corrected = [
            key.removeprefix("corrected.") for key in window.facts.counts if key.startswith("corrected.")
        ]
        if not (self._is_legacy and corrected):
            names = sorted({pick.extent.file.name for pick in self._order.picks(self.cursor.at)})
            raise SpecError(
                f"The data has changed since this position was reached, though not in size: see "
                f"{_some(names)}. Restore it (and ignore, if you changed that), or go on with "
                "load_state_dict(state, strict=False)."
            )
        self._enter(lead=0)
        self.counts.update(f"restarted.{what}" for what in corrected)

    def _take_here(self, count: int) -> Slice:
        old, window = self.cursor, self.windows[0]
        rows = window.row_order(old.lead, old.step_rows)[old.row : old.row + count]
        self.cursor = replace(old, row=old.row + count, digest=window.facts.digest)
        self._rows_ahead -= count
        return Slice(self.source, window, rows)

    def _enter(self, lead: int) -> None:
        facts = self.windows[0].facts
        start = self.cursor.at_start_of(facts.at)
        self.cursor = replace(start, digest=facts.digest, lead=lead, step_rows=self._step_rows)
        self.counts.update(facts.counts)
        self.firsts = facts.firsts | self.firsts


def _some(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3:,} more files" if len(names) > 3 else "")
