"""Values and leases as they lie in Redis.

A value is 8 bytes of format, 8 of checksum over key and content, and the content. A lease is a key that
expires. It only saves work, so it has no owner: renewing or deleting another replica's does no harm.
"""

import asyncio
import logging
import math
from collections.abc import Sequence

import xxhash
from redis import RedisCluster
from redis.exceptions import ResponseError

from batchwell_server.cache.connection import Client, Connection

log = logging.getLogger(__name__)

# What a dead or frozen holder costs those who wait for it.
LEASE_SECONDS = 1.5

_LEASE_MILLISECONDS = int(LEASE_SECONDS * 1000)
_FORMAT = b"bwell\0\0\1"
_HEADER_BYTES = len(_FORMAT) + 8
_LARGEST_VALUE = 32 << 20
# Redis holds the answers to a pipeline in its own memory until they are read.
_PIPELINED = 32


class RedisStore:
    def __init__(self, url: str) -> None:
        self._connection = Connection(url)
        self._refusing = False

    def __str__(self) -> str:
        return str(self._connection)

    async def get(self, key: str) -> memoryview | None:
        return await self._connection.call(
            lambda client, name: _unwrap(name, client.get(name)), _value_name(key)
        )

    async def get_each(self, keys: Sequence[str]) -> list[memoryview | None]:
        """In pipelines, but not in a cluster, where only a single command tells which node is away."""
        names = list(map(_value_name, keys))

        def read(client: Client, _: str) -> list[memoryview | None]:
            found: list[memoryview | None] = []
            while len(found) < len(names) and not isinstance(client, RedisCluster):
                some, pipeline = names[len(found) : len(found) + _PIPELINED], client.pipeline(False)
                for name in some:
                    pipeline.get(name)
                found += map(_unwrap, some, pipeline.execute(raise_on_error=False))
            return found

        pipelined = await self._connection.call(read, names[0]) if names else None
        return pipelined or await asyncio.gather(*map(self.get, keys))

    async def put(self, key: str, value: bytes, ttl: float | None) -> None:
        milliseconds = None if ttl is None else max(math.ceil(ttl * 1000), 1)

        def put(client: Client, name: str) -> bool | ResponseError | None:
            # A value near `maxmemory` would evict every other.
            limits = [limit // 4 for limit in self._connection.limits if limit]
            if len(value) > min([_LARGEST_VALUE, *limits]):
                return None
            try:
                # The client sends a view as it is, and would copy bytes into its command.
                return bool(client.set(name, memoryview(_header(name, value) + value), px=milliseconds))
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

    async def lease(self, key: str) -> bool:
        """False only while another holds the lease: where Redis can't tell, everyone computes."""

        def is_held(client: Client, name: str) -> bool:
            if client.set(name, b"", nx=True, px=_LEASE_MILLISECONDS):
                return False
            left = client.pttl(name)
            # -2 is a lease that has just ended. A key that would last longer than a lease isn't one.
            return isinstance(left, int) and left != -1 and left <= _LEASE_MILLISECONDS

        return not await self._connection.call(is_held, _lease_name(key))

    async def keep_renewing(self, key: str) -> None:
        """Until it is cancelled."""
        while True:
            await asyncio.sleep(LEASE_SECONDS / 4)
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


def _unwrap(name: str, stored: object) -> memoryview | None:
    if not isinstance(stored, bytes):
        return None
    value = memoryview(stored)[_HEADER_BYTES:]
    return value if stored.startswith(_header(name, value)) else None


def _header(name: str, value: bytes | memoryview) -> bytes:
    return _FORMAT + xxhash.xxh3_64_digest(value, seed=xxhash.xxh3_64_intdigest(name.encode()))


def _value_name(key: str) -> str:
    return f"batchwell:{key}"


def _lease_name(key: str) -> str:
    return f"batchwell:lease:{key}"
