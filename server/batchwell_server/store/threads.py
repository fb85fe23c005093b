"""Threads for calls that may never return, as on a dead NFS mount.

The standard executor waits for its threads when the process exits, and has no way to replace a stuck one.
"""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any, TypeVar

Result = TypeVar("Result")


class DaemonThreads:
    """A call starts at once, on a new thread if none is idle. The caller limits how many run together."""

    def __init__(self) -> None:
        self._calls: SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = SimpleQueue()
        self._idle = threading.Semaphore(0)
        self._count = 0

    async def run(self, call: Callable[[], Result], seconds: float | None) -> Result:
        """Raises TimeoutError after `seconds`, and leaves the call running."""
        future: Future[Result] = Future()
        self._calls.put((call, future))
        if not self._idle.acquire(blocking=False):
            self._count += 1
            threading.Thread(target=self._work, name="store", daemon=True).start()
        try:
            async with asyncio.timeout(seconds):
                return await asyncio.wrap_future(future)
        except TimeoutError:
            # The call finished, and only the event loop was late.
            if future.done() and not future.cancelled():
                return future.result()
            raise TimeoutError(f"no answer in {seconds} s") from None

    def close(self) -> None:
        for _ in range(self._count):
            self._calls.put(None)

    def _work(self) -> None:
        while item := self._calls.get():
            call, future = item
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(call())
                except Exception as error:
                    future.set_exception(error)
            del item, call, future  # An idle thread should not keep values in memory.
            self._idle.release()
