"""Real servers on loopback, and what they cost."""

import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import psutil

from batchwell import Batch, BatchDataset
from batchwell_server.service.settings import usable_cores
from benchmarks.corpora import Corpora
from tests.support.redis import Redis
from tests.support.servers import Server


def new_redis(size: str = "1gb") -> Redis:
    return Redis("--maxmemory", size, "--maxmemory-policy", "allkeys-lru")


def new_server(redis: Redis, *flags: object) -> Server:
    return Server("--redis", redis.url, "--workers", usable_cores(), *flags, data_root="/")


@contextmanager
def started(
    corpora: Corpora, spec: dict[str, Any], redis: Redis | None = None, flags: tuple[object, ...] = ()
) -> Iterator[Server]:
    """A new server with an empty Redis, whose workers have loaded the tokenizer and seen none of the text."""
    with new_redis() as own, new_server(redis or own, *flags) as server:
        server.redis = redis or own
        for _ in range(2):
            server.redis.client.flushall()
            BatchDataset(server.address, **spec | {"data": corpora.warm_up()}).count()
        server.redis.client.flushall()
        yield server


def count_tokens(batches: Iterable[Batch]) -> int:
    return sum(batch.info.tokens for batch in batches)


def processes(server: Server) -> list[psutil.Process]:
    front = psutil.Process(server.process.pid)
    return [front, *front.children(recursive=True)]


def cpu_seconds(server: Server) -> float:
    """Of the front end and its workers, once they have finished building ahead."""
    total = -1.0
    while (now := sum(sum(process.cpu_times()[:2]) for process in processes(server))) - total > 0.015:
        total = now
        time.sleep(0.2)
    return now


@contextmanager
def peak_memory(server: Server, workers: bool = True) -> Iterator[list[int]]:
    """Its one entry is the most resident bytes that the front end and its workers had together."""
    peak, done = [0], threading.Event()

    def watch() -> None:
        while not done.wait(0.1):
            with suppress(psutil.NoSuchProcess):
                peak[0] = max(peak[0], sum(process.memory_info().rss for process in watched))

    watched = processes(server)[: None if workers else 1]
    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield peak
    finally:
        done.set()
        watcher.join()
