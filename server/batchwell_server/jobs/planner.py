"""The plans of a job's packets, which all its ranks on this replica share."""

import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from batchwell_server.cache.executor import BatchingExecutor
from batchwell_server.cache.memo import Memo
from batchwell_server.jobs.concurrency import Background, gather
from batchwell_server.jobs.held import WindowKey
from batchwell_server.jobs.job import OrderedSource
from batchwell_server.jobs.prefetch import Goal, Prefetcher
from batchwell_server.jobs.windows import IsSpread, Windows
from batchwell_server.steps.mixture import expected_rows
from batchwell_server.steps.plan import Plan, first_step_needs, plan_packet, steps_per_packet
from batchwell_server.steps.position import Position, load_position
from batchwell_server.steps.walk import Walk


@dataclass(eq=False)
class SharedPlan:
    plan: Plan
    # The windows that no later packet needs. They are released when every stream here has taken its rows.
    used_up: list[WindowKey]
    served: int = 0
    released: bool = False


@dataclass(frozen=True, kw_only=True)
class Planning:
    """What the planners of all jobs work with."""

    windows: Windows
    # The thread that turns plans into messages.
    builders: BatchingExecutor
    plans: Memo[SharedPlan]
    background: Background


class Planner:
    """Plans the packets of one job and world size. It loads the window indexes, and prefetches later ones."""

    def __init__(self, planning: Planning, world_size: int) -> None:
        self._planning = planning
        self._windows = planning.windows
        self._world_size = world_size
        # The open streams of each rank.
        self.streams: Counter[int] = Counter()
        self.prefetcher = Prefetcher(planning.windows, planning.background)

    @property
    def shares_windows(self) -> bool:
        return self._is_spread() and self._windows.can_share

    async def get(self, sources: Sequence[OrderedSource], start: bytes) -> SharedPlan:
        plans, key = self._planning.plans, (sources[0].job.key, self._world_size, start)
        shared = await plans.get(key, lambda: self._plan(sources, start))
        if shared.released and not all(map(self._windows.held.find, shared.used_up)):
            # This stream is far behind the others. Plan again, so that its windows are prefetched.
            plans.discard(key)
            return await plans.get(key, lambda: self._plan(sources, start))
        return shared

    def note_served(self, shared: SharedPlan) -> None:
        shared.served += 1
        if shared.served >= self.streams.total():
            shared.released = True
            for key in shared.used_up:
                self._windows.held.release(key)

    async def _plan(self, sources: Sequence[OrderedSource], start: bytes) -> SharedPlan:
        spec, position = sources[0].job.spec, load_position(start, len(sources))
        step_rows = spec.batch_size * self._world_size
        walks = start_walks(sources, position, step_rows)
        memory_per_byte = self._windows.held.capacity / sum(source.order.window_bytes for source in sources)
        while True:
            needs = first_step_needs(position, walks, spec, self._world_size)
            if not any(map(Walk.missing, walks, needs)):
                break
            lacking = self._add_at_hand(sources, walks, needs)
            await gather(self._wait_for(sources[n], walks[n], needs[n], memory_per_byte) for n in lacking)

        packet_steps = steps_per_packet(spec, walks, position.step)
        needs = expected_rows(spec, position, walks, packet_steps * step_rows)
        if self._add_at_hand(sources, walks, needs):
            await self._let_windows_catch_up()
            self._add_at_hand(sources, walks, needs)
        plan = plan_packet(position, walks, spec, self._world_size, packet_steps)

        # The trainer is waiting for an epoch's short first packet, and prefetching would delay it.
        is_awaited = not position.step and plan.end and len(plan.steps) < packet_steps
        used_up = []
        for source, walk, rows in zip(sources, walks, needs, strict=True):
            passed = walk.passed if plan.end else [*walk.passed, walk.cursor.at]
            used_up += [WindowKey(source.key, at) for at in passed]
            if rows and not is_awaited:
                self._look_ahead(source, walk, rows, memory_per_byte)
        return SharedPlan(plan, used_up)

    def _add_at_hand(
        self, sources: Sequence[OrderedSource], walks: list[Walk], needs: list[int]
    ) -> list[int]:
        """Give each walk the windows that are in memory, until it has its `needs` in rows.

        Returns the sources that need a window that isn't in memory.
        """
        lacking = []
        for source, walk, rows in zip(sources, walks, needs, strict=True):
            while at := walk.missing(rows):
                if (index := self._windows.find(source, at)) is None:
                    lacking.append(walk.source)
                    break
                walk.add(index)
        return lacking

    async def _wait_for(self, source: OrderedSource, walk: Walk, rows: int, memory_per_byte: float) -> None:
        while at := walk.missing(rows):
            if walk.windows and self.shares_windows:
                self._look_ahead(source, walk, rows, memory_per_byte)  # One step may need many windows.
            walk.add(await self._windows.index(source, at, self._spread_test()))

    def _look_ahead(self, source: OrderedSource, walk: Walk, rows: int, memory_per_byte: float) -> None:
        goal = Goal(
            open_at=walk.cursor.at,
            open_window=walk.windows[0] if walk.windows else None,
            rows=rows,
            # Prefetch about one window per replica, so that every replica has work.
            windows=-(-self._world_size // max(len(self.streams), 1)) if self.shares_windows else 1,
            memory_bytes=int(memory_per_byte * source.order.window_bytes),
            is_spread=self._spread_test(),
        )
        self.prefetcher.aim(source, goal)

    async def _let_windows_catch_up(self) -> None:
        """Wait for the messages that are being built, and then at most as long again for the job's windows.

        An idle replica waits for nothing. A busy one would otherwise find no window built, so its packets
        would be short, and their many messages would keep it busy.
        """
        started = time.monotonic()
        await self._planning.builders.drain()
        await self.prefetcher.wait(seconds=time.monotonic() - started)

    def _spread_test(self) -> IsSpread:
        """Return a function that tells whether other replicas serve some of the job's ranks.

        Ranks that connect later count. Those that leave are ignored, as all leave at an epoch's end.
        """
        streams, world_size = self.streams, self._world_size
        was_spread = self._is_spread()
        return lambda: was_spread and len(streams) < world_size

    def _is_spread(self) -> bool:
        return len(self.streams) < self._world_size


def start_walks(sources: Sequence[OrderedSource], position: Position, step_rows: int) -> list[Walk]:
    return [
        Walk(number, source.order, cursor, source.job.spec, step_rows)
        for number, (source, cursor) in enumerate(zip(sources, position.cursors, strict=True))
    ]
