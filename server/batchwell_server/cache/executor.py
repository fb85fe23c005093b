"""Run many short blocking calls in threads, at a small cost for each."""

import asyncio
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

Result = TypeVar("Result")

_Call = tuple[Callable[[], Any], asyncio.Future[Any]]


class BatchingExecutor:
    """Sends the calls of one event loop iteration to a thread together, and returns their results together.

    Passing the GIL between two busy threads costs more than a Redis command does.
    """

    def __init__(self, name: str, *, threads: int, size: int) -> None:
        self._threads = ThreadPoolExecutor(threads, name)
        self._size = size
        self._waiting: list[_Call] = []
        self._latest: Callable[[], asyncio.Future[Any] | None] = lambda: None

    def run(self, function: Callable[..., Result], *args: Any) -> asyncio.Future[Result]:
        loop = asyncio.get_running_loop()
        if not self._waiting:
            loop.call_soon(self._flush, loop)
        answer: asyncio.Future[Result] = loop.create_future()
        self._waiting.append((partial(function, *args), answer))
        self._latest = weakref.ref(answer)
        return answer

    async def drain(self) -> None:
        """Wait for the latest call. With a single thread, all earlier calls have then finished too."""
        if (latest := self._latest()) and not latest.done():
            await asyncio.wait([latest])

    def close(self) -> None:
        """Wait for the calls that were already handed to the threads, and cancel the others."""
        while self._waiting:
            self._waiting.pop()[1].cancel()
        self._threads.shutdown()

    def _flush(self, loop: asyncio.AbstractEventLoop) -> None:
        calls, self._waiting = self._waiting, []
        for start in range(0, len(calls), self._size):
            self._threads.submit(_call_all, calls[start : start + self._size], loop)


def _call_all(calls: list[_Call], loop: asyncio.AbstractEventLoop) -> None:
    outcomes: list[tuple[asyncio.Future[Any], Callable[[Any], None], Any]] = []
    for function, answer in calls:
        try:
            outcomes.append((answer, answer.set_result, None if answer.cancelled() else function()))
        except Exception as error:
            outcomes.append((answer, answer.set_exception, error))

    def deliver() -> None:
        for answer, settle, outcome in outcomes:
            if not answer.cancelled():
                settle(outcome)

    loop.call_soon_threadsafe(deliver)
