"""The first cache layer: a window's tokenized chunks, from the cache or else from the workers."""

import asyncio
from dataclasses import dataclass, field

from batchwell_server.cache.cache import Cache
from batchwell_server.cache.lru import Lru
from batchwell_server.core.digests import digest
from batchwell_server.jobs import metrics
from batchwell_server.jobs.concurrency import gather
from batchwell_server.jobs.encoding import encode_chunks
from batchwell_server.jobs.job import Job, JobSource
from batchwell_server.sources.urls import scheme_of
from batchwell_server.windows.content import Content, join_chunks
from batchwell_server.windows.order import Pick, WindowId, least_bytes
from batchwell_server.windows.tokenized import NO_EXAMPLES, TokenizedChunk, load_chunk
from batchwell_server.workers.pool import WorkerPool

_KEPT_ENDS = 1 << 15
_NOTHING_MORE = TokenizedChunk(NO_EXAMPLES, {}, last=True)


@dataclass
class _Progress:
    """How far one extent of a window has been loaded."""

    pick: Pick
    key: str
    chunks: list[TokenizedChunk] = field(default_factory=list)
    stored_bytes: int = 0

    def chunk_key(self, index: int) -> str:
        return f"chunk:{self.key}:{index}"

    @property
    def is_long(self) -> bool:
        return not self.pick.extent.file.single_chunk

    @property
    def ended(self) -> bool:
        return bool(self.chunks) and self.chunks[-1].last

    @property
    def missing(self) -> range:
        return range(0) if self.ended else self.pick.chunks[len(self.chunks) :]


class Chunks:
    def __init__(self, cache: Cache, workers: WorkerPool) -> None:
        self._cache = cache
        self._workers = workers
        # Enough to keep the workers busy. More would take leases on chunks that other replicas could do.
        self._at_once = 2 * workers.size + 2
        # Of long extents: an index from which there is no chunk. A worker would read them whole to tell.
        self._ends: Lru[int] = Lru(_KEPT_ENDS)

    async def load(self, job: Job, source: JobSource, at: WindowId) -> Content:
        extents = await asyncio.to_thread(_list_extents, source, at)
        for extent in extents:
            if extent.key in self._ends and self._ends[extent.key] <= extent.pick.chunks.start:
                extent.chunks.append(_NOTHING_MORE)
        keys = [extent.chunk_key(index) for extent in extents for index in extent.missing]
        cached = dict(zip(keys, await self._cache.get_each(keys), strict=True))
        turns = asyncio.Semaphore(self._at_once)

        def take_cached(extents: list[_Progress]) -> list[_Progress]:
            """Gives those that still miss a chunk."""
            hits = 0
            for extent in extents:
                for index in extent.missing:
                    if extent.ended or (stored := cached[extent.chunk_key(index)]) is None:
                        break
                    self._add(extent, stored)
                    hits += 1
            metrics.CACHE_REQUESTS.labels("chunks", "hit").inc(hits)
            return [extent for extent in extents if extent.missing]

        async def advance(parcel: list[_Progress], wait: bool) -> None:
            async with turns:
                while parcel := take_cached(parcel):
                    if not await self._compute_next(job, source, parcel, wait):
                        break

        parcels = _parcels(extents, source.reading.sizes.usual) if take_cached(extents) else []
        # First all that nobody else is working on, then the rest.
        for wait in (False, True):
            await gather(advance(parcel, wait) for parcel in parcels if any(one.missing for one in parcel))
        return await asyncio.to_thread(
            join_chunks,
            [(extent.pick.file_index, chunk) for extent in extents for chunk in extent.chunks],
            ends_group=all(extent.ended for extent in extents),
            stored_bytes=sum(extent.stored_bytes for extent in extents),
        )

    async def _compute_next(self, job: Job, source: JobSource, parcel: list[_Progress], wait: bool) -> bool:
        """The next chunk of each extent. False if someone else is at it, and we are not to `wait`."""
        result = "hit"
        # A long extent is read in order, by a reader that one worker keeps open.
        affinity = parcel[0].key if parcel[0].is_long else None
        wanted = [(extent.pick.extent, extent.missing[0]) for extent in parcel]

        async def encode() -> list[bytes]:
            nonlocal result
            result = "miss"
            arguments = (job.recipe, source.reading, wanted)
            encoded = await self._workers.run(encode_chunks, *arguments, job=job.key, affinity=affinity)
            metrics.TOKENIZED_TOKENS.inc(encoded.tokens)
            metrics.STAGE_SECONDS.labels("read").inc(encoded.read_seconds)
            metrics.STAGE_SECONDS.labels("tokenize").inc(encoded.encode_seconds)
            return encoded.stored

        keys = [extent.chunk_key(extent.missing[0]) for extent in parcel]
        if (values := await self._cache.get_or_compute(keys, encode, wait=wait)) is None:
            return False
        metrics.CACHE_REQUESTS.labels("chunks", result).inc(len(values))
        for extent, stored in zip(parcel, values, strict=True):
            self._add(extent, stored)
        return True

    def _add(self, extent: _Progress, stored: bytes | memoryview) -> None:
        extent.chunks.append(load_chunk(stored))
        extent.stored_bytes += len(stored)
        if extent.is_long and extent.ended:
            self._ends.put(extent.key, extent.pick.chunks.start + len(extent.chunks), weight=1)


def _list_extents(source: JobSource, at: WindowId) -> list[_Progress]:
    return [_Progress(pick, digest(source.chunks_key, pick.extent)) for pick in source.order.picks(at)]


def _parcels(extents: list[_Progress], chunk_bytes: int) -> list[list[_Progress]]:
    """Small extents share a lease and a worker's call, until they hold a chunk's bytes.

    What is cached has no say, so that replicas form the same parcels. Remote files stay apart, as a worker
    would wait for one after the other.
    """
    parcels: list[list[_Progress]] = []
    room = 0
    for progress in extents:
        extent = progress.pick.extent
        alone = progress.is_long or scheme_of(extent.file.url)
        if alone or room <= 0:
            parcels.append([])
            room = 0 if alone else chunk_bytes
        parcels[-1].append(progress)
        room -= max(extent.size, least_bytes(chunk_bytes))
    return parcels
