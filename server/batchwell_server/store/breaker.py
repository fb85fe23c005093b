"""A circuit breaker around a backend, so that its failures cost only a little time.

After a failed write, the store is only read. After a failed read, it is not used at all. In both cases a
background task probes it until it works again, so that no caller waits for a dead store twice.
"""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from batchwell_server.store.backend import Backend
from batchwell_server.store.threads import DaemonThreads

log = logging.getLogger(__name__)

Result = TypeVar("Result")

CALL_SECONDS = 10
RETRY_SECONDS = 5

_PROBE_KEY = "probe"


class CircuitBreaker:
    def __init__(self, backend: Backend) -> None:
        self.readable = self.writable = True
        self._backend = backend
        self._threads = DaemonThreads()
        self._readers = asyncio.Semaphore(backend.threads)
        self._recovery: asyncio.Task[None] | None = None
        self._refused_bytes = 0

    async def read(self, call: Callable[[], Result]) -> Result | None:
        """Return the result of `call`, or None if the store can't be read."""
        async with self._readers:
            if not self.readable:
                return None
            try:
                return await self._threads.run(call, CALL_SECONDS)
            except Exception as error:
                if self.readable:
                    self._report("can't be read, so its tokens are computed again", error)
                self.readable = self.writable = False
                return None

    async def write(self, call: Callable[[], object], largest_bytes: int) -> None:
        if not self.writable:
            return
        try:
            await self._threads.run(call, CALL_SECONDS)
        except Exception as error:
            if self.writable:
                self._report("keeps nothing new", error)
            self.writable, self._refused_bytes = False, largest_bytes

    async def check(self) -> bool:
        """Whether a write succeeds now."""
        await self.write(lambda: self._backend.write(_PROBE_KEY, b""), 0)
        return self.writable

    async def close(self, seconds: float) -> None:
        self.readable = self.writable = False
        if self._recovery:
            self._recovery.cancel()
        with suppress(TimeoutError):
            await self._threads.run(self._backend.finish, seconds)
        self._threads.close()

    def _report(self, effect: str, error: Exception) -> None:
        log.warning("The store at %s %s: %s", self._backend, effect, self._backend.explain(error))
        if not self._recovery:
            self._recovery = asyncio.create_task(self._recover())

    async def _recover(self) -> None:
        while not self.writable:
            await asyncio.sleep(RETRY_SECONDS)
            # These calls have no time limit. With one, a store that hangs for hours would pile up threads.
            with suppress(Exception):
                if not self.readable:
                    await self._threads.run(lambda: self._backend.read(_PROBE_KEY), None)
                    self.readable = True
                    log.warning("The store at %s can be read again", self._backend)
                    self.writable = True
                else:
                    await self._threads.run(self._probe_writing, None)
                    if self.readable:
                        log.warning("The store at %s keeps values again", self._backend)
                        self.writable = True
        self._recovery = None

    def _probe_writing(self) -> None:
        # Probe with the size that failed, since a full disk may still have room for something smaller.
        self._backend.write(_PROBE_KEY, bytes(self._refused_bytes))
        self._backend.write(_PROBE_KEY, b"")
