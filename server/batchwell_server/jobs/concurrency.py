"""Run awaitables side by side, and leave none behind."""

import asyncio
from collections.abc import Awaitable, Coroutine, Iterable
from typing import Any, TypeVar

_Result = TypeVar("_Result")


async def gather(awaitables: Iterable[Awaitable[_Result]]) -> list[_Result]:
    """The results in order. The error raised is that of the first in order, so timing doesn't choose it."""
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


def abandon(future: asyncio.Future[Any]) -> None:
    """Cancel it if it still runs, and let its error go unreported if it has one."""
    if not future.cancel() and not future.cancelled():
        future.exception()
