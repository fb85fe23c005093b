"""Tokenized chunks: from the cache or the store, or else from the workers."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import takewhile

from batchwell_server.cache.cache import Cache
from batchwell_server.cache.lru import Lru
from batchwell_server.jobs import metrics
from batchwell_server.jobs.concurrency import gather
from batchwell_server.jobs.encoding import encode_chunks
from batchwell_server.jobs.job import Job, JobSource
from batchwell_server.orders.order import Pick, Reached, least_bytes
from batchwell_server.sources.urls import scheme_of
from batchwell_server.windows.content import ChunkName, Content, join_chunks
from batchwell_server.windows.tokenized import NO_EXAMPLES, TokenizedChunk, load_chunk
from batchwell_server.workers.pool import WorkerPool

_KEPT_ENDS = 1 << 15
_NOTHING_MORE = TokenizedChunk(NO_EXAMPLES, {}, last=True)
# The most chunks of one long extent that go into one call to a worker.
_CHUNKS_PER_CALL = 4
# A lease and a worker's call cost about as much as tokenizing half a chunk, so several chunks share them.
_CHUNKS_PER_PARCEL = 8
# A window is still divided into at least this many calls for each worker.
_PARCELS_PER_WORKER = 8


@dataclass
class Loading:
    """The chunks of one pick that have been loaded so far."""

    pick: Pick
    key: str
    # A long extent is read in order, by a reader that one worker keeps open. This chooses the worker.
    affinity: int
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
        # Enough calls to keep the workers busy. More would lease chunks that other replicas could tokenize.
        self._at_once = 2 * workers.size + 2
        # For each long extent whose end is known: an index from which it has no chunks. Without this, a
        # worker would read the whole extent to find that a chunk doesn't exist.
        self._ends: Lru[int] = Lru(_KEPT_ENDS)

    async def load(self, job: Job, source: JobSource, picks: Sequence[Pick]) -> Content:
        keys = await asyncio.to_thread(lambda: [source.extent_key(pick.extent) for pick in picks])
        loadings = [
            Loading(pick, key, affinity=int(key[:8], 16)) for pick, key in zip(picks, keys, strict=True)
        ]
        await self.complete(job, source, loadings)
        return await asyncio.to_thread(_join, loadings)

    async def help_with(self, job: Job, source: JobSource, picks: Sequence[Pick]) -> None:
        """Help another replica tokenize these picks, unless it has already reached the last one."""
        if picks and self._cache.shared:
            last = Loading(picks[-1], source.extent_key(picks[-1].extent), affinity=0)
            if not await self._cache.shared.has(last.chunk_key(last.missing[0])):
                await self.load(job, source, picks)

    async def complete(self, job: Job, source: JobSource, loadings: list[Loading]) -> None:
        for loading in loadings:
            if loading.key in self._ends and self._ends[loading.key] <= loading.pick.chunks.start:
                loading.chunks.append(_NOTHING_MORE)
        keys = [loading.chunk_key(index) for loading in loadings for index in loading.missing]
        cached = dict(zip(keys, await self._cache.get_each(keys), strict=True))
        turns = asyncio.Semaphore(self._at_once)

        def take_cached(loadings: list[Loading]) -> list[Loading]:
            """Add the cached chunks, and return the loadings that still miss a chunk."""
            hits = 0
            for loading in loadings:
                for index in loading.missing:
                    if loading.ended or (stored := cached[loading.chunk_key(index)]) is None:
                        break
                    self._add(loading, stored)
                    hits += 1
            metrics.CACHE_REQUESTS.labels("chunks", "hit").inc(hits)
            return [loading for loading in loadings if loading.missing]

        async def advance(parcel: list[Loading], wait: bool) -> None:
            async with turns:
                while parcel := take_cached(parcel):
                    upcoming = ((one, index) for one in parcel for index in one.missing[:_CHUNKS_PER_CALL])
                    wanted = list(takewhile(lambda one: cached[one[0].chunk_key(one[1])] is None, upcoming))
                    if not await self._compute(job, source, wanted, wait):
                        break

        parcels = _parcels(loadings, source, self._workers.size) if take_cached(loadings) else []
        # First do the parcels that nobody else is working on, and then wait for the rest.
        for wait in (False, True):
            await gather(advance(parcel, wait) for parcel in parcels if any(one.missing for one in parcel))

    async def _compute(
        self, job: Job, source: JobSource, wanted: list[tuple[Loading, int]], wait: bool
    ) -> bool:
        """Get at least the first of these chunks, and add them to their loadings.

        Returns False if someone else is computing them and `wait` is False.
        """
        result, first = "hit", wanted[0][0]

        async def encode() -> list[bytes]:
            nonlocal result
            result = "miss"
            arguments = (job.recipe, source.reading, [(one.pick.extent, index) for one, index in wanted])
            affinity = first.affinity if first.is_long else None
            count = partial(
                metrics.BY_JOB.add, job_key=job.key, source=job.spec.sources[job.sources.index(source)].name
            )
            try:
                with metrics.WORKER_CALL_SECONDS.time():
                    encoded = await self._workers.run(
                        encode_chunks, *arguments, job=job.key, affinity=affinity
                    )
            except Exception:
                count("source_errors", amount=1)
                raise
            count("source_tokenized_tokens", amount=encoded.tokens)
            count("source_read_seconds", amount=encoded.read_seconds)
            metrics.TOKENIZED_TOKENS.inc(encoded.tokens)
            metrics.STAGE_SECONDS.labels("read").inc(encoded.read_seconds)
            metrics.STAGE_SECONDS.labels("tokenize").inc(encoded.encode_seconds)
            return encoded.stored

        keys = [loading.chunk_key(index) for loading, index in wanted]
        if (values := await self._cache.get_or_compute(keys, encode, wait=wait)) is None:
            return False
        metrics.CACHE_REQUESTS.labels("chunks", result).inc(len(values))
        for (loading, _), stored in zip(wanted, values, strict=False):
            if not loading.ended:
                self._add(loading, stored)
        return True

    def _add(self, loading: Loading, stored: bytes | memoryview) -> None:
        loading.chunks.append(load_chunk(stored))
        loading.stored_bytes += len(stored)
        if loading.is_long and loading.ended:
            self._ends.put(loading.key, loading.pick.chunks.start + len(loading.chunks), weight=1)


def _join(loadings: list[Loading]) -> Content:
    read = [one for one in loadings if not one.pick.only_measured]
    named = [
        (ChunkName(one.pick.file_index, one.pick.extent.file.name, one.chunk_key(index)), chunk)
        for one in read
        for index, chunk in zip(one.pick.chunks, one.chunks, strict=False)
        if chunk is not _NOTHING_MORE
    ]
    reached = [
        Reached(one.chunks[-1].progress, one.ended, sum(chunk.size for chunk in one.chunks))
        for one in loadings
    ]
    stored_bytes = sum(one.stored_bytes for one in read)
    return join_chunks([name for name, _ in named], [chunk for _, chunk in named], reached, stored_bytes)


def _parcels(loadings: list[Loading], source: JobSource, workers: int) -> list[list[Loading]]:
    """Group small extents into parcels of a few chunks' size. Each shares one lease and one worker call.

    The cache's contents are ignored, so that replicas with equally many workers form the same parcels. Each
    remote file gets its own parcel, because a worker would wait for them one after the other.
    """
    parcels: list[list[Loading]] = []
    chunk_bytes = source.listing.chunk_bytes
    # With images to open or the user's code to run, one chunk may take minutes, and a call has a time limit.
    most_chunks = 1 if source.reading.images or source.reading.transform else _CHUNKS_PER_PARCEL
    total = sum(loading.pick.extent.size for loading in loadings if not loading.is_long)
    size = min(max(total // (_PARCELS_PER_WORKER * workers), chunk_bytes), most_chunks * chunk_bytes)
    room = 0
    for loading in loadings:
        extent = loading.pick.extent
        alone = loading.is_long or scheme_of(extent.file.url)
        if alone or room <= 0:
            parcels.append([])
            room = 0 if alone else size
        parcels[-1].append(loading)
        room -= max(extent.size, least_bytes(chunk_bytes))
    return parcels
