"""Decides what fits into Redis beside the tokens, which cost far more to recompute than anything else in it.

Redis evicts by age alone. So batches are written only while it is less than half full, and are deleted when
it fills up.
"""

import threading
import time
from contextlib import suppress
from itertools import islice

from batchwell_server.cache.connection import Client, RedisConnection

_BATCHES_GET_IN_BELOW = 1 / 2
_BATCHES_GO_ABOVE = 3 / 4
# A window that is shared with other replicas expires within a minute of its use. So it may fill Redis up to
# seven eighths. Beyond that it may still be written, and evict tokens, if it is a very small part of the
# limit.
_WINDOWS_GET_IN_BELOW = 7 / 8
_SMALL_PART = 1 / 256
# Memory usage is read again after this share of the limit has been written, or after this many seconds.
_READ_AFTER_PART, _READ_AFTER_SECONDS = 1 / 64, 1
_DELETED_AT_ONCE = 64


class Room:
    def __init__(self, connection: RedisConnection) -> None:
        self._connection = connection
        self._written, self._read_at = 0, 0.0
        # At first, Redis may hold batches from replicas that have stopped.
        self._may_hold_batches = True

    @property
    def limit(self) -> int:
        """The smallest `maxmemory` of any primary, or 0 if none has a limit."""
        return min(filter(None, self._connection.limits), default=0)

    def fits_batches(self, size: int) -> bool:
        return self._fullness_with(size) < _BATCHES_GET_IN_BELOW

    def fits_window(self, size: int) -> bool:
        return self._fullness_with(size) < _WINDOWS_GET_IN_BELOW or size <= self.limit * _SMALL_PART

    def count(self, size: int) -> None:
        """Record that `size` bytes are being written."""
        self._written += size

    def update(self, client: Client) -> None:
        """Read the memory usage again if that is due, and delete the batches if Redis is filling up.

        Call this before each write, in one of the connection's threads.
        """
        now = time.monotonic()
        if now - self._read_at > _READ_AFTER_SECONDS or 0 < self.limit * _READ_AFTER_PART < self._written:
            self._written, self._read_at = 0, now
            self._connection.read_limits(client)
            if self._connection.fullness < _BATCHES_GET_IN_BELOW:
                self._may_hold_batches = True
            elif self._connection.fullness > _BATCHES_GO_ABOVE and self._may_hold_batches:
                self._may_hold_batches = False
                threading.Thread(
                    target=_delete_batches, args=(client,), name="redis-room", daemon=True
                ).start()

    def _fullness_with(self, size: int) -> float:
        return self._connection.fullness + (self._written + size) / self.limit if self.limit else 0


def _delete_batches(client: Client) -> None:
    with suppress(Exception):  # An ACL may forbid SCAN, or Redis may go away. The batches then expire.
        names = client.scan_iter("batchwell:run:*", 1000)
        while some := list(islice(names, _DELETED_AT_ONCE)):
            client.delete(*some)
