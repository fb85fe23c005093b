"""The windows that this replica holds in memory, which all ranks of a job share."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from weakref import WeakSet, WeakValueDictionary

from batchwell_server.cache.memo import Memo
from batchwell_server.jobs.chunks import Chunks
from batchwell_server.jobs.concurrency import abandon
from batchwell_server.jobs.job import Job, JobSource
from batchwell_server.jobs.metrics import timed
from batchwell_server.windows.order import WindowId
from batchwell_server.windows.window import Window, build_window

# Windows on their way take memory too. One job gets only some of the turns, so it can't hold up the rest.
_BUILDING = 8
_BUILDING_A_JOB = 3
_BUILDING_AHEAD = 4
_THREADS = 2


class Windows:
    def __init__(self, chunks: Chunks, memory_bytes: int) -> None:
        self._chunks = chunks
        self._kept: Memo[Window] = Memo(memory_bytes, lambda window: window.nbytes)
        # A window that is too large to be kept is still found while a plan uses it.
        self._in_use: WeakValueDictionary[tuple[str, WindowId], Window] = WeakValueDictionary()
        self._ahead: dict[tuple[str, WindowId], asyncio.Task[Window]] = {}
        # Each gets one try. Where memory is short, its successor would be built and evicted over and over.
        self._followed: WeakSet[Window] = WeakSet()
        self._turns = asyncio.Semaphore(_BUILDING)
        self._job_turns: WeakValueDictionary[str, asyncio.Semaphore] = WeakValueDictionary()
        self._threads = ThreadPoolExecutor(_THREADS, "window")

    async def get(self, job: Job, source: JobSource, at: WindowId) -> Window:
        return await self._kept.get((source.windows_key, at), lambda: self._build(job, source, at))

    def build_ahead(self, job: Job, source: JobSource, current: Window, at: WindowId) -> None:
        """Start on the window after `current`. If that fails, the stream meets the error in its turn."""
        key = (source.windows_key, at)
        if current in self._followed or key in self._ahead or len(self._ahead) >= _BUILDING_AHEAD:
            return
        self._followed.add(current)
        task = self._ahead[key] = asyncio.create_task(self.get(job, source, at))
        task.add_done_callback(lambda _: abandon(self._ahead.pop(key)))

    def close(self) -> None:
        for task in self._ahead.values():
            task.cancel()
        self._threads.shutdown(cancel_futures=True)

    async def _build(self, job: Job, source: JobSource, at: WindowId) -> Window:
        if (window := self._in_use.get((source.windows_key, at))) is not None:
            return window
        job_turns = self._job_turns.setdefault(job.key, asyncio.Semaphore(_BUILDING_A_JOB))
        async with job_turns, self._turns:
            content = await self._chunks.load(job, source, at)
            arguments = (content, job.task, job.layout, source.order.key(at))
            loop = asyncio.get_running_loop()
            built = await loop.run_in_executor(self._threads, timed("window", build_window), *arguments)
        self._in_use[source.windows_key, at] = built
        return built
