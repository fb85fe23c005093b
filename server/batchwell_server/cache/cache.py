"""Compute a value once, for all the streams of this replica and all the replicas of its Redis."""

import asyncio
from collections.abc import Awaitable, Callable

from batchwell_server.cache.memo import Memo
from batchwell_server.cache.memory import MemoryStore
from batchwell_server.cache.redis import LEASE_SECONDS, RedisStore

Compute = Callable[[], Awaitable[bytes]]

# Seconds between two looks at a value that another replica is computing. They grow from one to the other.
_FIRST_PAUSE, _LONGEST_PAUSE = 0.004, 0.1


class Cache:
    """Whatever goes wrong with the store is a miss, so nothing here raises but `compute`."""

    def __init__(self, store: MemoryStore | RedisStore) -> None:
        self._store = store
        self._attempts: Memo[bytes | memoryview | None] = Memo(0)

    def __str__(self) -> str:
        """Where values are kept, with no secret."""
        return str(self._store)

    async def get(self, key: str) -> memoryview | None:
        return await self._store.get(key)

    async def put(self, key: str, value: bytes, ttl: float | None = None) -> None:
        """Keep a value for `ttl` seconds, or until it is evicted. One that is too large is left out."""
        await self._store.put(key, value, ttl)

    async def get_or_compute(
        self, key: str, compute: Compute, wait: bool = True
    ) -> bytes | memoryview | None:
        """The value, computed here unless someone else is at it. Without `wait`, that case gives None.

        It takes the lease before it looks, so try `get` first for values that are likely to be there.
        """
        pause = _FIRST_PAUSE
        while True:
            if key in self._attempts and not wait:
                return None
            value = await self._attempts.get(key, lambda: self._attempt(key, compute))
            if value is not None or not wait:
                return value
            await asyncio.sleep(pause)
            pause = min(pause * 1.5, _LONGEST_PAUSE)

    async def capacity(self) -> int:
        """The bytes that the cache can hold. 0: unlimited or unknown."""
        return await self._store.capacity()

    async def close(self) -> None:
        await self._store.close()

    async def _attempt(self, key: str, compute: Compute) -> bytes | memoryview | None:
        store = self._store
        if isinstance(store, MemoryStore):
            return await self._fill(key, compute)
        if not await store.lease(key):
            return await self.get(key)
        renewal = asyncio.create_task(_keep_renewing(store, key))
        try:
            return await self._fill(key, compute)
        finally:
            renewal.cancel()
            await store.release(key)

    async def _fill(self, key: str, compute: Compute) -> bytes | memoryview:
        if (found := await self.get(key)) is not None:
            return found
        value = await compute()
        await self.put(key, value)
        return value


async def _keep_renewing(store: RedisStore, key: str) -> None:
    while True:
        await asyncio.sleep(LEASE_SECONDS / 4)
        await store.renew(key)


def open_cache(url: str | None, memory_bytes: int) -> Cache:
    """A cache in the Redis at `url`, which need not be up yet, or else in `memory_bytes` of this process."""
    return Cache(RedisStore(url) if url else MemoryStore(memory_bytes))
