"""Replicas, their Redis and a corpus: something for faults to strike."""

import random
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from tests.support.data import GPT2
from tests.support.redis import Redis
from tests.support.servers import Server
from tests.support.sources import save

# Small windows, so that a fault finds work left to do.
SPEC = {
    "data": "corpus",
    "tokenizer": GPT2,
    "task": "causal",
    "layout": "pack",
    "max_length": 512,
    "batch_size": 8,
    "shuffle_window": 1 << 19,
}


def write_corpus(folder, megabytes):
    """Made-up words, of about one token for two bytes: half in a plain file, and half in zstd shards."""
    rng = random.Random(0)
    words = ["".join(rng.choices("abcdefghijklmnopqrstuvwxyz", k=rng.randint(2, 8))) for _ in range(2000)]
    records = [{"text": " ".join(rng.choices(words, k=rng.randint(1, 330)))} for _ in range(megabytes * 1000)]
    save(folder / SPEC["data"] / "plain.jsonl", records[::2])
    for number in range(5):
        save(folder / SPEC["data"] / f"{number}.jsonl.zst", records[1::2][number::5])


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
