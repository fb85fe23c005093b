"""The store: values that outlive Redis and every replica. It holds only what can be computed again."""

import asyncio
import importlib.util
import logging
import os
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TypeVar

from batchwell.errors import SpecError
from batchwell_server.sources.urls import scheme_of
from batchwell_server.store.backend import Backend, group_of
from batchwell_server.store.breaker import CircuitBreaker
from batchwell_server.store.folder import FolderBackend
from batchwell_server.store.framing import unwrap
from batchwell_server.store.health import Health
from batchwell_server.store.objects import LIBRARIES, ObjectBackend
from batchwell_server.store.writes import WriteQueue

log = logging.getLogger(__name__)

Result = TypeVar("Result")

# How long closing waits, in total, for the write queue and for a running eviction.
CLOSE_SECONDS = 3

# With at least this many keys of one group, it is faster to ask first whether the store has that group.
_LARGE_GROUP = 8


class Store:
    """Use it from one event loop. No method raises: a value that can't be read is a miss."""

    def __init__(self, backend: Backend, capacity: int) -> None:
        self.capacity = capacity
        self._backend = backend
        self._breaker = CircuitBreaker(backend)
        self._queue = WriteQueue(backend, self._breaker)
        self._damaged_values = 0

    def __str__(self) -> str:
        return str(self._backend)

    def health(self) -> Health:
        return Health(self._breaker.readable, self._breaker.writable, self._damaged_values)

    async def get_each(self, keys: Sequence[str]) -> list[memoryview | None]:
        found = {key: self._queue.get(key) for key in keys}
        wanted = [key for key, value in found.items() if value is None]
        large = [group for group, count in Counter(map(group_of, wanted)).items() if count >= _LARGE_GROUP]
        present = await self._read_each(self._backend.may_have_group, large)
        wanted = [key for key in wanted if present.get(group_of(key), True)]
        found |= await self._read_each(self._read, wanted)
        return [found[key] for key in keys]

    async def put(self, key: str, value: bytes | memoryview) -> None:
        """Queue the value for writing, waiting for room if needed. Once it is queued, `get_each` finds it."""
        await self._queue.put(key, bytes(value))

    def backfill(self, key: str, value: bytes | memoryview) -> None:
        """Write a missing value, or mark a stored one as recently used. Skipped if the queue is full."""
        self._queue.offer(key, value)

    async def flush(self) -> bool:
        """Wait for the queue, and return whether the store can be written right now."""
        await self._queue.drain()
        return await self._breaker.check()

    async def close(self) -> None:
        deadline = time.monotonic() + CLOSE_SECONDS
        with suppress(TimeoutError):
            await asyncio.wait_for(self._queue.drain(), CLOSE_SECONDS)
        await self._breaker.close(deadline - time.monotonic())
        self._queue.cancel()

    async def _read_each(self, read: Callable[[str], Result], names: list[str]) -> dict[str, Result]:
        """Names that could not be read because of a failure are left out of the result."""
        size = self._backend.batch_size
        batches = (names[start : start + size] for start in range(0, len(names), size))
        results: dict[str, Result] = {}

        async def read_batch(batch: list[str]) -> None:
            results.update(await self._breaker.read(lambda: {name: read(name) for name in batch}) or {})

        async def read_batches() -> None:
            for batch in batches:
                await read_batch(batch)

        # A few tasks share the batches, so that a small request need not wait behind all of a large one.
        if self._breaker.readable:
            await asyncio.gather(*(read_batches() for _ in names[::size][: self._backend.threads]))
        return results

    def _read(self, key: str) -> memoryview | None:
        stored = self._backend.read(key)
        value = unwrap(key, stored)
        is_damaged = stored is not None and value is None
        self._damaged_values += is_damaged
        if is_damaged and self._damaged_values == 1:
            log.warning(
                "The store at %s has entries that are damaged or of another format. "
                "They are computed again and replaced. If this recurs, check its disk.",
                self,
            )
        return value


def open_store(location: str, size_bytes: int | None, *, private: bool = False) -> Store:
    """Create a store without touching disk or network. Only its owner can access a `private` folder."""
    scheme = scheme_of(location)
    # No error quotes the location, as a URL may hold a password.
    if "::" in location and "://" in location:
        raise SpecError(
            "The store can't be a chained URL. Name a folder, s3://BUCKET/PATH or gs://BUCKET/PATH."
        )
    if not scheme:
        path = os.path.abspath(os.path.expanduser(location))
        return Store(FolderBackend(path, size_bytes, private), size_bytes or 0)
    if scheme not in LIBRARIES:
        raise SpecError(
            f"The store can't be at a {scheme}:// URL. Give a folder's path, s3://BUCKET/PATH or gs://BUCKET/PATH."
        )
    path = location.partition("://")[2].rstrip("/")
    if not path.partition("/")[0] or set(path) & set("@?#"):
        raise SpecError(
            f"Write the store's URL as {scheme}://BUCKET/PATH, with none of @ ? #. "
            "Credentials come from the server's environment, as they do for data."
        )
    if size_bytes:
        raise SpecError(
            "--store-size (BATCHWELL_STORE_SIZE) bounds only a folder. "
            "Leave it out, and let the bucket's lifecycle rules delete old objects."
        )
    if not importlib.util.find_spec(LIBRARIES[scheme]):
        raise SpecError(
            f"A store at {scheme}:// needs {LIBRARIES[scheme]}. Install batchwell with the extra [all]."
        )
    return Store(ObjectBackend(scheme, path), 0)
