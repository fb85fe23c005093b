"""Stores values and leases in Redis.

Every value carries its format and a checksum (`store/framing.py`). A table is a Redis hash of such values,
whose fields are numbers. A lease is a key that expires. It only avoids duplicate work, so it has no owner:
renewing or deleting another replica's lease does no harm.
"""

import asyncio
import logging
import math
import time
from collections.abc import Callable, Iterable, Sequence

from redis import RedisCluster
from redis.exceptions import ReadOnlyError, ResponseError

from batchwell_server.cache.connection import Client, RedisConnection
from batchwell_server.cache.room import Room
from batchwell_server.cache.tables import get_fields, set_fields
from batchwell_server.store.framing import unwrap, unwrap_numbered, wrap
from batchwell_server.store.health import Health

log = logging.getLogger(__name__)

# How long other replicas wait if the holder of a lease dies or freezes.
LEASE_SECONDS = 1.5

_LEASE_MILLISECONDS = int(LEASE_SECONDS * 1000)
_LARGEST_VALUE = 32 << 20
# Redis holds the answers to a pipeline in its own memory until they are read.
_PIPELINED = 32
_SECONDS_WITHOUT_TABLES = 60


class RedisCache:
    def __init__(self, url: str) -> None:
        self._connection = RedisConnection(url)
        self._room = Room(self._connection)
        self._refusing = False
        self._damaged_values = 0
        self._no_tables_until = 0.0

    def __str__(self) -> str:
        return str(self._connection)

    def health(self) -> Health:
        is_up = self._connection.is_up
        return Health(is_up, is_up and not self._refusing, self._damaged_values)

    async def get(self, key: str) -> memoryview | None:
        return await self._connection.call(
            lambda client, name: self._unwrap(name, client.get(name)), _value_name(key)
        )

    async def has(self, key: str) -> bool:
        """Also True while Redis is away, since a value that is computed then can't be shared anyway."""
        return await self._connection.call(lambda client, name: client.pttl(name), _value_name(key)) != -2

    async def get_each(self, keys: Sequence[str]) -> list[memoryview | None]:
        """Look up the keys in pipelines.

        A cluster gets separate commands instead, because only those reveal which node is unavailable.
        """
        names = list(map(_value_name, keys))

        def read(client: Client, _: str) -> list[memoryview | None]:
            found: list[memoryview | None] = []
            while len(found) < len(names) and not isinstance(client, RedisCluster):
                some, pipeline = names[len(found) : len(found) + _PIPELINED], client.pipeline(False)
                for name in some:
                    pipeline.get(name)
                found += map(self._unwrap, some, pipeline.execute(raise_on_error=False))
            return found

        pipelined = await self._connection.call(read, names[0]) if names else None
        return pipelined or await asyncio.gather(*map(self.get, keys))

    async def put_batches(self, key: str, value: bytes, ttl: float) -> None:
        await self.put(key, value, ttl, if_spare_room=True)

    async def put(
        self, key: str, value: bytes | memoryview, ttl: float | None, if_spare_room: bool = False
    ) -> None:
        milliseconds = None if ttl is None else max(math.ceil(ttl * 1000), 1)

        def put(client: Client, name: str) -> bool | ResponseError | None:
            self._room.update(client)
            # A value near `maxmemory` would evict every other.
            too_large = len(value) > min(_LARGEST_VALUE, self._room.limit // 4 or _LARGEST_VALUE)
            if too_large or (if_spare_room and not self._room.fits_batches(len(value))):
                return None
            self._room.count(len(value))
            try:
                # The client sends a memoryview without copying it, but would copy bytes into its command.
                return bool(client.set(name, memoryview(wrap(name, value)), px=milliseconds))
            except ReadOnlyError:
                raise
            except ResponseError as refusal:
                return refusal

        outcome = await self._connection.call(put, _value_name(key))
        if isinstance(outcome, ResponseError) and not self._refusing:
            self._refusing = True
            log.warning(
                "%s stores nothing new: %s If it is full, set maxmemory-policy allkeys-lru.", self, outcome
            )
        elif outcome is True and self._refusing:
            self._refusing = False
            log.info("%s stores values again", self)

    def takes_table(self, size: int) -> bool:
        refused = time.monotonic() < self._no_tables_until
        return self._connection.is_up and not refused and self._room.fits_window(size)

    async def put_table(self, key: str, parts: Iterable[Sequence[bytes | memoryview]], ttl: float) -> bool:
        """Store the values of all parts as one table, numbered consecutively. Return whether that worked."""

        def put(client: Client, name: str) -> bool | ResponseError:
            first = 0
            try:
                for values in parts:
                    self._room.update(client)
                    self._room.count(sum(map(len, values)))
                    set_fields(client, name, first, values, math.ceil(ttl * 1000))
                    first += len(values)
            except ReadOnlyError:
                raise
            except ResponseError as refusal:
                return refusal
            return True

        outcome = await self._connection.call(put, _value_name(key))
        if isinstance(outcome, ResponseError):
            self._no_tables_until = time.monotonic() + _SECONDS_WITHOUT_TABLES
            await self.delete(key)
            log.warning(
                "%s takes no window, so each replica builds its own: %s An ACL user needs +hset and +hmget.",
                *(self, outcome),
            )
        return outcome is True

    async def get_from_table(self, key: str, numbers: Sequence[int]) -> list[memoryview] | None:
        """Return the values with these numbers, or None if any of them is missing."""

        def get(client: Client, name: str) -> list[memoryview] | None:
            stored = get_fields(client, name, numbers)
            if None in stored:
                return None
            values = unwrap_numbered(name, numbers, stored)
            self._damaged_values += values is None
            return values

        return await self._connection.call(get, _value_name(key))

    async def expire(self, key: str, ttl: float) -> None:
        await self._connection.call(
            lambda client, name: client.pexpire(name, math.ceil(ttl * 1000)), _value_name(key)
        )

    async def delete(self, key: str) -> None:
        await self._connection.call(lambda client, name: client.delete(name), _value_name(key))

    async def lease(self, key: str) -> bool:
        """Try to take the lease. Return False only if someone else holds it.

        If Redis can't answer, this returns True, so every replica computes the value itself.
        """

        def is_held(client: Client, name: str) -> bool:
            if client.set(name, b"", nx=True, px=_LEASE_MILLISECONDS):
                return False
            left = client.pttl(name)
            # -2 is a lease that has just ended. A key that would last longer than a lease isn't one.
            return isinstance(left, int) and left != -1 and left <= _LEASE_MILLISECONDS

        return not await self._connection.call(is_held, _lease_name(key))

    async def keep_renewing(self, key: str, is_stalled: Callable[[], bool]) -> None:
        """Renew the lease until this is cancelled or the work stalls. Another replica may then take it."""
        while True:
            await asyncio.sleep(LEASE_SECONDS / 4)
            if is_stalled():
                return
            await self._connection.call(
                lambda client, name: client.pexpire(name, _LEASE_MILLISECONDS), _lease_name(key)
            )

    async def release(self, key: str) -> None:
        await self._connection.call(lambda client, name: client.delete(name), _lease_name(key))

    async def capacity(self) -> int:
        limits = await self._connection.call(
            lambda client, _: self._connection.read_limits(client), _value_name("")
        )
        return sum(limits) if limits and all(limits) else 0

    async def close(self) -> None:
        await self._connection.close()

    def _unwrap(self, name: str, stored: object) -> memoryview | None:
        if (value := unwrap(name, stored)) is None and stored is not None:
            self._damaged_values += 1
        return value


def _value_name(key: str) -> str:
    return f"batchwell:{key}"


def _lease_name(key: str) -> str:
    return f"batchwell:lease:{key}"
