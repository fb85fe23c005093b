"""One pass over an epoch of every source, for its totals. It leaves the tokenized chunks in the cache."""

import asyncio
from collections import Counter
from collections.abc import AsyncGenerator
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing
from weakref import WeakValueDictionary

import numpy as np

from batchwell.v1.service_pb2 import DecodeRequest, Notes, SourceTotals, SurveyRequest, SurveyResponse
from batchwell_server.batches.totals import EpochTotals
from batchwell_server.cache.cache import Cache
from batchwell_server.cache.memo import Memo
from batchwell_server.core.counts import origins_of
from batchwell_server.core.digests import digest
from batchwell_server.core.spec import Source
from batchwell_server.jobs.chunks import Chunks
from batchwell_server.jobs.concurrency import Turns, abandon
from batchwell_server.jobs.indexing import Indexer
from batchwell_server.jobs.job import Job
from batchwell_server.jobs.notes import find_notes
from batchwell_server.layouts import keeps_sources_apart, layouts_for
from batchwell_server.orders.order import Order, WindowId
from batchwell_server.steps.position import load_position, start_of
from batchwell_server.windows.content import Content
from batchwell_server.windows.window import build_window

# The number of windows that may be surveyed at once, in addition to one per job.
_AT_ONCE = 4
_THREADS = 2
# If the order "global" has to index first, that is about this share of the work.
_INDEXING_SHARE = 0.8
# If a sample would be more than this share of a source, the source is read to its end instead.
_LARGEST_SAMPLE = 0.5


class Surveys:
    """Every rank of a job asks for the same survey, so concurrent requests share one pass."""

    def __init__(self, cache: Cache, chunks: Chunks, indexer: Indexer) -> None:
        self._cache = cache
        self._indexer = indexer
        self._chunks = chunks
        self._passes: Memo[SurveyResponse] = Memo(0)
        self._next_reports = WeakValueDictionary[str, asyncio.Future[SurveyResponse]]()
        self._turns = Turns(shared=_AT_ONCE, per_job=_AT_ONCE)
        self._threads = ThreadPoolExecutor(_THREADS, "survey")

    async def reports(self, job: Job, request: SurveyRequest) -> AsyncGenerator[SurveyResponse]:
        """Yield the running totals, and then the final ones. Concurrent callers get the same objects."""
        asked = (request.world_size, request.epoch, request.compare_layouts, request.sample_tokens)
        key = f"survey:{digest(job.key, *asked)}"
        if request.totals_only and (known := (await self._cache.get_each([key]))[0]) is not None:
            yield SurveyResponse.FromString(bytes(known))
            return
        result = asyncio.ensure_future(self._passes.get(key, lambda: self._pass(key, job, request)))
        try:
            while not result.done():
                report = self._next_reports.setdefault(key, asyncio.get_running_loop().create_future())
                await asyncio.wait([result, report], return_when=asyncio.FIRST_COMPLETED)
                if report.done():
                    yield report.result()
            yield result.result()
        finally:
            abandon(result)

    async def notes(self, job: Job, request: DecodeRequest) -> list[Notes]:
        start = start_of(request.epoch, job.spec)
        if request.position:
            start = load_position(request.position, len(job.sources))
        async with self._turns.take(job.key):
            return await find_notes(job, start, request.records, self._chunks, self._indexer)

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)

    async def _pass(self, key: str, job: Job, request: SurveyRequest) -> SurveyResponse:
        tally, loop, indexed = _Tally(job, request), asyncio.get_running_loop(), 0.0

        def report(progress: float) -> None:
            if waiting := self._next_reports.pop(key, None):
                waiting.set_result(tally.report(progress))

        self._cache.check_store_again()
        async with aclosing(self._indexer.index(job)) as indexing:
            async for progress in indexing:
                report(indexed := progress * _INDEXING_SHARE)
        cursors = start_of(request.epoch, job.spec).cursors
        for number, (source, cursor) in enumerate(zip(job.sources, cursors, strict=True)):
            order, at = (await self._indexer.open(job, source, cursor)).order, cursor.at
            while order.epoch_of(at) == request.epoch and not tally.has_sample(order, at):
                async with self._turns.take(job.key):
                    picks = await loop.run_in_executor(self._threads, order.picks, at)
                    content = await self._chunks.load(job, source, picks)
                    at = await loop.run_in_executor(self._threads, tally.add, content, order, at)
                if order.epoch_of(at) == request.epoch:
                    done = order.time(at, order.progress(at)) - request.epoch
                    report(indexed + (1 - indexed) * (number + done) / len(job.sources))
            tally.end_source(job.spec.sources[number], order, at)
        await self._cache.put(key, (totals := tally.report(1)).SerializeToString())
        return totals


class _Tally:
    def __init__(self, job: Job, request: SurveyRequest) -> None:
        self._task = job.task
        layouts = layouts_for(job.task) if request.compare_layouts else {job.spec.layout: job.layout}
        self._totals = {
            name: EpochTotals(job.task, layout, request.world_size) for name, layout in layouts.items()
        }
        self._own = self._totals[job.spec.layout]
        self._counts: Counter[str] = Counter()
        self._lengths: Counter[int] = Counter()
        self._cache_bytes = 0
        # The first record of each counter. `_firsts` has readable names for the finished sources, and
        # `_origins` has origin numbers for the current source.
        self._firsts: dict[str, str] = {}
        self._origins: dict[str, int] = {}
        self._in_last_row = 0
        self._epoch, self._sample_tokens = request.epoch, request.sample_tokens
        self._sources: dict[str, SourceTotals] = {}
        self._source = SourceTotals()

    def add(self, content: Content, order: Order, at: WindowId) -> WindowId:
        """Add the window to the totals, and return the id of the next window."""
        self._cache_bytes += content.stored_bytes
        for totals in self._totals.values():
            window = build_window(content, self._task, totals.layout, order, at)
            totals.add(window)
            if totals is self._own:
                self._counts.update(window.index.facts.counts)
                self._source.tokens += int(window.index.totals["tokens"].sum())
                self._source.examples += len(window.rows.examples)
                self._source.rows += len(window.index)
                for key, origin in window.index.facts.firsts.items():
                    self._origins[key] = min(self._origins.get(key, origin), origin)
                if len(window.index):
                    self._in_last_row = int(
                        origins_of(window.rows.examples)[window.rows.starts[totals.last_row]]
                    )
                lengths, examples = np.unique(window.example_lengths, return_counts=True)
                self._lengths.update(dict(zip(lengths.tolist(), examples.tolist(), strict=True)))
        return window.index.facts.following

    def has_sample(self, order: Order, at: WindowId) -> bool:
        """Whether enough of the source has been read, before this window."""
        is_little_left = order.time(at, order.progress(at)) - self._epoch > _LARGEST_SAMPLE
        # The start of a source is a fair sample only if the source is shuffled.
        is_enough = self._task.spec.shuffle and 0 < self._sample_tokens <= self._source.tokens
        return is_enough and not is_little_left

    def end_source(self, source: Source, order: Order, at: WindowId) -> None:
        """`at` is the first window that was not read."""
        name, listing, spec = source.name, order.listing, self._task.spec
        self._source.is_sample = order.epoch_of(at) == self._epoch
        share = order.time(at, order.progress(at)) - self._epoch if self._source.is_sample else 1
        self._source.passes = share * (source.epochs or 1)
        self._sources[name], self._source = self._source, SourceTotals()
        # The sources of a finite mixture share their steps.
        shares_steps = spec.has_epochs and not keeps_sources_apart(spec)
        for totals in self._totals.values() if source is spec.sources[-1] or not shares_steps else ():
            totals.end_source()
        self._origins |= {key: self._in_last_row for key in self._own.counts if "last_step" in key}
        self._firsts = {
            key: listing.name_record(name, at) for key, at in self._origins.items()
        } | self._firsts
        self._origins = {}

    def report(self, progress: float) -> SurveyResponse:
        own = self._own
        return SurveyResponse(
            progress=progress,
            counters=self._counts + own.counts,
            firsts=self._firsts,
            examples=self._lengths.total(),
            tokens=own.message.tokens,
            loss_tokens=own.loss_tokens,
            lengths=self._lengths,
            layouts={name: totals.message for name, totals in self._totals.items()},
            cache_bytes=self._cache_bytes,
            steps=own.message.steps,
            sources=self._sources,
        )
