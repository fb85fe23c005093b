"""The store of a server that has no Redis."""

import math
import time
from collections.abc import Sequence

from batchwell_server.cache.lru import Lru

# Roughly what Python spends on an entry beside its key and value.
_ENTRY_BYTES = 300


class MemoryStore:
    def __init__(self, capacity: int) -> None:
        self._entries: Lru[tuple[bytes, float]] = Lru(capacity)

    def __str__(self) -> str:
        return f"{self._entries.capacity >> 20} MiB of memory"

    async def get(self, key: str) -> memoryview | None:
        if key not in self._entries:
            return None
        value, expiry = self._entries[key]
        if time.monotonic() >= expiry:
            self._entries.discard(key)
            return None
        return memoryview(value)

    async def get_each(self, keys: Sequence[str]) -> list[memoryview | None]:
        return [await self.get(key) for key in keys]

    async def put(self, key: str, value: bytes, ttl: float | None) -> None:
        weight = len(key) + len(value) + _ENTRY_BYTES
        if weight <= self._entries.capacity // 4:
            self._entries.put(key, (value, math.inf if ttl is None else time.monotonic() + ttl), weight)

    async def capacity(self) -> int:
        return self._entries.capacity

    async def close(self) -> None:
        self._entries = Lru(self._entries.capacity)
