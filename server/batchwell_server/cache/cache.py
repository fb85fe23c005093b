"""Compute a value once, for all the streams of this replica and all the replicas of its Redis."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import TYPE_CHECKING

from batchwell_server.cache.memo import Memo
from batchwell_server.cache.memory import MemoryStore

if TYPE_CHECKING:
    from batchwell_server.cache.redis import RedisStore

Values = Sequence[bytes | memoryview]
Compute = Callable[[], Awaitable[list[bytes]]]

# Seconds between two looks at a value that another replica is computing. They grow from one to the other.
_FIRST_PAUSE, _LONGEST_PAUSE = 0.004, 0.1


class Cache:
    """Whatever goes wrong with the store is a miss, so nothing here raises but `compute`."""

    def __init__(self, store: "MemoryStore | RedisStore") -> None:
        self._store = store
        self._attempts: Memo[Values | None] = Memo(0)

    def __str__(self) -> str:
        """Where values are kept, with no secret."""
        return str(self._store)

    async def get(self, key: str) -> memoryview | None:
        return await self._store.get(key)

    async def get_each(self, keys: Sequence[str]) -> list[memoryview | None]:
        return await self._store.get_each(keys)

    async def put(self, key: str, value: bytes, ttl: float | None = None) -> None:
        """Keep a value for `ttl` seconds, or until it is evicted. One that is too large is left out."""
        await self._store.put(key, value, ttl)

    async def get_or_compute(self, keys: Sequence[str], compute: Compute, wait: bool = True) -> Values | None:
        """Values that are computed together, here or by whoever is at it. Without `wait`, the latter is None.

        It takes the first key's lease as it looks, so try `get` first for values that are likely to be there.
        """
        pause, attempt = _FIRST_PAUSE, tuple(keys)
        while True:
            if attempt in self._attempts and not wait:
                return None
            values = await self._attempts.get(attempt, lambda: self._attempt(keys, compute))
            if values is not None or not wait:
                return values
            await asyncio.sleep(pause)
            pause = min(pause * 1.5, _LONGEST_PAUSE)

    async def capacity(self) -> int:
        """The bytes that the cache can hold. 0: unlimited or unknown."""
        return await self._store.capacity()

    async def close(self) -> None:
        await self._store.close()

    async def _attempt(self, keys: Sequence[str], compute: Compute) -> Values | None:
        store = self._store
        if isinstance(store, MemoryStore):
            if found := await self._find(keys):
                return found
            values = await compute()
            await asyncio.gather(*map(self.put, keys, values))
            return values
        # Gathered commands mostly reach Redis in order, in one convoy. If not, work may be done twice.
        leased, found = await asyncio.gather(store.lease(keys[0]), self._find(keys))
        if not leased:
            return found
        renewal = asyncio.create_task(store.keep_renewing(keys[0]))
        values = []
        try:
            return found or (values := await compute())
        finally:
            renewal.cancel()
            await asyncio.gather(*map(self.put, keys, values), store.release(keys[0]))

    async def _find(self, keys: Sequence[str]) -> Values | None:
        """All of the values or none. Mostly they are missing, which one look tells."""
        if (first := await self.get(keys[0])) is None:
            return None
        found = [value for value in (first, *await self.get_each(keys[1:])) if value is not None]
        return found if len(found) == len(keys) else None


def open_cache(url: str | None, memory_bytes: int) -> Cache:
    """A cache in the Redis at `url`, which need not be up yet, or else in `memory_bytes` of this process."""
    if not url:
        return Cache(MemoryStore(memory_bytes))
    from batchwell_server.cache.redis import RedisStore  # Its client is slow to import.

    return Cache(RedisStore(url))
