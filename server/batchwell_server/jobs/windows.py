"""The windows that this replica holds in memory, which all ranks of a job share."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from weakref import WeakKeyDictionary, WeakValueDictionary

from batchwell_server.cache.memo import Memo
from batchwell_server.jobs.chunks import Chunks
from batchwell_server.jobs.job import Job, JobSource
from batchwell_server.jobs.metrics import timed
from batchwell_server.steps.walk import Walk
from batchwell_server.windows.content import Content
from batchwell_server.windows.order import WindowId
from batchwell_server.windows.window import Window, build_window

# Windows on their way take memory too. One job gets only some of the turns, so it can't hold up the rest.
_BUILDING = 8
_BUILDING_A_JOB = 3
_BUILDING_AHEAD = 4
_THREADS = 2

_Key = tuple[str, WindowId]


class Windows:
    def __init__(self, chunks: Chunks, memory_bytes: int) -> None:
        self._chunks = chunks
        self._kept: Memo[Window] = Memo(memory_bytes, self._weigh)
        # A source that is one window has the same content in every epoch. It lives as long as a window of it.
        self._contents: WeakValueDictionary[str, Content] = WeakValueDictionary()
        self._made_of: WeakKeyDictionary[Window, Content] = WeakKeyDictionary()
        # A window that is no longer kept is still found while a plan holds it.
        self._alive: WeakValueDictionary[_Key, Window] = WeakValueDictionary()
        self._ahead: dict[_Key, asyncio.Task[Window]] = {}
        # What was built ahead of each window. Where memory is short, it would be built and evicted for ever.
        self._tried: WeakKeyDictionary[Window, set[WindowId]] = WeakKeyDictionary()
        self._turns = asyncio.Semaphore(_BUILDING)
        self._job_turns: WeakValueDictionary[str, asyncio.Semaphore] = WeakValueDictionary()
        self._threads = ThreadPoolExecutor(_THREADS, "window")

    async def load(self, job: Job, source: JobSource, at: WindowId) -> Window:
        return await self._kept.get((source.windows_key, at), lambda: self._build(job, source, at))

    def find(self, source: JobSource, at: WindowId) -> Window | None:
        return self._alive.get((source.windows_key, at))

    def release(self, source: JobSource, at: WindowId) -> None:
        """A stream has passed it. Ranks that lag behind find its plans, so its memory can serve the next."""
        self._kept.discard((source.windows_key, at))

    def build_ahead(self, job: Job, source: JobSource, walk: Walk, rows: int) -> None:
        """One by one, the windows for the walk's next `rows`. The stream meets any error in its turn."""
        at, tried = walk.next_to_build(rows), self._tried.setdefault(walk.window, set())
        if at is None or at in tried or len(self._ahead) >= _BUILDING_AHEAD:
            return
        if (key := (source.windows_key, at)) in self._ahead:
            return

        def go_on(task: asyncio.Task[Window]) -> None:
            del self._ahead[key]
            if not task.cancelled() and not task.exception():
                self.build_ahead(job, source, walk, rows)

        tried.add(at)
        self._ahead[key] = asyncio.create_task(self.load(job, source, at))
        self._ahead[key].add_done_callback(go_on)

    async def await_ahead(self, job: Job, seconds: float) -> None:
        """Until no window of the job is being built ahead, or for `seconds`."""
        keys = {source.windows_key for source in job.sources}
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while tasks := [task for (key, _), task in self._ahead.items() if key in keys]:
                    await asyncio.wait(tasks)

    def close(self) -> None:
        for task in self._ahead.values():
            task.cancel()
        self._threads.shutdown(cancel_futures=True)

    async def _build(self, job: Job, source: JobSource, at: WindowId) -> Window:
        if (window := self.find(source, at)) is not None:
            return window
        job_turns = self._job_turns.setdefault(job.key, asyncio.Semaphore(_BUILDING_A_JOB))
        async with job_turns, self._turns:
            known = self._contents.get(source.windows_key) if at == WindowId(at.epoch) else None
            content = known or await self._chunks.load(job, source, at)
            arguments = (content, job.task, job.layout, source.order.key(at))
            loop = asyncio.get_running_loop()
            built = await loop.run_in_executor(self._threads, timed("window", build_window), *arguments)
        self._alive[source.windows_key, at] = built
        if source.order.groups == 1 and at.window == 0 and content.ends_group:
            self._contents[source.windows_key] = self._made_of[built] = content
        return built

    def _weigh(self, window: Window) -> int:
        return window.nbytes + (self._made_of[window].examples.nbytes if window in self._made_of else 0)


@dataclass(frozen=True)
class SourceWindows:
    """A walk's `Supply`."""

    windows: Windows
    job: Job
    source: JobSource

    async def load(self, at: WindowId) -> Window:
        return await self.windows.load(self.job, self.source, at)

    def find(self, at: WindowId) -> Window | None:
        return self.windows.find(self.source, at)
