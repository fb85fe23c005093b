"""The second cache layer: a rank's runs, as the bytes that go on the wire."""

import asyncio
from collections.abc import AsyncGenerator
from dataclasses import dataclass

from batchwell_server.batches.finished import FinishedRun, dump_run, load_run
from batchwell_server.batches.run import build_run
from batchwell_server.cache.cache import Cache
from batchwell_server.cache.convoys import Convoys
from batchwell_server.core.digests import digest
from batchwell_server.jobs import metrics
from batchwell_server.jobs.concurrency import abandon
from batchwell_server.jobs.job import Job
from batchwell_server.jobs.planner import RunPlanner
from batchwell_server.jobs.windows import Windows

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
    world_size: int
    rank: int
    # How many of its latest runs in a row were built and not found.
    misses: int = 0

    @property
    def looks_in_cache(self) -> bool:
        """Where no job has been before, every look is in vain, and waits for the last run to be stored."""
        return self.misses < 2 or self.misses % _LOOK_EVERY == 0


class Runs:
    """Each rank's message is found in the cache, or built from the plan for all ranks."""

    def __init__(self, cache: Cache, windows: Windows, memory_bytes: int) -> None:
        self._cache = cache
        self._streams = 0
        self._storing: set[asyncio.Task[None]] = set()
        self._store_turns = asyncio.Semaphore(_STORING)
        # A run is many small array operations, so a second thread would only wait for the interpreter.
        self._threads = Convoys("run", threads=1, size=_CONVOY_SIZE)
        self._planner = RunPlanner(windows, self._threads, memory_bytes)

    async def stream(self, job: Job, start: bytes, world_size: int, rank: int) -> AsyncGenerator[bytes]:
        """Serialized `StreamBatchesResponse`s. The next one is fetched while this one is sent."""
        stream = _Stream(job, world_size, rank)
        coming = None
        self._streams += 1
        try:
            while start:
                message, start, tokens, pads = await (coming or self._get(stream, start))
                fetches_ahead = start and self._streams <= _STREAMS_THAT_FETCH_AHEAD
                coming = asyncio.ensure_future(self._get(stream, start)) if fetches_ahead else None
                metrics.SERVED_TOKENS.inc(tokens)
                metrics.SERVED_PADDING.inc(pads)
                metrics.SERVED_BYTES.inc(len(message))
                yield message
        finally:
            self._streams -= 1
            if coming:
                abandon(coming)

    def close(self) -> None:
        for storing in self._storing:
            storing.cancel()
        self._threads.close()

    async def _get(self, stream: _Stream, start: bytes) -> FinishedRun:
        # The whole position is in the key, so a forged one can't poison the run of another stream.
        key = f"run:{digest(stream.job.key, stream.world_size, start)}:{stream.rank}"
        found = await self._cache.get(key) if stream.looks_in_cache else None
        stream.misses = stream.misses + 1 if found is None else 0
        metrics.CACHE_REQUESTS.labels("runs", "miss" if found is None else "hit").inc()
        if found is not None:
            return load_run(found)
        plan = await self._planner.get(stream.job, start, stream.world_size)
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
