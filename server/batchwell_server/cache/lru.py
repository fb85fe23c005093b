"""A mapping of bounded weight that forgets what was used least recently."""

import math
from collections.abc import Callable, Hashable
from operator import itemgetter
from typing import Generic, TypeVar

from cachetools import LRUCache

Value = TypeVar("Value")


class Lru(Generic[Value]):
    """Unlike a plain `LRUCache`, it keeps the newest entry even if that alone is over the capacity.

    That is how a window larger than `--memory` gets served.

    >>> lru = Lru(capacity=5)
    >>> lru.put("a", "first", weight=3)
    >>> lru.put("b", "second", weight=9)
    >>> "a" in lru, lru["b"]
    (False, 'second')
    """

    def __init__(self, capacity: int, on_evict: Callable[[Value], None] = lambda _: None) -> None:
        self.capacity = capacity
        self._on_evict = on_evict
        self._entries: LRUCache[Hashable, tuple[Value, int]] = LRUCache(math.inf, getsizeof=itemgetter(1))

    @property
    def weight(self) -> int:
        return int(self._entries.currsize)

    def __contains__(self, key: Hashable) -> bool:
        return key in self._entries

    def __getitem__(self, key: Hashable) -> Value:
        return self._entries[key][0]

    def get(self, key: Hashable) -> Value | None:
        return self[key] if key in self._entries else None

    def put(self, key: Hashable, value: Value, weight: int) -> None:
        self._entries[key] = value, weight
        self.shrink(max(self.capacity, weight))

    def shrink(self, weight: int) -> None:
        """Evict entries until the rest weigh no more than this."""
        while self.weight > weight and self._entries:
            _, (value, _) = self._entries.popitem()
            self._on_evict(value)

    def discard(self, key: Hashable) -> None:
        self._entries.pop(key, None)
