"""Get the windows that a job needs next, before it asks for them."""

import asyncio
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from batchwell_server.jobs.concurrency import Background
from batchwell_server.jobs.job import OrderedSource
from batchwell_server.jobs.windows import IsSpread, Windows
from batchwell_server.orders.order import WindowId
from batchwell_server.windows.index import WindowIndex

# The limit per source. Thousands of ranks would need more windows for a whole packet, but prefetched windows
# are wasted if the job stops.
_MOST_WINDOWS_AHEAD = 16
# How often to poll for windows that other replicas are building.
_SECONDS_BETWEEN_LOOKS = 0.1


class Goal(NamedTuple):
    # The current window, and its index if the planner had it.
    open_at: WindowId
    open_window: WindowIndex | None
    # What to prefetch after the current window: at least `rows` rows and `windows` windows, as far as
    # `memory_bytes` allows.
    rows: int
    windows: int
    memory_bytes: int
    is_spread: IsSpread


class Prefetcher:
    """Prefetches windows for one job.

    A source's windows are built one at a time and in order, because its open files are read in order. A
    window that another replica is building is skipped for the next one, which is how replicas share the work.
    """

    def __init__(self, windows: Windows, background: Background) -> None:
        self._windows = windows
        self._background = background
        # By `OrderedSource.key`.
        self._goals: dict[str, Goal] = {}
        self._tasks: dict[str, asyncio.Task[None]] = {}

    def aim(self, source: OrderedSource, goal: Goal) -> None:
        self._goals[source.key] = goal
        if source.key not in self._tasks and any(self._lacking(source)):
            task = self._tasks[source.key] = self._background.start(self._pursue(source))
            task.add_done_callback(lambda _: self._tasks.pop(source.key))

    async def wait(self, seconds: float) -> None:
        """Wait until every goal is reached, but for at most `seconds`."""
        if self._tasks:
            await asyncio.wait(self._tasks.values(), timeout=seconds)

    def cancel(self) -> None:
        for task in self._tasks.values():
            task.cancel()

    async def _pursue(self, source: OrderedSource) -> None:
        # Get each window only once. If memory is short, it could otherwise be built and evicted for ever.
        got: set[WindowId] = set()
        with suppress(Exception):  # The stream reports the error when it reaches that window.
            while lacking := [at for at in self._lacking(source) if at not in got]:
                if at := await self._get_one(source, lacking):
                    got = {at, *(earlier for earlier in got if self._is_ahead(source, earlier))}
                else:
                    await asyncio.sleep(_SECONDS_BETWEEN_LOOKS)

    async def _get_one(self, source: OrderedSource, windows: list[WindowId]) -> WindowId | None:
        """Get the first of these windows that no other replica is building, and return its id, if any."""
        for at in windows:
            if await self._windows.try_index(source, at, self._goals[source.key].is_spread) is not None:
                return at
        return None

    def _is_ahead(self, source: OrderedSource, at: WindowId) -> bool:
        open_at = self._goals[source.key].open_at
        return (at.epoch, at.group, at.window) >= (open_at.epoch, open_at.group, open_at.window)

    def _lacking(self, source: OrderedSource) -> Iterator[WindowId]:
        """Yield the windows up to the goal that are not in memory, as far as their ids are known yet.

        If the stream ends with this epoch, only the first window of the next epoch is wanted, for the next
        stream.
        """
        goal = self._goals[source.key]
        if (typical := goal.open_window) is None:
            if self._windows.find(source, goal.open_at) is None:
                yield goal.open_at
            return
        at: WindowId | None = typical.facts.following
        rows = 0
        memory = goal.memory_bytes - typical.facts.payload_bytes
        for count in range(1, _MOST_WINDOWS_AHEAD + 1):
            if at is None:
                return
            index = self._windows.find(source, at)
            typical = index or typical
            size = typical if index is None else index
            if (memory := memory - size.facts.payload_bytes) < 0:
                return
            if index is None:
                yield at
            rows += len(size)
            epoch_of = source.order.epoch_of
            is_beyond = epoch_of(at) > epoch_of(goal.open_at) and not source.job.spec.repeat
            if (rows >= max(goal.rows, 1) and count >= goal.windows) or (is_beyond and len(size)):
                return
            at = source.order.predict(at) if index is None else index.facts.following
