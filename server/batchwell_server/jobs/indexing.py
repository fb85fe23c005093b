"""The first pass of the order "global": tokenize every long extent once, to learn how many chunks it has."""

import asyncio
from collections.abc import AsyncGenerator, Iterator
from dataclasses import dataclass, field
from functools import partial
from weakref import WeakKeyDictionary

import msgspec

from batchwell_server.cache.cache import Cache
from batchwell_server.cache.memo import Memo
from batchwell_server.jobs.chunks import Chunks, Loading
from batchwell_server.jobs.concurrency import abandon, gather
from batchwell_server.jobs.job import Job, JobSource, OrderedSource
from batchwell_server.orders import needs_chunk_counts, open_order
from batchwell_server.orders.order import Order, Pick
from batchwell_server.steps.position import Cursor, damaged_position

_CHUNKS_AT_ONCE = 16
_REPORT_SECONDS = 0.25


class ExtentSize(msgspec.Struct, frozen=True, array_like=True):
    chunks: int
    # What they take in the cache.
    stored_bytes: int


_decoder = msgspec.msgpack.Decoder(ExtentSize)


@dataclass
class _SourceIndex:
    """By the number of a long extent: its size once that is known, and until then the share that was read."""

    sizes: dict[int, ExtentSize] = field(default_factory=dict)
    shares: dict[int, float] = field(default_factory=dict)
    # Of the files, in the extents whose size is known.
    finished_bytes: int = 0


class Indexer:
    """Replicas share the pass extent by extent, and it goes on where it stopped, since sizes are cached."""

    def __init__(self, cache: Cache, chunks: Chunks, workers: int) -> None:
        self._cache = cache
        self._chunks = chunks
        self._workers = workers
        self._indexes: WeakKeyDictionary[JobSource, _SourceIndex] = WeakKeyDictionary()
        self._passes: Memo[None] = Memo(0)

    async def open(self, job: Job, source: JobSource, cursor: Cursor) -> OrderedSource:
        """Under "global", this waits for the source's pass."""

        async def make() -> Order:
            counts = None
            if needs_chunk_counts(job.spec):
                await self._finish(job, source)
                counts = [size.chunks for _, size in sorted(self._index(source).sizes.items())]
            return await asyncio.to_thread(open_order, job.spec, source.listing, *variant, counts)

        variant = (cursor.salt, cursor.halvings)
        order = await source.orders.get(variant, make)
        if not order.has(cursor.at):
            raise damaged_position()
        return OrderedSource(job, source, order, f"{source.windows_key}-{cursor.salt}-{cursor.halvings}")

    async def index(self, job: Job) -> AsyncGenerator[float]:
        """Do the pass for every source. While it lasts, this gives its progress now and then, below 1."""
        if not needs_chunk_counts(job.spec):
            return

        async def finish_all() -> None:
            for source in job.sources:
                await self._finish(job, source)

        total = sum(
            file.size for source in job.sources for file in source.listing.files if not file.single_chunk
        )
        done = asyncio.ensure_future(finish_all())
        try:
            while (await asyncio.wait([done], timeout=_REPORT_SECONDS))[1]:
                yield min(sum(map(self._bytes_read, job.sources)) / max(total, 1), 0.99)
            done.result()
        finally:
            abandon(done)

    def stored_bytes(self, job: Job) -> int:
        """What the tokens of the extents that were indexed take."""
        return sum(size.stored_bytes for source in job.sources for size in self._index(source).sizes.values())

    def _index(self, source: JobSource) -> _SourceIndex:
        return self._indexes.setdefault(source, _SourceIndex())

    def _bytes_read(self, source: JobSource) -> float:
        index, extents = self._index(source), source.listing.long_extents
        return index.finished_bytes + sum(share * extents[at][1].size for at, share in index.shares.items())

    async def _finish(self, job: Job, source: JobSource) -> None:
        if len(self._index(source).sizes) < len(source.listing.long_extents):
            await self._passes.get(source, lambda: self._pass(job, source))

    async def _pass(self, job: Job, source: JobSource) -> None:
        index, extents = self._index(source), source.listing.long_extents
        keys = await asyncio.to_thread(lambda: [source.extent_key(extent) for _, extent in extents])
        names = [f"size:{key}" for key in keys]

        def note(number: int, stored: bytes | memoryview | None) -> None:
            if stored is not None and number not in index.sizes:
                index.sizes[number] = _decoder.decode(stored)
                index.shares.pop(number, None)
                index.finished_bytes += extents[number][1].size

        async def read_through(number: int, worker: int) -> list[bytes]:
            count = stored_bytes = 0
            while True:
                pick = Pick(*extents[number], range(count, count + _CHUNKS_AT_ONCE))
                await self._chunks.complete(job, source, [loading := Loading(pick, keys[number], worker)])
                count, stored_bytes = count + len(loading.chunks), stored_bytes + loading.stored_bytes
                index.shares[number] = min(loading.chunks[-1].progress, 1)
                if loading.ended:
                    return [msgspec.msgpack.encode(ExtentSize(count, stored_bytes))]

        async def work(worker: int, numbers: Iterator[int], wait: bool) -> None:
            for number in numbers:
                compute = partial(read_through, number, worker)
                if values := await self._cache.get_or_compute([names[number]], compute, wait):
                    note(number, values[0])

        # First all that no other replica is working on, then the rest.
        for wait in (False, True):
            unknown = [number for number in range(len(extents)) if number not in index.sizes]
            for number, stored in zip(
                unknown, await self._cache.get_each([names[n] for n in unknown]), strict=True
            ):
                note(number, stored)
            numbers = (number for number in unknown if number not in index.sizes)
            await gather(work(worker, numbers, wait) for worker in range(self._workers))
