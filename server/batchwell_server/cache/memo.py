"""Objects that this process has computed, or is computing, for several callers."""

import asyncio
from collections.abc import Awaitable, Callable, Hashable
from dataclasses import dataclass
from typing import Generic

from batchwell_server.cache.lru import Lru, Value


@dataclass
class _Flight(Generic[Value]):
    task: asyncio.Task[Value]
    waiters: int = 0


class Memo(Generic[Value]):
    """Callers with the same key share one computation. Its result is kept while it fits the capacity.

    A computation is cancelled when its last caller is cancelled. Failures are never kept, and with a capacity
    of 0 no result is kept either.
    """

    def __init__(self, capacity: int, weigh: Callable[[Value], int] = lambda _: 1) -> None:
        self._kept: Lru[Value] = Lru(capacity)
        self._weigh = weigh
        self._flights: dict[Hashable, _Flight[Value]] = {}

    def __contains__(self, key: Hashable) -> bool:
        """Whether the key is kept or being computed."""
        return key in self._kept or key in self._flights

    async def get(self, key: Hashable, compute: Callable[[], Awaitable[Value]]) -> Value:
        if key in self._kept:
            return self._kept[key]
        flight = self._flights.get(key)
        if flight is None or flight.task.done():
            flight = self._flights[key] = _Flight(asyncio.create_task(self._compute(key, compute)))
        flight.waiters += 1
        try:
            return await asyncio.shield(flight.task)
        finally:
            flight.waiters -= 1
            if not flight.waiters:
                flight.task.cancel()
                if self._flights.get(key) is flight:
                    del self._flights[key]

    def discard(self, key: Hashable) -> None:
        self._kept.discard(key)

    async def _compute(self, key: Hashable, compute: Callable[[], Awaitable[Value]]) -> Value:
        value = await compute()
        if self._kept.capacity:
            self._kept.put(key, value, self._weigh(value))
        return value
