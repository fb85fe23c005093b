"""The second cache layer: a rank's runs, as the bytes that go on the wire."""

import asyncio
import time
from collections.abc import AsyncGenerator
from dataclasses import dataclass

from batchwell_server.batches.finished import FinishedRun, dump_run, load_run
from batchwell_server.batches.run import build_run
from batchwell_server.cache.cache import Cache
from batchwell_server.cache.convoys import Convoys
from batchwell_server.cache.memo import Memo
from batchwell_server.core.digests import digest
from batchwell_server.jobs import metrics
from batchwell_server.jobs.concurrency import abandon, gather
from batchwell_server.jobs.job import Job
from batchwell_server.jobs.windows import SourceWindows, Windows
from batchwell_server.steps.plan import Plan, plan_run, steps_a_run
from batchwell_server.steps.position import load_position
from batchwell_server.steps.walk import Walk

# A run is of use again only to a job that repeats or resumes, and is quick to build from cached chunks.
_TIME_TO_LIVE = 3600
# A run is sent while it is stored, unless this many are on their way to the cache.
_STORING = 64
_CONVOY_SIZE = 16
_LOOKS_AGAIN = 8


@dataclass
class _Stream:
    job: Job
    world_size: int
    rank: int
    # How many of its latest runs in a row were built and not found.
    misses: int = 0

    @property
    def looks_in_cache(self) -> bool:
        """Where no job has been before, every look is in vain, and waits for the last run to be stored."""
        return self.misses < 2 or self.misses % _LOOKS_AGAIN == 0


class Runs:
    """A replica plans a run once for all its ranks, and builds each rank's message when it is asked for."""

    def __init__(self, cache: Cache, windows: Windows, memory_bytes: int) -> None:
        self._cache = cache
        self._windows = windows
        self._plans: Memo[Plan] = Memo(memory_bytes, lambda plan: plan.nbytes)
        self._storing: set[asyncio.Task[None]] = set()
        self._store_turns = asyncio.Semaphore(_STORING)
        # A run is many small array operations, so a second thread would only wait for the interpreter.
        self._threads = Convoys("run", threads=1, size=_CONVOY_SIZE)

    async def stream(self, job: Job, start: bytes, world_size: int, rank: int) -> AsyncGenerator[bytes]:
        """Serialized `StreamBatchesResponse`s. The next one is fetched while this one is sent."""
        stream = _Stream(job, world_size, rank)
        coming = asyncio.ensure_future(self._get(stream, start))
        try:
            while start:
                message, start, tokens, pads = await coming
                if start:
                    coming = asyncio.ensure_future(self._get(stream, start))
                metrics.SERVED_TOKENS.inc(tokens)
                metrics.SERVED_PADDING.inc(pads)
                metrics.SERVED_BYTES.inc(len(message))
                yield message
        finally:
            abandon(coming)

    def close(self) -> None:
        for storing in self._storing:
            storing.cancel()
        self._threads.close()

    async def _get(self, stream: _Stream, start: bytes) -> FinishedRun:
        # The whole position is in the key, so a forged one can't poison the run of another stream.
        plan_key = digest(stream.job.key, stream.world_size, start)
        key = f"run:{plan_key}:{stream.rank}"
        found = await self._cache.get(key) if stream.looks_in_cache else None
        stream.misses = stream.misses + 1 if found is None else 0
        metrics.CACHE_REQUESTS.labels("runs", "miss" if found is None else "hit").inc()
        if found is not None:
            return load_run(found)
        plan = await self._plans.get(plan_key, lambda: self._plan(stream, start))
        listings = [source.order.listing for source in stream.job.sources]
        build = metrics.timed("batch", build_run)
        run = await self._threads.run(build, plan, stream.rank, stream.job.task, listings)
        await self._store_turns.acquire()
        self._storing.add(storing := asyncio.create_task(self._cache.put(key, dump_run(run), _TIME_TO_LIVE)))
        storing.add_done_callback(self._stored)
        return run

    def _stored(self, storing: asyncio.Task[None]) -> None:
        self._storing.remove(storing)
        self._store_turns.release()

    async def _plan(self, stream: _Stream, start: bytes) -> Plan:
        job, spec = stream.job, stream.job.spec
        position = load_position(start, len(job.sources))
        step_rows = spec.batch_size * stream.world_size
        walks = await gather(
            Walk.start(
                index,
                source.order,
                SourceWindows(self._windows, job, source),
                cursor,
                step_rows=step_rows,
                repeat=spec.repeat,
            )
            for index, (source, cursor) in enumerate(zip(job.sources, position.cursors, strict=True))
        )
        supply = list(zip(job.sources, walks, _rows_a_run(job, walks, step_rows), strict=True))
        if any(walk.would_wait(rows) for _, walk, rows in supply):
            await self._let_windows_catch_up(job)
        plan = await plan_run(position, walks, spec, stream.world_size)
        for source, walk, rows in supply:
            for at in walk.passed if plan.end else [*walk.passed, walk.cursor.at]:
                self._windows.release(source, at)
            self._windows.build_ahead(job, source, walk, rows)
        return plan

    async def _let_windows_catch_up(self, job: Job) -> None:
        """A short run costs as much as a long one, so short ones would keep a busy replica busy.

        This run would wait for the messages before it anyway. Its windows then get as long as those took.
        """
        started = time.monotonic()
        await self._threads.drain()
        await self._windows.await_ahead(job, seconds=time.monotonic() - started)


def _rows_a_run(job: Job, walks: list[Walk], step_rows: int) -> list[int]:
    """About how many rows a whole run takes from each source."""
    weights = [source.weight for source in job.spec.sources]
    rows, total = steps_a_run(job.spec, walks) * step_rows, sum(weights)
    return [int(weight / total * rows) for weight in weights]
