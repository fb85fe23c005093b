"""A rank's runs, as the bytes that go on the wire: from the cache, or else built from a plan."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Sequence
from dataclasses import dataclass
from weakref import WeakValueDictionary

from batchwell_server.batches.finished import FinishedRun, dump_run, load_run
from batchwell_server.batches.run import build_run
from batchwell_server.cache.cache import Cache
from batchwell_server.cache.convoys import Convoys
from batchwell_server.cache.memo import Memo
from batchwell_server.core.digests import digest
from batchwell_server.jobs import metrics
from batchwell_server.jobs.concurrency import Background, abandon
from batchwell_server.jobs.job import Job, OrderedSource
from batchwell_server.jobs.planner import Planner, Planning
from batchwell_server.jobs.windows import Windows
from batchwell_server.layouts.layout import Rows
from batchwell_server.steps.plan import Plan

# A run is of use again only to a job that repeats or resumes, and is quick to build from cached chunks.
_TIME_TO_LIVE = 3600
# A run is sent while it is stored, unless this many are on their way to the cache.
_STORING = 64
_CONVOY_SIZE = 16
# With more streams, the others keep the replica busy, and a run ahead for each would only take memory.
_STREAMS_THAT_FETCH_AHEAD = 128
# A stream that keeps missing looks up one run in this many.
_LOOK_EVERY = 8


@dataclass
class _Stream:
    job: Job
    sources: Sequence[OrderedSource]
    planner: Planner
    world_size: int
    rank: int
    # How many of its latest runs in a row were built and not found.
    misses: int = 0

    @property
    def looks_in_cache(self) -> bool:
        """Where no job has been before, every look is in vain, and waits for the last run to be stored."""
        return self.misses < 2 or self.misses % _LOOK_EVERY == 0


class Runs:
    def __init__(self, cache: Cache, windows: Windows, memory_bytes: int) -> None:
        """`memory_bytes` is for plans."""
        self._cache = cache
        self._windows = windows
        self._streams = 0
        self._background = Background()
        self._store_turns = asyncio.Semaphore(_STORING)
        # A run is many small array operations, so a second thread would only wait for the interpreter.
        self._threads = Convoys("run", threads=1, size=_CONVOY_SIZE)
        self._planning = Planning(
            windows=windows,
            builders=self._threads,
            plans=Memo(memory_bytes, lambda shared: shared.plan.nbytes),
            background=self._background,
        )
        self._planners: WeakValueDictionary[tuple[str, int], Planner] = WeakValueDictionary()

    async def stream(
        self, sources: Sequence[OrderedSource], start: bytes, world_size: int, rank: int
    ) -> AsyncGenerator[FinishedRun]:
        """The next one is fetched while this one is sent."""
        job = sources[0].job
        planner = self._planners.setdefault((job.key, world_size), Planner(self._planning, world_size))
        stream, coming = _Stream(job, sources, planner, world_size, rank), None
        self._streams += 1
        planner.streams[rank] += 1
        try:
            while start:
                run = await (coming or self._get(stream, start))
                start = run.end
                fetches_ahead = start and self._streams <= _STREAMS_THAT_FETCH_AHEAD
                coming = asyncio.ensure_future(self._get(stream, start)) if fetches_ahead else None
                metrics.SERVED_TOKENS.inc(run.tokens)
                metrics.SERVED_PADDING.inc(run.pads)
                metrics.SERVED_BYTES.inc(len(run.message))
                yield run
        finally:
            self._streams -= 1
            planner.streams[rank] -= 1
            if not planner.streams[rank]:
                del planner.streams[rank]
            if coming:
                abandon(coming)
            if start and not planner.streams:  # The job has stopped, and not just its epoch.
                planner.prefetcher.cancel()

    def close(self) -> None:
        self._background.cancel()
        self._threads.close()

    async def _get(self, stream: _Stream, start: bytes) -> FinishedRun:
        # The whole position is in the key, so a forged one can't poison the run of another stream.
        key = f"run:{digest(stream.job.key, stream.world_size, start)}:{stream.rank}"
        found = await self._cache.get(key) if stream.looks_in_cache else None
        stream.misses = stream.misses + 1 if found is None else 0
        metrics.CACHE_REQUESTS.labels("runs", "miss" if found is None else "hit").inc()
        if found is not None:
            return load_run(found)
        shared = await stream.planner.get(stream.sources, start)
        plan = shared.plan
        wanted = [(*plan.windows[number], rows) for number, rows in plan.rows_of(stream.rank).items()]
        makers = await self._windows.rows([(stream.sources[n], index, rows) for n, index, rows in wanted])
        stream.planner.note_served(shared)
        run = await self._threads.run(metrics.timed("batch", _build), plan, stream.rank, makers, stream.job)
        if stream.planner.shares_windows:
            return run  # Its tokens have been through Redis once already, and would double the writes.
        await self._store_turns.acquire()
        storing = self._background.start(self._cache.put_batches(key, dump_run(run), _TIME_TO_LIVE))
        storing.add_done_callback(lambda _: self._store_turns.release())
        return run


def _build(plan: Plan, rank: int, makers: Sequence[Callable[[], Rows]], job: Job) -> FinishedRun:
    listings = [source.listing for source in job.sources]
    return build_run(plan, rank, [make() for make in makers], job.task, listings)
