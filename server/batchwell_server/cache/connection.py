"""A connection to a Redis or a Redis Cluster that may become unavailable at any moment.

Commands run on a few threads, with the blocking client. That client copies a large value less often than the
asyncio one, and its timeouts measure Redis alone: neither a busy event loop nor a long queue looks like an
outage. After a failure, no commands are sent until a background thread finds that Redis answers again.
"""

import asyncio
import logging
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar
from urllib.parse import urlsplit

from redis import ConnectionPool, Redis, RedisCluster
from redis.backoff import NoBackoff
from redis.exceptions import ClusterDownError, ReadOnlyError, ResponseError
from redis.retry import Retry

from batchwell.errors import SpecError
from batchwell_server.cache.executor import BatchingExecutor

log = logging.getLogger(__name__)

Client = Redis | RedisCluster
Result = TypeVar("Result")

_THREADS = 8
_CALLS_PER_HAND_OVER = 32
_PROBE_SECONDS = 0.5
# The URL's query overrides these.
_OPTIONS: dict[str, Any] = {
    "socket_timeout": 1,
    "socket_connect_timeout": 1,
    "socket_read_size": 1 << 20,
    "protocol": 2,
}


class RedisConnection:
    def __init__(self, url: str) -> None:
        self._url = url
        self._address = _checked_address(url)
        # From the latest reading: each primary's `maxmemory` (0 for no limit), and the share of its limit
        # that the fullest primary uses.
        self.limits: list[int] = []
        self.fullness = 0.0
        self._client: Client | None = None
        self._failure: tuple[str, Exception] | None = None
        self._tried, self._down, self._closed = threading.Event(), threading.Event(), threading.Event()
        self._threads = BatchingExecutor("redis", threads=_THREADS, size=_CALLS_PER_HAND_OVER)
        threading.Thread(target=self._keep_connected, name="redis-probe", daemon=True).start()

    def __str__(self) -> str:
        return f"Redis at {self._address}"

    async def call(self, command: Callable[[Client, str], Result], name: str) -> Result | None:
        """Run a command on the key `name`. Return None if Redis is unavailable or refuses the command."""
        if self._down.is_set():
            return None
        result: Result | None = await self._threads.run(self._call, command, name)
        return result

    @property
    def is_up(self) -> bool:
        return not self._down.is_set()

    def read_limits(self, client: Client) -> list[int]:
        with suppress(ResponseError):  # An ACL may forbid INFO.
            nodes: list[Any] = [client]
            if isinstance(client, RedisCluster):
                nodes = [client.get_redis_connection(node) for node in client.get_primaries()]
            memories = [node.info("memory") for node in nodes]
            self.limits = [memory.get("maxmemory", 0) for memory in memories]
            shares = (one["used_memory"] / one["maxmemory"] for one in memories if one.get("maxmemory"))
            self.fullness = max(shares, default=0)
        return self.limits

    async def close(self) -> None:
        self._closed.set()
        self._down.set()
        self._tried.set()
        await asyncio.to_thread(self._threads.close)

    def _call(self, command: Callable[[Client, str], Result], name: str) -> Result | None:
        self._tried.wait()
        if self._down.is_set() or self._client is None:
            return None
        try:
            return command(self._client, name)
        except Exception as error:  # The client's errors have no common base.
            if not _is_refusal(error):
                self._failure = name, error
                self._down.set()
            return None

    def _keep_connected(self) -> None:
        try:
            self._connect("batchwell:")
        except Exception as error:
            self._failure = "batchwell:", error
            self._down.set()
        self._tried.set()
        while self._down.wait() and self._failure and not self._closed.is_set():
            name, cause = self._failure
            log.warning("%s is away, so batches are computed without it: %s", self, cause)
            while not self._closed.wait(_PROBE_SECONDS):
                with suppress(Exception):
                    self._connect(name)
                    self._down.clear()
                    log.info("%s is back", self)
                    break
            if self._closed.is_set():
                break
        if self._client:
            self._client.close()

    def _connect(self, name: str) -> None:
        """Raise unless the node that holds `name` answers."""
        if isinstance(self._client, RedisCluster):
            # The existing client knows the other nodes, in case the one in the URL is gone for good.
            with suppress(Exception):
                return self._probe(self._client, name)
        client: Client = Redis.from_url(self._url, retry=Retry(NoBackoff(), 0), **_OPTIONS)
        try:
            if _is_cluster(client):
                client.close()
                client = RedisCluster.from_url(self._url, retry=Retry(NoBackoff(), 0), **_OPTIONS)
            self._probe(client, name)
        except Exception:
            client.close()
            raise
        old, self._client = self._client, client
        if old:
            old.close()

    def _probe(self, client: Client, name: str) -> None:
        client.pttl(name)
        try:
            if not isinstance(client, RedisCluster):  # A cluster sends writes on to the new primary.
                client.delete("batchwell:probe")
        except ResponseError as error:
            if not _is_refusal(error):
                raise
        self.read_limits(client)


def _is_refusal(error: Exception) -> bool:
    """Whether Redis is healthy and only refused this command, as for a wrong key type or a write when full.

    READONLY doesn't count, because it comes from a former primary. A new connection resolves the host name
    again, and finds the new primary.
    """
    return isinstance(error, ResponseError) and not isinstance(error, ClusterDownError | ReadOnlyError)


def _is_cluster(client: Client) -> bool:
    try:
        client.execute_command("CLUSTER", "SLOTS")
    except ResponseError:
        return False
    return True


def _checked_address(url: str) -> str:
    """Check the URL, and return it without user, password and query.

    Errors never quote the URL, because any part of it may be a misplaced password.
    """
    try:
        parts = urlsplit(url)
        pool = ConnectionPool.from_url(url)
        pool.make_connection()
        valid = "@" not in parts.path + parts.query + parts.fragment and bool(
            parts.hostname or parts.scheme == "unix"
        )
    except Exception:
        valid = False
    if not valid:
        raise SpecError(
            "The Redis URL can't be read. Write redis://[USER:PASSWORD@]HOST[:PORT], or for TLS "
            "rediss://...?ssl_ca_certs=FILE, and percent-encode any of @ / ? # in the password."
        )
    for option in ("ssl_ca_certs", "ssl_certfile", "ssl_keyfile"):
        if (path := pool.connection_kwargs.get(option)) and not os.path.isfile(path):
            raise SpecError(
                f"The Redis URL's {option} is {path}, which is no file. Give the path of a PEM file."
            )
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"
