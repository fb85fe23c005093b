"""One pass over an epoch of every source, for its totals. It leaves the tokenized chunks in the cache."""

import asyncio
from collections import Counter
from collections.abc import AsyncGenerator, Hashable
from concurrent.futures import ThreadPoolExecutor
from weakref import WeakValueDictionary

import numpy as np

from batchwell.v1.service_pb2 import SurveyRequest, SurveyResponse
from batchwell_server.batches.totals import EpochTotals
from batchwell_server.cache.memo import Memo
from batchwell_server.jobs.chunks import Chunks
from batchwell_server.jobs.concurrency import abandon
from batchwell_server.jobs.job import Job
from batchwell_server.layouts import layouts_for
from batchwell_server.windows.content import Content
from batchwell_server.windows.order import WindowId
from batchwell_server.windows.window import build_window

# Windows that are being surveyed at once, over all jobs.
_AT_ONCE = 4
_THREADS = 2


class Surveys:
    """Every rank of a job asks for the same survey, so those that overlap share one pass."""

    def __init__(self, chunks: Chunks) -> None:
        self._chunks = chunks
        self._passes: Memo[SurveyResponse] = Memo(0)
        self._next_reports = WeakValueDictionary[Hashable, asyncio.Future[SurveyResponse]]()
        self._turns = asyncio.Semaphore(_AT_ONCE)
        self._threads = ThreadPoolExecutor(_THREADS, "survey")

    async def reports(self, job: Job, request: SurveyRequest) -> AsyncGenerator[SurveyResponse]:
        """The totals as they grow, and then the exact ones. Other callers get the same objects."""
        key = (job.key, request.world_size, request.epoch, request.compare_layouts)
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

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)

    async def _pass(self, key: Hashable, job: Job, request: SurveyRequest) -> SurveyResponse:
        tally, loop = _Tally(job, request), asyncio.get_running_loop()
        for index, source in enumerate(job.sources):
            at = WindowId(request.epoch)
            while at.epoch == request.epoch:
                async with self._turns:
                    content = await self._chunks.load(job, source, at)
                    await loop.run_in_executor(self._threads, tally.add, content, source.order.key(at))
                at = source.order.after(at, content.ends_group)
                if at.epoch == request.epoch and (report := self._next_reports.pop(key, None)):
                    report.set_result(tally.report((index + source.order.progress(at)) / len(job.sources)))
            tally.end_source()
        return tally.report(1)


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

    def add(self, content: Content, key: int) -> None:
        self._cache_bytes += content.stored_bytes
        for totals in self._totals.values():
            window = build_window(content, self._task, totals.layout, key)
            totals.add(window)
            if totals is self._own:
                self._counts.update(window.counts)
                lengths, examples = np.unique(window.example_lengths, return_counts=True)
                self._lengths.update(dict(zip(lengths.tolist(), examples.tolist(), strict=True)))

    def end_source(self) -> None:
        for totals in self._totals.values():
            totals.end_source()

    def report(self, progress: float) -> SurveyResponse:
        own = self._own
        return SurveyResponse(
            progress=progress,
            counters=self._counts + own.counts,
            examples=self._lengths.total(),
            tokens=own.message.tokens,
            loss_tokens=own.loss_tokens,
            lengths=self._lengths,
            layouts={name: totals.message for name, totals in self._totals.items()},
            cache_bytes=self._cache_bytes,
            steps=own.message.steps,
        )
