"""A mapping of bounded weight that forgets what was used least recently."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

Value = TypeVar("Value")


class Lru(Generic[Value]):
    """The newest entry stays even when it alone is over the capacity.

    That is how a window larger than `--memory` gets served. cachetools refuses such an entry, and can neither
    report an eviction nor shrink on demand.

    >>> lru = Lru(capacity=5)
    >>> lru.put("a", "first", weight=3)
    >>> lru.put("b", "second", weight=3)
    >>> "a" in lru, lru["b"]
    (False, 'second')
    """

    def __init__(self, capacity: int, on_evict: Callable[[Value], None] = lambda _: None) -> None:
        self.capacity = capacity
        self.weight = 0
        self._on_evict = on_evict
        self._entries: OrderedDict[Hashable, tuple[Value, int]] = OrderedDict()

    def __contains__(self, key: Hashable) -> bool:
        return key in self._entries

    def __getitem__(self, key: Hashable) -> Value:
        self._entries.move_to_end(key)
        return self._entries[key][0]

    def get(self, key: Hashable) -> Value | None:
        return self[key] if key in self._entries else None

    def put(self, key: Hashable, value: Value, weight: int) -> None:
        self.discard(key)
        self._entries[key] = value, weight
        self.weight += weight
        self.shrink(max(self.capacity, weight))

    def shrink(self, weight: int) -> None:
        """Evict entries until the rest weigh no more than this."""
        while self.weight > weight and self._entries:
            key, (value, _) = next(iter(self._entries.items()))
            self.discard(key)
            self._on_evict(value)

    def discard(self, key: Hashable) -> None:
        if key in self._entries:
            self.weight -= self._entries.pop(key)[1]
