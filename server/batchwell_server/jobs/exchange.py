"""Passes windows through Redis, from the replica that built them to those that serve the other ranks."""

import asyncio
import time
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from batchwell_server.cache.lru import Lru
from batchwell_server.core.arrays import Ints
from batchwell_server.core.digests import digest
from batchwell_server.jobs.concurrency import Background
from batchwell_server.jobs.held import WindowKey
from batchwell_server.layouts.layout import Rows
from batchwell_server.windows.payload import Schema, dump_rows, load_rows

if TYPE_CHECKING:
    from batchwell_server.cache.redis import RedisCache

# The replica that built a window renews this time while it uses the window, unless the job has taken no rows
# for `_IDLE_SECONDS`.
TIME_TO_LIVE = 60
_IDLE_SECONDS = 900
_KEPT_JOBS = 4096


def index_name(key: WindowKey) -> str:
    return f"index:{digest(key)}"


def _rows_name(key: WindowKey) -> str:
    return f"rows:{digest(key)}"


class Exchange:
    def __init__(self, redis: "RedisCache") -> None:
        self._redis = redis
        # When each job last took rows.
        self._last_use: Lru[float] = Lru(_KEPT_JOBS)
        self._background = Background()

    def has_room(self, size: int = 0) -> bool:
        return self._redis.takes_table(size)

    def note_use(self, job_key: str) -> None:
        self._last_use.put(job_key, time.monotonic(), weight=1)

    async def publish(self, job_key: str, key: WindowKey, rows: Rows, is_in_use: Callable[[], bool]) -> bool:
        """Write the rows to Redis, and return whether that worked.

        Only after that may the caller write the index, under `index_name`.
        """
        if stored := await self._redis.put_table(_rows_name(key), dump_rows(rows), TIME_TO_LIVE):
            self._background.start(self._keep(job_key, key, is_in_use))
        return stored

    async def fetch(self, key: WindowKey, schema: Schema, rows: Ints) -> Callable[[], Rows] | None:
        """Fetch these rows, and return a function that decodes them. Return None if any is missing."""
        stored = await self._redis.get_from_table(_rows_name(key), rows.tolist())
        return partial(load_rows, stored, schema) if stored else None

    def withdraw(self, key: WindowKey) -> None:
        for name in (index_name(key), _rows_name(key)):
            self._background.start(self._redis.delete(name))

    def close(self) -> None:
        self._background.cancel()

    async def _keep(self, job_key: str, key: WindowKey, is_in_use: Callable[[], bool]) -> None:
        started = time.monotonic()
        while True:
            await asyncio.sleep(TIME_TO_LIVE / 3)
            idle = time.monotonic() - max(self._last_use.get(job_key) or 0, started)
            if not is_in_use() or idle > _IDLE_SECONDS:
                return
            for name in (index_name(key), _rows_name(key)):
                await self._redis.expire(name, TIME_TO_LIVE)
