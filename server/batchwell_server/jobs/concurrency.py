"""Helpers that run awaitables concurrently, and leave no task running afterwards."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Coroutine, Iterable
from contextlib import asynccontextmanager
from typing import Any, TypeVar

_Result = TypeVar("_Result")


async def gather(awaitables: Iterable[Awaitable[_Result]]) -> list[_Result]:
    """Return the results in order. If several fail, raise the first in that order, whatever the timing."""
    futures = [asyncio.ensure_future(awaitable) for awaitable in awaitables]
    try:
        return [await future for future in futures]
    finally:
        for future in futures:
            abandon(future)


class Background:
    """Tasks that nobody waits for."""

    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[None]] = set()

    def start(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)
        return task

    def cancel(self) -> None:
        for task in self._tasks:
            task.cancel()


class Turns:
    """Limits how much work runs at once. Each job has one reserved slot, so slow jobs can't block others."""

    def __init__(self, *, shared: int, per_job: int) -> None:
        self._shared, self._per_job = shared, per_job
        self._taken: Counter[str] = Counter()
        self._freed = asyncio.Event()

    @asynccontextmanager
    async def take(self, job: str) -> AsyncIterator[None]:
        while not self._has_room(job):
            await self._freed.wait()
        self._taken[job] += 1
        try:
            yield
        finally:
            self._taken -= Counter([job])
            self._freed.set()
            self._freed = asyncio.Event()

    def _has_room(self, job: str) -> bool:
        shared_in_use = self._taken.total() - len(self._taken)
        return job not in self._taken or (self._taken[job] < self._per_job and shared_in_use < self._shared)


def abandon(future: asyncio.Future[Any]) -> None:
    """Cancel the future if it is still running. If it has failed, keep asyncio from logging the error."""
    if not future.cancel() and not future.cancelled():
        future.exception()
