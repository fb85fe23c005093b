"""Replicas, their Redis and a corpus: something for faults to strike."""

import random
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from tests.support.data import GPT2, write_jsonl
from tests.support.redis import Redis
from tests.support.servers import Server

# Small windows, so that a fault finds work left to do.
SPEC = {
    "data": "corpus.jsonl",
    "tokenizer": GPT2,
    "task": "causal",
    "layout": "pack",
    "max_length": 512,
    "batch_size": 8,
    "shuffle_window": 1 << 19,
}


def write_corpus(folder, megabytes):
    """Made-up words, of about one token for two bytes."""
    rng = random.Random(0)
    words = ["".join(rng.choices("abcdefghijklmnopqrstuvwxyz", k=rng.randint(2, 8))) for _ in range(2000)]
    texts = (" ".join(rng.choices(words, k=rng.randint(1, 330))) for _ in range(megabytes * 1000))
    write_jsonl(folder / SPEC["data"], ({"text": text} for text in texts))


@dataclass
class Cluster:
    redis: Redis
    replicas: list[Server]

    @property
    def addresses(self):
        return [replica.address for replica in self.replicas]

    def metric(self, name, **labels):
        return sum(replica.metric(name, **labels) for replica in self.replicas)

    def busiest(self):
        return max(self.replicas, key=lambda replica: replica.metric("batchwell_open_streams"))


@contextmanager
def cluster_of(size, folder, *flags):
    with ExitStack() as stack:
        redis = stack.enter_context(Redis())
        servers = [
            Server("--redis", redis.url, "--workers", 1, *flags, data_root=folder) for _ in range(size)
        ]
        yield Cluster(redis, [stack.enter_context(server) for server in servers])
