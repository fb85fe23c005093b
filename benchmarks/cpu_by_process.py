"""Where the CPU time of a pass over text goes: to the workers, the front end, Redis or the client."""

import time
from collections import defaultdict

import numpy as np
import psutil

from batchwell import BatchDataset
from benchmarks.cluster import count_tokens, cpu_seconds, processes, started
from benchmarks.corpora import TEXT, Corpora
from benchmarks.costs import Figures
from tests.support.servers import Server

_COPIES = 6
# The epochs that each kind of pass reads. The kernel counts CPU time in steps of 10 ms, so quick ones repeat.
_PASSES = {"cold": [0], "new epoch": [1, 2, 3, 4], "warm": [4] * 12}


def cpu_by_process(corpora: Corpora, rounds: int) -> Figures:
    path = corpora.repeated(corpora.text, _COPIES * corpora.text.stat().st_size)
    costs = defaultdict(list)
    for _ in range(rounds):
        with started(corpora, TEXT) as server:
            dataset = BatchDataset(server.address, data=path, **TEXT)
            for kind, epochs in _PASSES.items():
                before, misses, tokens = _seconds_so_far(server), _misses(server), 0
                for epoch in epochs:
                    dataset.set_epoch(epoch)
                    tokens += count_tokens(dataset)
                costs[kind].append((_seconds_so_far(server) - before) * 1e9 / tokens)
                assert kind != "warm" or _misses(server) == misses, (
                    "Redis is too small: pass a shorter --text"
                )
    for kind, milliseconds in costs.items():
        yield (
            f"text, {kind}: ms of CPU for a million tokens in the workers, the front end, Redis, the client",
            ", ".join(f"{one:z.1f}" for one in np.median(milliseconds, axis=0)),
        )


def _misses(server: Server) -> float:
    return server.metric("batchwell_cache_requests_total", layer="runs", result="miss")


def _seconds_so_far(server: Server) -> np.ndarray:
    whole_server = cpu_seconds(server)
    front_end, redis = (
        sum(process.cpu_times()[:2])
        for process in (processes(server)[0], psutil.Process(server.redis.process.pid))
    )
    return np.array([whole_server - front_end, front_end, redis, time.process_time()])
