"""The first pass of the order "global": tokenize every long extent once, to learn how many chunks it has."""

import asyncio
from collections.abc import AsyncGenerator, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from weakref import WeakKeyDictionary

import msgspec

from batchwell_server.cache.cache import Cache
from batchwell_server.cache.memo import Memo
from batchwell_server.jobs.chunks import Chunks, Loading
from batchwell_server.jobs.concurrency import abandon, gather
from batchwell_server.jobs.contents import WindowRecords
from batchwell_server.jobs.job import Job, JobSource, OrderedSource
from batchwell_server.orders import needs_indexing, open_order
from batchwell_server.orders.order import ExtentSize, Order, Pick
from batchwell_server.orders.passes import Passes
from batchwell_server.steps.position import SourceCursor, damaged_position

_CHUNKS_AT_ONCE = 16
_REPORT_SECONDS = 0.25


_decoder = msgspec.msgpack.Decoder(ExtentSize)


@dataclass
class _SourceIndex:
    """Tracks each long extent by number: its size once known, and until then the share read so far."""

    sizes: dict[int, ExtentSize] = field(default_factory=dict)
    shares: dict[int, float] = field(default_factory=dict)
    # The total bytes, in the files, of the extents whose size is known.
    finished_bytes: int = 0


class Indexer:
    """Runs the first pass. Sizes are cached per extent, so replicas share the work and can resume it."""

    def __init__(self, cache: Cache, chunks: Chunks, workers: int) -> None:
        self._cache = cache
        self._chunks = chunks
        self._contents = WindowRecords(cache)
        self._workers = workers
        self._indexes: WeakKeyDictionary[JobSource, _SourceIndex] = WeakKeyDictionary()
        self._shared: Memo[None] = Memo(0)

    async def open(self, job: Job, source: JobSource, cursor: SourceCursor) -> OrderedSource:
        """Return the source with its order. Under "global", this waits until the source has been indexed."""

        async def make() -> tuple[Order, str]:
            known, sizes_key = None, ""
            if needs_indexing(job.spec):
                await self._finish(job, [source])
                known = [size for _, size in sorted(self._index(source).sizes.items())]
                sizes_key = await self._contents.keep_sizes(known) if known and source.pin else ""
            earlier = source.pin.earlier if source.pin else None
            order = await asyncio.to_thread(
                open_order, job.spec, source.listing, salt, halvings, known, earlier
            )
            return order if source.epochs is None else Passes(order, source.epochs), sizes_key

        salt, halvings = cursor.salt, cursor.halvings
        order, sizes_key = await source.orders.get((salt, halvings), make)
        if not order.has(cursor.at):
            raise damaged_position()
        return OrderedSource(job, source, order, f"{source.windows_key}-{salt}-{halvings}", sizes_key)

    async def index(self, job: Job) -> AsyncGenerator[float]:
        """Index every source. While work remains, yield the progress now and then, as a share below 1."""
        if not needs_indexing(job.spec):
            return
        total = sum(extent.size for source in job.sources for _, extent in source.listing.long_extents)
        for source in job.sources:
            await self._look_up(source)
        done = asyncio.ensure_future(self._finish(job, job.sources))
        try:
            while any(map(self._unknown, job.sources)) and not done.done():
                yield min(sum(map(self._bytes_read, job.sources)) / max(total, 1), 0.99)
                await asyncio.wait([done], timeout=_REPORT_SECONDS)
            await done
        finally:
            abandon(done)

    def stored_bytes(self, job: Job) -> int:
        """Return the bytes that the tokens of the indexed extents take in the cache."""
        return sum(size.stored_bytes for source in job.sources for size in self._index(source).sizes.values())

    def _index(self, source: JobSource) -> _SourceIndex:
        return self._indexes.setdefault(source, _SourceIndex())

    def _bytes_read(self, source: JobSource) -> float:
        index, extents = self._index(source), source.listing.long_extents
        return index.finished_bytes + sum(share * extents[at][1].size for at, share in index.shares.items())

    def _unknown(self, source: JobSource) -> list[int]:
        """The numbers of the long extents whose size is not known here."""
        sizes, count = self._index(source).sizes, len(source.listing.long_extents)
        return [number for number in range(count) if number not in sizes] if len(sizes) < count else []

    def _note(self, source: JobSource, number: int, stored: bytes | memoryview | None) -> None:
        if stored is not None and number not in (index := self._index(source)).sizes:
            index.sizes[number] = _decoder.decode(stored)
            index.shares.pop(number, None)
            index.finished_bytes += source.listing.long_extents[number][1].size

    async def _look_up(self, source: JobSource) -> None:
        async def look_up() -> None:
            names = await asyncio.to_thread(lambda: [_name(source, number) for number in unknown])
            for number, stored in zip(unknown, await self._cache.get_each(names), strict=True):
                self._note(source, number, stored)

        if unknown := self._unknown(source):
            await self._shared.get((source, "look up"), look_up)

    async def _finish(self, job: Job, sources: Sequence[JobSource]) -> None:
        for source in filter(self._unknown, sources):
            await self._shared.get((source, "pass"), partial(self._pass, job, source))

    async def _pass(self, job: Job, source: JobSource) -> None:
        async def work(worker: int, numbers: Iterator[int], wait: bool) -> None:
            for number in numbers:
                compute = partial(self._read_through, job, source, number, worker)
                if values := await self._cache.get_or_compute([_name(source, number)], compute, wait):
                    self._note(source, number, values[0])

        # First do the extents that no other replica is working on, and then wait for the rest.
        for wait in (False, True):
            await self._look_up(source)
            numbers = iter(self._unknown(source))
            await gather(work(worker, numbers, wait) for worker in range(self._workers))

    async def _read_through(self, job: Job, source: JobSource, number: int, worker: int) -> list[bytes]:
        file_index, extent = source.listing.long_extents[number]
        count = size = stored_bytes = 0
        while True:
            pick = Pick(file_index, extent, range(count, count + _CHUNKS_AT_ONCE))
            await self._chunks.complete(
                job, source, [loading := Loading(pick, source.extent_key(extent), worker)]
            )
            count, stored_bytes = count + len(loading.chunks), stored_bytes + loading.stored_bytes
            size += sum(chunk.size for chunk in loading.chunks)
            self._index(source).shares[number] = min(loading.chunks[-1].progress, 1)
            if loading.ended:
                return [msgspec.msgpack.encode(ExtentSize(count, size, stored_bytes))]


def _name(source: JobSource, number: int) -> str:
    return f"size:{source.extent_key(source.listing.long_extents[number][1])}"
