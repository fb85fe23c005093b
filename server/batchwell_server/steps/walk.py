"""Take the rows of one source in order, from window to window."""

import itertools
import math
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from batchwell.errors import DataError
from batchwell_server.core.arrays import Ints
from batchwell_server.core.spec import Spec
from batchwell_server.layouts import keeps_sources_apart, takes_whole_steps
from batchwell_server.orders.order import Order, WindowId
from batchwell_server.steps.position import SourceCursor
from batchwell_server.windows.index import WindowIndex
from batchwell_server.windows.leftover import data_changed

# Rows that a mixture takes together: their number, their tokens, and under `epochs` the `Order.time` of their
# midpoint.
Draw = tuple[int, int, float]

_ROWS_LISTED_AT_ONCE = 128


class Slice(NamedTuple):
    """Some rows of a window."""

    source: int
    window: WindowIndex
    rows: Ints


class Walk:
    """It loads nothing itself: ask which window is `missing`, `add` that one's index, and then `take`."""

    def __init__(self, source: int, order: Order, cursor: SourceCursor, spec: Spec, step_rows: int) -> None:
        self.source = source
        self.cursor = cursor
        # The open window, and those after it that have been added.
        self.windows: deque[WindowIndex] = deque()
        # The windows that this walk has left behind.
        self.passed: list[WindowId] = []
        # The counters of the windows that it has entered. The caller clears them after reporting them.
        self.counts: Counter[str] = Counter()
        self.firsts: dict[str, int] = {}
        self._order = order
        self._spec = spec
        self._step_rows = step_rows
        self._rows_ahead = 0
        self._last_epoch_with_rows = order.epoch_of(cursor.at)

    @property
    def left(self) -> int:
        """The rows left in the open window."""
        return max(len(self.windows[0]) - self.cursor.row, 0) if self.windows else 0

    @property
    def reaches_end(self) -> bool:
        """Whether the source has no rows beyond those in the loaded windows."""
        if self._spec.repeat or not self.windows:
            return False
        return self._order.epoch_of(self.windows[-1].facts.following) > self._order.epoch_of(self.cursor.at)

    @property
    def is_empty(self) -> bool:
        """Whether the source has given no row and will give none."""
        return self.reaches_end and not (self._rows_ahead or self.cursor.examples)

    @property
    def rows_per_epoch(self) -> float:
        """An estimate from the open window, for a mixture by `epochs`."""
        if not self.windows:
            return 0
        at, start = self.cursor.at, self.cursor.entered
        span = self._order.time(at, _end_of(self.windows[0], start)) - self._order.time(at, start)
        return len(self.windows[0]) / span if span > 0 else 0

    def missing(self, count: int) -> WindowId | None:
        """The next window needed to take `count` rows or to know that the epoch has fewer, if any."""
        if not self.windows:
            # The first step opens every source, so that an unreadable one fails at once. A source whose
            # digest was cleared is opened too, since a later resume with changed files needs the digest.
            is_known = self.cursor.step_rows and (self.cursor.digest or self._spec.is_legacy)
            return self.cursor.at if count or not is_known else None
        if self._rows_ahead >= count or self.reaches_end:
            return None
        following = self.windows[-1].facts.following
        if self._order.epoch_of(following) > self._last_epoch_with_rows + 1:
            raise self.no_examples()
        return following

    def add(self, window: WindowIndex) -> None:
        self.windows.append(window)
        if len(window):
            self._last_epoch_with_rows = self._order.epoch_of(window.facts.at)
        if len(self.windows) > 1:
            self._rows_ahead += len(window)
            return
        if self.cursor.digest not in (0, window.facts.digest):
            self._restart_window(window)
        elif not self.cursor.step_rows:
            self._enter(lead=0, start=self.cursor.entered)
        elif not self._spec.is_legacy:
            self.cursor = replace(self.cursor, digest=window.facts.digest)
        self._rows_ahead = self.left

    def upcoming(self, rows_per_draw: int) -> Iterator[Draw]:
        """The loaded rows, in the order in which `take` would give them from here on."""
        rows = self._list_rows(list(self.windows), self.cursor)
        with_rest = self.reaches_end and not keeps_sources_apart(self._spec)
        return rows if rows_per_draw == 1 else _in_groups(rows, rows_per_draw, with_rest)

    def take(self, count: int) -> list[Slice]:
        """The next `count` rows, or fewer where the epoch ends. No window may be missing for them."""
        slices, wanted = [], count
        while True:
            if (rows := min(self.left, count)) > 0:
                slices.append(self.take_here(rows, times=1)[0])
                count -= rows
            if not count or len(self.windows) < 2:
                return slices
            self.passed.append((left := self.windows.popleft()).facts.at)
            if self._spec.is_legacy:
                lead = count % self._step_rows
            else:
                lead = (count - wanted) % self._step_rows if takes_whole_steps(self._spec) else 0
            self._enter(lead, _end_of(left, self.cursor.entered))

    def take_here(self, count: int, times: int) -> tuple[Slice, list[SourceCursor]]:
        """Take `count` rows from the open window, `times` times. Also returns the cursor after each time."""
        old, window = self.cursor, self.windows[0]
        rows = window.row_order(old.lead, old.step_rows)[old.row : old.row + count * times]
        tokens, examples = (
            window.totals[name][rows].cumsum()[count - 1 :: count].tolist() for name in ("tokens", "examples")
        )
        end = _end_of(window, old.entered)
        cursors = [
            replace(
                old,
                row=row,
                digest=window.facts.digest,
                tokens=old.tokens + more_tokens,
                examples=old.examples + more_examples,
                reached=end - (end - old.entered) * (1 - row / len(window)),
            )
            for row, more_tokens, more_examples in zip(
                range(old.row + count, old.row + len(rows) + 1, count), tokens, examples, strict=True
            )
        ]
        self.cursor = cursors[-1]
        self._rows_ahead -= len(rows)
        return Slice(self.source, window, rows), cursors

    def no_examples(self) -> DataError:
        """For a source that gave no row in a whole epoch."""
        names = self._order.name_files()
        counted = {*self.counts, *(name for window in self.windows for name in window.facts.counts)}
        reasons = sorted(name for name in counted if name.startswith(("dropped.", "skipped.")))
        if not reasons:
            return DataError(f"The dataset is empty: {names} holds no record. Point data at other files.")
        remedy = "Check columns, max_length and overlong against the data."
        if "noted.no_reply" in counted:
            remedy = (
                "Its conversations have no assistant turn to train on. For prompts to generate from, pass "
                'the option generate=True: task={"sft": {"generate": True}}.'
            )
        elif "skipped.filtered" in counted:
            remedy = "Check where and transform against the data."
        elif {"skipped.undesirable", "skipped.zero_weight"} & counted:
            remedy = "If their label or weight means something else, name its column in ignore."
        elif "skipped.not_sampled" in counted:
            remedy = "Raise its epochs."
        if "skipped.other_split" in counted:
            split = self._spec.sources[self.source].split
            change = "raise" if split == "validation" else "lower"
            share = f"{change} validation_share, to put more records into the {split} split."
            remedy = share.capitalize() if len(reasons) == 1 else f"{remedy} Or {share}"
        return DataError(
            f"No record of {names} gives an example: all were left out, as {', '.join(reasons)}. {remedy}"
        )

    def name_firsts(self, source: str) -> dict[str, str]:
        """For each counter, a description of the first record that it counts."""
        return {key: self._order.listing.name_record(source, origin) for key, origin in self.firsts.items()}

    def _list_rows(self, windows: Sequence[WindowIndex], cursor: SourceCursor) -> Iterator[Draw]:
        first, lead, step_rows, start = cursor.row, cursor.lead, cursor.step_rows, cursor.entered
        listed, epoch, time = 0, cursor.epoch, self._order.time
        for window in windows:
            at = window.facts.at
            start, epoch = (start if at.epoch == epoch else 0.0), at.epoch
            order, end = window.row_order(lead, step_rows), _end_of(window, start)
            for row in range(first, len(window), _ROWS_LISTED_AT_ONCE):
                sizes = window.totals["tokens"][order[row : row + _ROWS_LISTED_AT_ONCE]].tolist()
                middles = (start + (end - start) * (n + 0.5) / len(order) for n in itertools.count(row))
                times = map(partial(time, at), middles) if self._spec.has_epochs else itertools.repeat(0.0)
                yield from zip(itertools.repeat(1), sizes, times)
            listed += max(len(window) - first, 0)
            first, lead, step_rows, start = 0, -listed % self._step_rows, self._step_rows, end

    def _restart_window(self, window: WindowIndex) -> None:
        """Handle a window whose digest differs from the position's.

        A legacy position may be from the first release, which read some records wrongly. If the window holds
        such a record, its rows can't be matched up, so it starts again. Any other difference means that the
        data was edited.
        """
        corrected = [
            key.removeprefix("corrected.") for key in window.facts.counts if key.startswith("corrected.")
        ]
        if not (self._spec.is_legacy and corrected):
            raise data_changed(self._order, self.cursor.at)
        self._enter(lead=0, start=self.cursor.entered)
        self.counts.update(f"restarted.{what}" for what in corrected)

    def _enter(self, lead: int, start: float) -> None:
        """Move the cursor to the start of `windows[0]`. `start` is the share of the pass before it."""
        window, passes = self.windows[0], self.cursor.passes
        if window.facts.at.epoch != self.cursor.epoch:
            passes, start = passes + self._order.sample(self.cursor.at), 0.0
        self.cursor = replace(
            self.cursor.at_start_of(window.facts.at),
            digest=window.facts.digest,
            lead=lead,
            step_rows=self._step_rows,
            passes=passes,
            entered=start,
            reached=start if len(window) else _end_of(window, start),
        )
        self.counts.update(window.facts.counts)
        self.firsts = window.facts.firsts | self.firsts


def _end_of(window: WindowIndex, start: float) -> float:
    """How far a pass has come after this window."""
    return 1 - (1 - start) * (1 - window.facts.share_of_rest)


def _in_groups(rows: Iterator[Draw], size: int, with_rest: bool) -> Iterator[Draw]:
    """Group the rows into whole steps. A source's last few rows come at the very end, so no step is split."""
    while len(group := list(itertools.islice(rows, size))) == size:
        yield size, sum(tokens for _, tokens, _ in group), group[size // 2][2]
    if with_rest:
        yield from ((1, tokens, math.inf) for _, tokens, _ in group)
