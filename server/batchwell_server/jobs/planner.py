"""The plans of runs, which all ranks of a job on this replica share."""

import time

from batchwell_server.cache.convoys import Convoys
from batchwell_server.cache.memo import Memo
from batchwell_server.jobs.concurrency import gather
from batchwell_server.jobs.job import Job
from batchwell_server.jobs.windows import SourceWindows, Windows
from batchwell_server.steps.plan import Plan, plan_run, steps_a_run
from batchwell_server.steps.position import load_position
from batchwell_server.steps.walk import Walk


class RunPlanner:
    def __init__(self, windows: Windows, builders: Convoys, memory_bytes: int) -> None:
        """`builders` turn the plans into messages."""
        self._windows = windows
        self._builders = builders
        self._kept: Memo[Plan] = Memo(memory_bytes, lambda plan: plan.nbytes)

    async def get(self, job: Job, start: bytes, world_size: int) -> Plan:
        return await self._kept.get((job.key, start, world_size), lambda: self._plan(job, start, world_size))

    async def _plan(self, job: Job, start: bytes, world_size: int) -> Plan:
        position = load_position(start, len(job.sources))
        step_rows = job.spec.batch_size * world_size
        walks = await gather(
            Walk.start(
                index,
                source.order,
                SourceWindows(self._windows, job, source),
                cursor,
                step_rows=step_rows,
                repeat=job.spec.repeat,
            )
            for index, (source, cursor) in enumerate(zip(job.sources, position.cursors, strict=True))
        )
        needs = _rows_a_run(job, walks, step_rows)
        if any(map(Walk.would_wait, walks, needs)):
            await self._let_windows_catch_up(job)
        plan = await plan_run(position, walks, job.spec, world_size)
        for source, walk, rows in zip(job.sources, walks, needs, strict=True):
            for at in walk.passed if plan.end else [*walk.passed, walk.cursor.at]:
                self._windows.release(source, at)
            self._windows.build_ahead(job, source, walk, rows)
        return plan

    async def _let_windows_catch_up(self, job: Job) -> None:
        """Wait for the messages that are being built, and then at most as long again for the job's windows.

        An idle replica waits for nothing. A busy one would otherwise find no window built, so its runs would
        be short, and their many messages would keep it busy.
        """
        started = time.monotonic()
        await self._builders.drain()
        await self._windows.await_ahead(job, seconds=time.monotonic() - started)


def _rows_a_run(job: Job, walks: list[Walk], step_rows: int) -> list[int]:
    """About how many rows a whole run takes from each source."""
    weights = [source.weight for source in job.spec.sources]
    rows, total = steps_a_run(job.spec, walks) * step_rows, sum(weights)
    return [int(weight / total * rows) for weight in weights]
