"""A rank's packets, as the bytes that go on the wire: from the cache, or else built from a plan."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from functools import partial
from weakref import WeakValueDictionary

from batchwell_server.batches.finished import Packet, dump_packet, load_packet
from batchwell_server.batches.packet import build_packet
from batchwell_server.cache.cache import Cache
from batchwell_server.cache.executor import BatchingExecutor
from batchwell_server.cache.memo import Memo
from batchwell_server.core.digests import digest
from batchwell_server.jobs import metrics
from batchwell_server.jobs.ahead import Work, work_ahead
from batchwell_server.jobs.concurrency import Background, abandon
from batchwell_server.jobs.images import ImageDecoder, WantedImage, wanted_images
from batchwell_server.jobs.job import Job, OrderedSource
from batchwell_server.jobs.planner import Planner, Planning
from batchwell_server.jobs.windows import Windows
from batchwell_server.layouts.layout import Rows
from batchwell_server.steps.plan import Plan

# A packet is of use again only to a job that repeats or resumes, and is quick to build from cached chunks.
_TIME_TO_LIVE = 3600
# With several streams, a packet is sent while it is stored, unless this many are on their way to the cache.
_STORING = 64
# A lone stream waits up to this long for a packet to be stored, and then sends it. Building the next one
# meanwhile is slower, as the two threads would pass the interpreter back and forth at every array operation.
_STORE_WAIT_SECONDS = 0.002
_CALLS_PER_HAND_OVER = 16
# With more streams, the others keep the replica busy, and a packet ahead for each would only take memory.
_STREAMS_THAT_FETCH_AHEAD = 128
# A stream that keeps missing looks up one packet in this many.
_LOOK_EVERY = 8
# So many batches with images are decoded ahead for a stream, until their pixels have so many bytes.
_IMAGE_PACKETS_AHEAD, _PIXEL_BYTES_AHEAD = 8, 128 << 20


@dataclass
class _Stream:
    job: Job
    sources: Sequence[OrderedSource]
    planner: Planner
    world_size: int
    rank: int
    # How many of its latest packets in a row were built and not found.
    misses: int = 0

    @property
    def looks_in_cache(self) -> bool:
        """A new job misses every time, and each lookup waits until the previous packet has been stored."""
        return self.misses < 2 or self.misses % _LOOK_EVERY == 0


class Packets:
    def __init__(self, cache: Cache, windows: Windows, images: ImageDecoder, memory_bytes: int) -> None:
        """`memory_bytes` is for plans."""
        self._cache = cache
        self._windows = windows
        self._images = images
        self._streams = 0
        self._background = Background()
        self._store_turns = asyncio.Semaphore(_STORING)
        # A packet is many small array operations, so a second thread would only wait for the interpreter.
        self._threads = BatchingExecutor("packet", threads=1, size=_CALLS_PER_HAND_OVER)
        self._planning = Planning(
            windows=windows,
            builders=self._threads,
            plans=Memo(memory_bytes, lambda shared: shared.plan.nbytes),
            background=self._background,
        )
        self._planners: WeakValueDictionary[tuple[str, int], Planner] = WeakValueDictionary()

    async def stream(
        self, sources: Sequence[OrderedSource], start: bytes, world_size: int, rank: int
    ) -> AsyncGenerator[Packet]:
        """The next one is fetched while this one is sent."""
        job = sources[0].job
        planner = self._planners.setdefault((job.key, world_size), Planner(self._planning, world_size))
        stream, coming = _Stream(job, sources, planner, world_size, rank), None
        self._streams += 1
        planner.streams[rank] += 1
        try:
            if job.task.images:
                works = self._plan_with_images(stream, start)
                async with aclosing(work_ahead(works, _IMAGE_PACKETS_AHEAD, _PIXEL_BYTES_AHEAD)) as packets:
                    async for packet in packets:
                        start = packet.end
                        yield _counted(packet)
            while start:
                packet = await (coming or self._get(stream, start))
                start = packet.end
                fetches_ahead = start and self._streams <= _STREAMS_THAT_FETCH_AHEAD
                coming = asyncio.ensure_future(self._get(stream, start)) if fetches_ahead else None
                yield _counted(packet)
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

    async def _get(self, stream: _Stream, start: bytes) -> Packet:
        # The whole position is in the key, so a forged one can't poison the packet of another stream.
        key = f"run:{digest(stream.job.key, stream.world_size, start)}:{stream.rank}"
        found = await self._cache.get(key) if stream.looks_in_cache else None
        stream.misses = stream.misses + 1 if found is None else 0
        metrics.CACHE_REQUESTS.labels("runs", "miss" if found is None else "hit").inc()
        if found is not None:
            return load_packet(found)
        plan, makers = await self._plan(stream, start)
        build = partial(metrics.timed("batch", _build), plan, stream.rank, makers, stream.job)
        # The thread keeps the event loop free for other streams. With none, it would only cost hand-overs.
        is_alone = self._streams == 1
        packet = build() if is_alone else await self._threads.run(build)
        if stream.planner.shares_windows:
            return packet  # Its tokens have been through Redis once already, and would double the writes.
        await self._store_turns.acquire()
        storing = self._background.start(self._cache.put_batches(key, dump_packet(packet), _TIME_TO_LIVE))
        storing.add_done_callback(lambda _: self._store_turns.release())
        if is_alone:
            await asyncio.wait([storing], timeout=_STORE_WAIT_SECONDS)
        return packet

    async def _plan(self, stream: _Stream, start: bytes) -> tuple[Plan, Sequence[Callable[[], Rows]]]:
        """The packet's plan, and what makes the rank's rows of each window."""
        shared = await stream.planner.get(stream.sources, start)
        plan = shared.plan
        wanted = [(*plan.windows[number], rows) for number, rows in plan.rows_of(stream.rank).items()]
        makers = await self._windows.rows([(stream.sources[n], index, rows) for n, index, rows in wanted])
        stream.planner.note_served(shared)
        return plan, makers

    async def _plan_with_images(self, stream: _Stream, start: bytes) -> AsyncGenerator[Work[Packet]]:
        """Such packets are not cached. Their pixels are, image by image, which serves any order."""
        job, listings = stream.job, [source.listing for source in stream.job.sources]

        def gather_rows(
            plan: Plan, makers: Sequence[Callable[[], Rows]]
        ) -> tuple[list[Rows], list[WantedImage], int]:
            groups = [make() for make in makers]
            sources = (plan.windows[number][0] for number in plan.rows_of(stream.rank))
            return groups, *wanted_images(job, list(zip(sources, groups, strict=True)))

        async def finish(plan: Plan, groups: list[Rows], wanted: list[WantedImage]) -> Packet:
            decoded = await self._images.decode(job, wanted)
            build = metrics.timed("batch", build_packet)
            return await self._threads.run(build, plan, stream.rank, groups, job.task, listings, decoded)

        while start:
            plan, makers = await self._plan(stream, start)
            groups, wanted, size = await self._threads.run(gather_rows, plan, makers)
            yield size, partial(finish, plan, groups, wanted)
            start = plan.end


def _counted(packet: Packet) -> Packet:
    metrics.SERVED_TOKENS.inc(packet.tokens)
    metrics.SERVED_PADDING.inc(packet.pads)
    metrics.SERVED_BYTES.inc(len(packet.message) + sum(map(len, packet.pixels)))
    return packet


def _build(plan: Plan, rank: int, makers: Sequence[Callable[[], Rows]], job: Job) -> Packet:
    listings = [source.listing for source in job.sources]
    return build_packet(plan, rank, [make() for make in makers], job.task, listings)
