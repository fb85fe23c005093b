"""Compute a value only once for all streams of this replica, and for all replicas that share its Redis.

A value with no time to live is called *lasting*. It is also written to the store, if there is one.
"""

import asyncio
import secrets
from collections.abc import Awaitable, Callable, Iterator, Sequence
from itertools import takewhile
from typing import TYPE_CHECKING

from batchwell_server.cache.lru import Lru
from batchwell_server.cache.memo import Memo
from batchwell_server.cache.memory import MemoryCache
from batchwell_server.store.health import Health
from batchwell_server.store.store import Store

if TYPE_CHECKING:
    from batchwell_server.cache.redis import RedisCache

Values = Sequence[bytes | memoryview]
Compute = Callable[[], Awaitable[list[bytes]]]

# The seconds between polls for a value that another replica is computing. The pause grows with each poll.
_FIRST_PAUSE, _LONGEST_PAUSE = 0.004, 0.1
_KEYS_KNOWN_TO_BE_STORED = 1 << 16
_LARGE_SECONDS = 3600


def pauses() -> Iterator[float]:
    pause = _FIRST_PAUSE
    while True:
        yield pause
        pause = min(pause * 1.5, _LONGEST_PAUSE)


class Cache:
    """Any failure of Redis or the store counts as a miss. Only errors from `compute` are raised."""

    def __init__(self, fast: "MemoryCache | RedisCache", store: Store | None) -> None:
        self._fast = fast
        self._store = store
        # The Redis cache, which other replicas can read too. None if there is no Redis.
        self.shared = None if isinstance(fast, MemoryCache) else fast
        # While this returns True, leases are not renewed, so that other replicas take over the work.
        self.is_stalled: Callable[[], bool] = lambda: False
        self._attempts: Memo[Values | None] = Memo(0)
        self._stored: Lru[None] = Lru(_KEYS_KNOWN_TO_BE_STORED)

    def __str__(self) -> str:
        """Say where values are kept, without any credentials."""
        return f"{self._fast}, over the store at {self._store}" if self._store else str(self._fast)

    async def get(self, key: str) -> memoryview | None:
        """Look up a value that is not lasting."""
        return await self._fast.get(key)

    async def get_each(self, keys: Sequence[str]) -> list[memoryview | None]:
        """Look up lasting values. A value found in only the cache or the store is copied to the other."""
        cached = await self._fast.get_each(keys)
        if not self._store:
            return cached
        found = {key: value for key, value in zip(keys, cached, strict=True) if value is not None}
        for key, value in found.items():
            if key not in self._stored:
                self._store.backfill(key, value)
            self._stored.put(key, None, weight=1)
        missing = [key for key in keys if key not in found]
        answers = zip(missing, await self._store.get_each(missing), strict=True)
        stored = {key: value for key, value in answers if value is not None}
        for key in stored:
            self._stored.put(key, None, weight=1)
        await asyncio.gather(*(self._fast.put(key, value, None) for key, value in stored.items()))
        return list(map((found | stored).get, keys))

    async def put(self, key: str, value: bytes, ttl: float | None = None) -> None:
        """Keep a value for `ttl` seconds, or until it is evicted. The cache skips one that is too large."""
        await self._fast.put(key, value, ttl)
        if self._store and ttl is None:
            await self._store.put(key, value)
            self._stored.put(key, None, weight=1)

    async def put_batches(self, key: str, value: bytes, ttl: float) -> None:
        """Like `put`, but use only room that no other value needs. The key must start with "run:"."""
        await self._fast.put_batches(key, value, ttl)

    async def get_each_large(self, keys: Sequence[str]) -> list[memoryview | None]:
        if self._store:
            return await self._store.get_each(keys)
        # Not in a pipeline, whose waiting answers would take room in Redis and evict tokens.
        return await asyncio.gather(*(self._fast.get(f"run:{key}") for key in keys))

    async def put_large(self, key: str, value: bytes) -> None:
        """Keep a large value without evicting tokens: in the store if there is one, or else in spare room."""
        if self._store:
            await self._store.put(key, value)
        else:
            await self._fast.put_batches(f"run:{key}", value, _LARGE_SECONDS)

    async def get_or_compute(
        self, keys: Sequence[str], compute: Compute, wait: bool = True, ttl: float | None = None
    ) -> Values | None:
        """Return the values of keys that are computed together, and compute them unless someone else is.

        If another caller or replica is computing them, this waits for the result, or returns None without
        `wait`. The result may cover only the first few keys: as many as `compute` returned, or as were found.

        This takes the first key's lease during the lookup, and doesn't read the store. So try `get_each`
        first for values that may exist already.
        """
        attempt, waits = tuple(keys), pauses()
        while True:
            if attempt in self._attempts and not wait:
                return None
            values = await self._attempts.get(attempt, lambda: self._attempt(keys, compute, ttl))
            if values is not None or not wait:
                return values
            await asyncio.sleep(next(waits))

    def health(self) -> dict[str, Health]:
        tiers: dict[str, RedisCache | Store | None] = {"redis": self.shared, "store": self._store}
        return {name: tier.health() for name, tier in tiers.items() if tier}

    async def capacity(self) -> int:
        """The bytes of lasting values that can be kept. 0: unlimited or unknown."""
        sizes = [await self._fast.capacity(), *([self._store.capacity] if self._store else [])]
        return max(sizes) if all(sizes) else 0

    async def keeps_values(self) -> bool:
        """Whether a lasting value that is put now would be kept.

        If there is a store, True also means that the earlier values have been written to it.
        """
        if self._store:
            return await self._store.flush()
        await self.put(key := f"probe:{secrets.token_hex(8)}", b"kept", ttl=5)
        return await self.get(key) is not None

    def check_store_again(self) -> None:
        """Forget which keys are known to be in the store, so that later lookups check them again."""
        self._stored.shrink(0)

    async def close(self) -> None:
        await asyncio.gather(self._fast.close(), *([self._store.close()] if self._store else []))

    async def _attempt(self, keys: Sequence[str], compute: Compute, ttl: float | None) -> Values | None:
        def put_all(values: list[bytes]) -> list[Awaitable[None]]:
            return [self.put(key, value, ttl) for key, value in zip(keys, values, strict=False)]

        if not self.shared:
            if found := await self._find(keys):
                return found
            await asyncio.gather(*put_all(values := await compute()))
            return values
        # Gathered commands mostly reach Redis in order. If not, work may be done twice.
        leased, found = await asyncio.gather(self.shared.lease(keys[0]), self._find(keys))
        if not leased:
            return found
        renewal = asyncio.create_task(self.shared.keep_renewing(keys[0], self.is_stalled))
        values = []
        try:
            return found or (values := await compute())
        finally:
            renewal.cancel()
            await asyncio.gather(*put_all(values), self.shared.release(keys[0]))

    async def _find(self, keys: Sequence[str]) -> Values | None:
        """Return the values before the first missing one, or None if the very first is missing.

        Usually the first is missing, so it is looked up on its own.
        """
        if (first := await self.get(keys[0])) is None:
            return None
        later = takewhile(lambda value: value is not None, await self._fast.get_each(keys[1:]))
        return [first, *(value for value in later if value is not None)]


def open_cache(url: str | None, memory_bytes: int, store: Store | None = None) -> Cache:
    """A cache in the Redis at `url`, which need not be up yet, or else in `memory_bytes` of this process."""
    if not url:
        return Cache(MemoryCache(memory_bytes), store)
    from batchwell_server.cache.redis import RedisCache  # Its client is slow to import.

    return Cache(RedisCache(url), store)
