"""The cache of a server that has no Redis."""

import math
import time
from collections.abc import Sequence

from batchwell_server.cache.lru import Lru

# Roughly what Python spends on an entry beside its key and value.
_ENTRY_BYTES = 300


class MemoryCache:
    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._entries: Lru[tuple[bytes, float]] = Lru(capacity)
        # Batches get only the room that the other entries leave free.
        self._batches: Lru[tuple[bytes, float]] = Lru(capacity)

    def __str__(self) -> str:
        return f"{self._capacity >> 20} MiB of memory"

    async def get(self, key: str) -> memoryview | None:
        entries = self._batches if key in self._batches else self._entries
        if key not in entries:
            return None
        value, expiry = entries[key]
        if time.monotonic() >= expiry:
            entries.discard(key)
            return None
        return memoryview(value)

    async def get_each(self, keys: Sequence[str]) -> list[memoryview | None]:
        return [await self.get(key) for key in keys]

    async def put(self, key: str, value: bytes | memoryview, ttl: float | None) -> None:
        self._put(self._entries, key, bytes(value), ttl)

    async def put_batches(self, key: str, value: bytes, ttl: float) -> None:
        self._put(self._batches, key, value, ttl)

    async def capacity(self) -> int:
        return self._capacity

    async def close(self) -> None:
        self._entries.shrink(0)
        self._batches.shrink(0)

    def _put(self, entries: Lru[tuple[bytes, float]], key: str, value: bytes, ttl: float | None) -> None:
        weight = len(key) + len(value) + _ENTRY_BYTES
        if weight <= self._capacity // 4:
            entries.put(key, (value, math.inf if ttl is None else time.monotonic() + ttl), weight)
            self._batches.shrink(self._capacity - self._entries.weight)
