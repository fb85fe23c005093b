"""What it costs to spread a job over replicas, to mix many sources, and to keep tokens in a small Redis."""

import time
from collections.abc import Sequence
from contextlib import ExitStack
from itertools import count, islice, zip_longest
from statistics import median
from typing import Any

from batchwell import BatchDataset
from benchmarks.cluster import count_tokens, cpu_seconds, new_redis, new_server, peak_memory, started
from benchmarks.corpora import CHATS, TEXT, Corpora
from benchmarks.costs import Figures, open_channel, open_messages
from benchmarks.shards import Shards
from tests.support.redis import Redis
from tests.support.servers import Server

_RANKS, _REPLICAS = 8, (1, 2, 4, 8)
_SOURCES = 256
_READS = ("get", "hmget")


def replicas(corpora: Corpora, rounds: int) -> Figures:
    """With tokens cached. The numbers of replicas take turns, each time with a new seed."""
    for name, path, spec in (
        ("text", corpora.repeated(corpora.text, 600_000_000), TEXT),
        ("packed chats", corpora.repeated(corpora.chats, 400_000_000), CHATS | {"layout": "pack"}),
    ):
        spec, seeds = spec | {"data": path}, count(1)
        with new_redis("4gb") as redis, ExitStack() as stack:
            servers = [stack.enter_context(started(corpora, spec, redis)) for _ in range(max(_REPLICAS))]
            BatchDataset(servers[0].address, **spec).count()
            measured = [
                {many: _epoch(servers[:many], redis, spec | {"seed": next(seeds)}) for many in _REPLICAS}
                for _ in range(rounds)
            ]
        for what, unit in _UNITS.items():
            cells = []
            for many in _REPLICAS:
                ratios = [turn[many][what] / turn[1][what] for turn in measured]
                spread = f" ({median(ratios):.2f}x, {min(ratios):.2f} to {max(ratios):.2f})" * (many > 1)
                cells.append(f"{median(turn[many][what] for turn in measured):.3g}{spread} on {many}")
            yield f"{name}, {_RANKS} ranks: {what} for a million tokens, in {unit}", "; ".join(cells)


_UNITS = {
    "CPU of the replicas": "ms",
    "CPU of Redis": "ms",
    "read from Redis": "MB",
    "reads from Redis": "commands",
}


def _epoch(servers: Sequence[Server], redis: Redis, spec: dict[str, Any]) -> dict[str, float]:
    def counted() -> dict[str, float]:
        info, calls = redis.client.info(), redis.client.info("commandstats")
        return {
            "tokens": sum(server.metric("batchwell_served_tokens_total") for server in servers) / 1e6,
            "CPU of Redis": 1e3 * (info["used_cpu_sys"] + info["used_cpu_user"]),
            "read from Redis": info["total_net_output_bytes"] / 1e6,
            "reads from Redis": sum(calls.get(f"cmdstat_{one}", {"calls": 0})["calls"] for one in _READS),
        }

    for name in redis.client.scan_iter("batchwell:run:*", 1000):
        redis.client.delete(name)  # So that each epoch has room to store its own.
    # Reading the metrics takes CPU too, so that comes first and last.
    before, seconds = counted(), sum(map(cpu_seconds, servers))
    channels = [open_channel(servers[rank % len(servers)].address) for rank in range(_RANKS)]
    for _ in zip_longest(
        *(open_messages(channel, spec, rank, _RANKS) for rank, channel in enumerate(channels))
    ):
        pass
    spent = {"CPU of the replicas": 1e3 * (sum(map(cpu_seconds, servers)) - seconds)}
    spent |= {what: total - before[what] for what, total in counted().items()}
    return {what: spent[what] / spent["tokens"] for what in _UNITS}


def mixture(corpora: Corpora, rounds: int) -> Figures:
    """Each source is 40 MB in four zstd shards, with a weight of its own."""
    folder = Shards(corpora.text, corpora.scratch, 10_000_000, domains=(16,)).folder("zstd")
    shards, sources = sorted(folder.iterdir()), {}
    for number in range(_SOURCES):
        (own := corpora.scratch / "mixture" / str(number)).mkdir(parents=True, exist_ok=True)
        for shard in shards[number % 4 :: 4]:
            if not (own / shard.name).exists():
                (own / shard.name).hardlink_to(shard)
        sources[f"source {number}"] = {"data": own, "weight": 1 / (number + 7)}
    spec = TEXT | {"mixture": sources, "repeat": True, "batch_size": 64}
    for memory in (256, 1024):
        with new_redis() as redis, new_server(redis, "--memory", memory) as server:
            BatchDataset(server.address, data=corpora.warm_up(), **TEXT).count()
            with peak_memory(server, workers=False) as front, peak_memory(server) as peak:
                start, batches = time.perf_counter(), iter(BatchDataset(server.address, **spec))
                next(batches)
                first = time.perf_counter() - start
                tokens = count_tokens(islice(batches, 3000))
                rate = tokens / (time.perf_counter() - start - first)
                batches.close()
        yield (
            f"{_SOURCES} sources, --memory {memory}: peak of the front end, with workers; first batch, speed",
            f"{front[0] >> 20} MiB, {peak[0] >> 20} MiB; {first:.1f} s, {rate / 1e6:.1f} M tokens/s",
        )


def small_redis(corpora: Corpora, rounds: int) -> Figures:
    path = corpora.repeated(corpora.text, 200_000_000)
    with new_redis("150mb") as redis, started(corpora, TEXT, redis) as server:
        dataset, tokenized = BatchDataset(server.address, data=path, **TEXT), []
        for epoch in range(3):
            dataset.set_epoch(epoch)
            tokens = count_tokens(dataset)
            tokenized.append(server.metric("batchwell_tokenized_tokens_total"))
    yield (
        f"{2 * tokens / 1e6:.0f} MB of tokens in a Redis of 150 MB: share that later epochs tokenized again",
        f"{(tokenized[-1] - tokenized[0]) / 2 / tokens:.1%}",
    )
