"""What a job costs the server and the trainer. Each function gives (what, figure) pairs."""

import os
import signal
import statistics
import time
from collections.abc import Iterator
from itertools import count, islice, pairwise, zip_longest
from typing import Any

import grpc

from batchwell import BatchDataset
from batchwell._connect.releases import with_order
from batchwell._describe.spec import to_spec
from batchwell.v1.service_pb2 import StreamBatchesRequest
from benchmarks.cluster import count_tokens, cpu_seconds, new_redis, new_server, peak_memory, started
from benchmarks.corpora import CHATS, TEXT, Corpora
from tests.support.servers import Server

Figures = Iterator[tuple[str, str]]

_STEP_SECONDS = 0.02
_STREAMS = 512


def start_up(corpora: Corpora, rounds: int) -> Figures:
    listening, first_batch = [], []
    for _ in range(rounds):
        with new_redis() as redis:
            start = time.perf_counter()
            with new_server(redis) as server:
                listening.append(time.perf_counter() - start)
                next(iter(BatchDataset(server.address, data=corpora.text, **TEXT)))
                first_batch.append(time.perf_counter() - start)
    yield "from the server's start until it listens", f"{statistics.median(listening):.2f} s"
    yield "from the server's start until the first batch of text", f"{statistics.median(first_batch):.2f} s"


def sizes(corpora: Corpora, rounds: int) -> Figures:
    for name, path, spec in (("text", corpora.text, TEXT), ("chats", corpora.chats, CHATS)):
        with started(corpora, spec) as server:
            tokens = count_tokens(BatchDataset(server.address, data=path, **spec))
            redis = server.redis.client
            batches, chunks = (
                sum(map(redis.memory_usage, redis.scan_iter(f"*{layer}:*"))) for layer in ("run", "chunk")
            )
            wire = server.metric("batchwell_served_bytes_total")
            yield (
                f"{name}: bytes a token on the wire, of batches in Redis, of chunks in Redis",
                ", ".join(f"{size / tokens:.2f}" for size in (wire, batches, chunks)),
            )


def ranks(corpora: Corpora, rounds: int) -> Figures:
    for name, path, spec, repeats in (
        ("text", corpora.text, TEXT, rounds),
        ("chats", corpora.chats, CHATS, rounds),
        ("1 GB of text", corpora.repeated(corpora.text, 10**9), TEXT, 1),
    ):
        with new_redis("4gb") as redis, started(corpora, spec, redis) as server:
            seeds = count()
            measured = [
                [
                    cost
                    for size in (1, 64)
                    for cost in _epoch_costs(server, spec | {"data": path, "seed": next(seeds)}, size)
                ]
                for _ in range(repeats)
            ]
        cold, cached, cold_64, cached_64 = (
            statistics.median(costs) * 1e9 for costs in zip(*measured, strict=True)
        )
        for state, one, many in (("cold", cold, cold_64), ("from cached tokens", cached, cached_64)):
            yield (
                f"{name}, {state}: server CPU for a million tokens on 1 rank, on 64",
                f"{one:.0f} ms, {many:.0f} ms ({many / one:.2f}x)",
            )


def waiting(corpora: Corpora, rounds: int) -> Figures:
    several_windows = corpora.repeated(corpora.text, 60_000_000)
    for name, path, spec in (
        ("60 MB of text", several_windows, TEXT),
        ("chats", corpora.chats, CHATS),
        ("packed chats", corpora.chats, CHATS | {"layout": "pack"}),
    ):
        with started(corpora, spec) as server:
            dataset = BatchDataset(server.address, data=path, **spec)
            steps = []
            for epoch in range(3):
                dataset.set_epoch(epoch)
                for _ in dataset:
                    start = time.perf_counter()
                    time.sleep(_STEP_SECONDS)
                    steps.append((start, time.perf_counter()))
        waits = [start - stop for (_, stop), (start, _) in pairwise(steps)]
        yield (
            f"{name}, cold, three epochs of 20 ms steps: time spent waiting, longest wait",
            f"{sum(waits) / (steps[-1][1] - steps[0][0]):.2%}, {max(waits) * 1e3:.0f} ms",
        )


def failover(corpora: Corpora, rounds: int) -> Figures:
    spec = TEXT | {"data": corpora.text, "repeat": True}
    for fault, number in (("killed", signal.SIGKILL), ("frozen", signal.SIGSTOP)):
        with started(corpora, TEXT) as one, started(corpora, TEXT, one.redis) as other:
            batches = iter(BatchDataset([one.address, other.address], **spec))
            list(islice(batches, 100))
            serving = max(one, other, key=lambda server: server.metric("batchwell_open_streams"))
            os.kill(serving.process.pid, number)
            arrivals = [time.perf_counter(), *(time.perf_counter() for _ in islice(batches, 3000))]
            batches.close()
            serving.process.kill()
        longest = max(later - earlier for earlier, later in pairwise(arrivals))
        yield f"a {fault} replica: longest wait of a trainer that never pauses", f"{longest:.2f} s"


def streams(corpora: Corpora, rounds: int) -> Figures:
    spec = TEXT | {"data": corpora.repeated(corpora.text, 200_000_000), "repeat": True}
    for name, world_size in (("the ranks of one job", _STREAMS), ("jobs of one rank on the same data", 1)):
        with started(corpora, TEXT) as server, peak_memory(server) as peak:
            channels = [open_channel(server.address) for _ in range(_STREAMS)]
            calls = [open_messages(c, spec, rank % world_size, world_size) for rank, c in enumerate(channels)]
            for _ in range(5):
                for call in calls:
                    next(call)
            cpu_seconds(server)
            for channel in channels:
                channel.close()
        yield f"{_STREAMS} streams, {name}: peak memory of the server", f"{peak[0] / 1e9:.2f} GB"


def _epoch_costs(server: Server, spec: dict[str, Any], world_size: int) -> list[float]:
    """CPU seconds a token, for a first epoch with Redis empty, and for a second."""
    server.redis.client.flushall()
    channels = [open_channel(server.address) for _ in range(world_size)]
    served, marks = server.metric("batchwell_served_tokens_total"), [cpu_seconds(server)]
    for epoch in range(2):
        calls = [
            open_messages(channel, spec, rank, world_size, epoch) for rank, channel in enumerate(channels)
        ]
        for _ in zip_longest(*calls):
            pass
        marks.append(cpu_seconds(server))
    tokens = (server.metric("batchwell_served_tokens_total") - served) / 2
    return [(after - before) / tokens for before, after in pairwise(marks)]


def open_channel(address: str) -> grpc.Channel:
    """A connection of its own, as each rank has."""
    options = [("grpc.use_local_subchannel_pool", 1), ("grpc.max_receive_message_length", -1)]
    return grpc.insecure_channel(address, options)


def open_messages(
    channel: grpc.Channel, spec: dict[str, Any], rank: int, world_size: int, epoch: int = 0
) -> Iterator[bytes]:
    """A rank's messages as bytes, since one machine can't expand those of so many."""
    request = StreamBatchesRequest(
        spec=with_order(to_spec(spec)), rank=rank, world_size=world_size, epoch=epoch
    )
    return channel.unary_stream("/batchwell.v1.BatchService/StreamBatches")(request.SerializeToString())
