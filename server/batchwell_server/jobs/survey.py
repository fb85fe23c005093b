"""One pass over an epoch of every source, for its totals. It leaves the tokenized chunks in the cache."""

import asyncio
from collections import Counter
from collections.abc import AsyncGenerator

import numpy as np

from batchwell.v1.service_pb2 import SurveyRequest, SurveyResponse
from batchwell_server.batches.totals import EpochTotals
from batchwell_server.jobs.chunks import Chunks
from batchwell_server.jobs.concurrency import abandon
from batchwell_server.jobs.job import Job
from batchwell_server.layouts import layouts_for
from batchwell_server.windows.order import WindowId
from batchwell_server.windows.window import Content, build_window


async def survey(job: Job, request: SurveyRequest, chunks: Chunks) -> AsyncGenerator[SurveyResponse]:
    tally = _Tally(job, request)
    for index, source in enumerate(job.sources):
        at = WindowId(request.epoch)
        coming = asyncio.ensure_future(chunks.load(job, source, at))
        try:
            while at.epoch == request.epoch:
                content, key = await coming, source.order.key(at)
                at = source.order.after(at, content.ends_group)
                if at.epoch == request.epoch:
                    coming = asyncio.ensure_future(chunks.load(job, source, at))
                await asyncio.to_thread(tally.add, content, key)
                if at.epoch == request.epoch:
                    yield tally.report((index + source.order.progress(at)) / len(job.sources))
        finally:
            abandon(coming)
        tally.end_source()
    yield tally.report(1)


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
            counters=self._counts + Counter({"delivered": own.delivered, "dropped.last_step": own.dropped}),
            examples=self._lengths.total(),
            tokens=own.message.tokens,
            loss_tokens=own.loss_tokens,
            lengths=self._lengths,
            layouts={name: totals.message for name, totals in self._totals.items()},
            cache_bytes=self._cache_bytes,
            steps=own.message.steps,
        )
