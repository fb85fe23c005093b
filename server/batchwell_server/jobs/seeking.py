"""Finds the position of a later step from the windows' indexes, which hold no tokens."""

import asyncio
from collections.abc import Sequence

from batchwell_server.cache.memo import Memo
from batchwell_server.jobs.concurrency import gather
from batchwell_server.jobs.job import OrderedSource
from batchwell_server.jobs.planner import start_walks
from batchwell_server.jobs.windows import Windows
from batchwell_server.steps.position import Position
from batchwell_server.steps.stepper import Stepper
from batchwell_server.steps.walk import Walk

# A mixture draws a leap's rows again whenever a window is missing, so a leap is only part of a window.
_ROWS_PER_LEAP = 1024


class Seeker:
    """Every rank of a job asks for the same step, so concurrent requests share the work."""

    def __init__(self, windows: Windows) -> None:
        self._windows = windows
        self._seeks: Memo[Position] = Memo(0)

    async def seek(
        self, sources: Sequence[OrderedSource], start: Position, world_size: int, step: int
    ) -> Position:
        """The position before that step, or at the stream's end if that comes first."""
        key = (sources[0].job.key, start, world_size, step)
        return await self._seeks.get(key, lambda: self._seek(sources, start, world_size, step))

    async def _seek(
        self, sources: Sequence[OrderedSource], position: Position, world_size: int, step: int
    ) -> Position:
        spec = sources[0].job.spec
        step_rows = spec.batch_size * world_size
        walks = start_walks(sources, position, step_rows)
        needs, ended = [0] * len(walks), False
        while position.step < step and not ended:
            lacking = [walk for walk in walks if walk.missing(needs[walk.source])]
            await gather(self._load(sources[walk.source], walk, needs[walk.source]) for walk in lacking)
            await asyncio.sleep(0)  # A long seek must not hold up the streams.
            stepper = Stepper(position, walks, spec, step_rows)
            most = min(max(_ROWS_PER_LEAP // step_rows, 1), step - position.step)
            is_taken = stepper.ended or stepper.leap(most) is not None
            needs = [0] * len(walks) if is_taken else stepper.needs
            position, ended = stepper.position, stepper.ended
            for walk in walks:
                walk.passed.clear()
        return position

    async def _load(self, source: OrderedSource, walk: Walk, rows: int) -> None:
        while at := walk.missing(rows):
            walk.add(await self._windows.index_alone(source, at))
