"""What Redis has room for beside the tokens, which cost far more to make again than anything else in it.

Redis evicts by age alone. So batches get in only while it is half empty, and are deleted when it fills up.
"""

import threading
import time
from contextlib import suppress
from itertools import islice

from batchwell_server.cache.connection import Client, RedisConnection

_BATCHES_GET_IN_BELOW = 1 / 2
_BATCHES_GO_ABOVE = 3 / 4
# A window for other replicas goes within a minute of its use. It may take the last room but an eighth, and
# in a Redis that is full it may push out tokens if it is a very small part of it.
_WINDOWS_GET_IN_BELOW = 7 / 8
_SMALL_PART = 1 / 256
# The memory is read again after this part of it was written, or after this time.
_READ_AFTER_PART, _READ_AFTER_SECONDS = 1 / 64, 1
_DELETED_AT_ONCE = 64


class Room:
    def __init__(self, connection: RedisConnection) -> None:
        self._connection = connection
        self._written, self._read_at = 0, 0.0
        # At first there may be some from replicas that are gone.
        self._may_hold_batches = True

    @property
    def limit(self) -> int:
        """The smallest `maxmemory`. 0: none."""
        return min(filter(None, self._connection.limits), default=0)

    def fits_batches(self, size: int) -> bool:
        return self._fullness_with(size) < _BATCHES_GET_IN_BELOW

    def fits_window(self, size: int) -> bool:
        return self._fullness_with(size) < _WINDOWS_GET_IN_BELOW or size <= self.limit * _SMALL_PART

    def count(self, size: int) -> None:
        """So many bytes are being written."""
        self._written += size

    def update(self, client: Client) -> None:
        """Before each write, in a thread of the connection."""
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
