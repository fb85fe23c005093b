"""The values that wait to be written, and the tasks that write them."""

import asyncio
from collections import deque
from dataclasses import dataclass
from functools import partial

from batchwell_server.store.backend import Backend
from batchwell_server.store.breaker import CircuitBreaker
from batchwell_server.store.framing import wrap

QUEUE_BYTES = 64 << 20

# What an entry takes in memory besides its value. It also bounds the number of tiny ones.
_OVERHEAD_BYTES = 1024


@dataclass(frozen=True, slots=True)
class _Write:
    key: str
    value: bytes
    replace: bool


class WriteQueue:
    def __init__(self, backend: Backend, breaker: CircuitBreaker) -> None:
        self._backend = backend
        self._breaker = breaker
        # An entry leaves `_waiting` when a writer takes it, and leaves `_unwritten` when the write has
        # finished.
        self._waiting: deque[_Write] = deque()
        self._unwritten: dict[str, _Write] = {}
        self._bytes = 0
        self._progress = asyncio.Event()
        self._writers: set[asyncio.Task[None] | None] = set()

    def get(self, key: str) -> memoryview | None:
        write = self._unwritten.get(key)
        return memoryview(write.value) if write else None

    async def put(self, key: str, value: bytes) -> None:
        while self._breaker.writable:
            write = _Write(key, value, replace=True)
            if self._unwritten.get(key) == write:
                return
            # Two writes of one key could finish in either order, so the second waits.
            if key not in self._unwritten and self._has_room(len(value), QUEUE_BYTES):
                return self._add(write)
            await self._progress.wait()

    def offer(self, key: str, value: bytes | memoryview) -> None:
        """Queue a backfill if there is room. Backfills get half the queue, so they don't block `put`."""
        if (
            self._breaker.writable
            and key not in self._unwritten
            and self._has_room(len(value), QUEUE_BYTES // 2)
        ):
            self._add(_Write(key, bytes(value), replace=False))

    async def drain(self) -> None:
        """Wait only for the writes that are queued now, since other tasks may keep adding more."""
        for write in list(self._unwritten.values()):
            while self._unwritten.get(write.key) is write:
                await self._progress.wait()

    def cancel(self) -> None:
        for writer in filter(None, self._writers):
            writer.cancel()
        self._waiting.clear()
        self._unwritten.clear()
        self._progress.set()

    def _has_room(self, size: int, limit: int) -> bool:
        return not self._unwritten or self._bytes + size + _OVERHEAD_BYTES <= limit

    def _add(self, write: _Write) -> None:
        self._waiting.append(write)
        self._unwritten[write.key] = write
        self._bytes += len(write.value) + _OVERHEAD_BYTES
        if len(self._writers) < self._backend.threads:
            self._writers.add(asyncio.create_task(self._write_waiting()))

    async def _write_waiting(self) -> None:
        while self._waiting:
            count = min(len(self._waiting), self._backend.batch_size)
            batch = [self._waiting.popleft() for _ in range(count)]
            await self._breaker.write(partial(self._write, batch), max(len(write.value) for write in batch))
            for write in batch:
                self._unwritten.pop(write.key, None)
                self._bytes -= len(write.value) + _OVERHEAD_BYTES
            self._progress.set()
            self._progress.clear()
        self._writers.discard(asyncio.current_task())

    def _write(self, batch: list[_Write]) -> None:
        for write in batch:
            if write.replace or not self._backend.touch(write.key):
                self._backend.write(write.key, wrap(write.key, write.value))
