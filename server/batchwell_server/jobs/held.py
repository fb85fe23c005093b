"""The windows that a replica has in memory."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from batchwell_server.cache.lru import Lru
from batchwell_server.layouts.layout import Rows
from batchwell_server.orders.order import WindowId
from batchwell_server.windows.content import Content
from batchwell_server.windows.index import WindowIndex

log = logging.getLogger(__name__)

# The share of memory for windows that all local ranks have finished. Other replicas' ranks may lag behind.
_PASSED_PART = 1 / 12
_SECONDS_BETWEEN_WARNINGS = 600


class WindowKey(NamedTuple):
    # `OrderedSource.key`.
    source: str
    at: WindowId


@dataclass(frozen=True, kw_only=True, eq=False)
class HeldWindow:
    key: WindowKey
    index: WindowIndex
    # None if another replica built the window. The rows are then in Redis.
    rows: Rows | None = None
    # Whether this replica wrote the window to Redis, and so has to delete it there.
    published: bool = False
    # Set only if the whole source is one window. The next epoch's window is built from the same content, so
    # this reference keeps it in memory.
    content: Content | None = None

    @property
    def nbytes(self) -> int:
        payload = self.index.facts.payload_bytes if self.rows else 0
        return self.index.nbytes + payload + (self.content.examples.nbytes if self.content else 0)


class HeldWindows:
    def __init__(self, memory_bytes: int, on_drop: Callable[[HeldWindow], None]) -> None:
        passed_bytes = int(memory_bytes * _PASSED_PART)
        self.capacity = memory_bytes - passed_bytes
        self._active: Lru[HeldWindow] = Lru(self.capacity, on_drop)
        self._passed: Lru[HeldWindow] = Lru(passed_bytes, on_drop)
        self._next_warning = 0.0

    def find(self, key: WindowKey) -> HeldWindow | None:
        return self._active.get(key) or self._passed.get(key)

    def is_in_use(self, key: WindowKey) -> bool:
        return key in self._active

    def add(self, window: HeldWindow) -> None:
        self._passed.discard(window.key)
        self._active.put(window.key, window, window.nbytes)

    def release(self, key: WindowKey) -> None:
        """Mark a window as finished by every rank on this replica."""
        if key in self._active:
            window = self._active[key]
            self._active.discard(key)
            if window.rows:
                self._passed.put(key, window, window.nbytes)

    def note_lost(self) -> None:
        """Note that a window in use must be built again. Warn if too little memory is the likely cause."""
        if self._active.weight > self.capacity // 2 and time.monotonic() >= self._next_warning:
            self._next_warning = time.monotonic() + _SECONDS_BETWEEN_WARNINGS
            log.warning(
                "The windows in use don't fit into %d MiB, so some are built more than once. "
                "Raise --memory, or pass a smaller shuffle_window.",
                self.capacity >> 20,
            )
