"""Replicas, their Redis and a corpus: something for faults to strike."""

import random
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from tests.support.data import GPT2, reference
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


def _records(count):
    """Made-up words, of about one token for two bytes, and a thousand bytes per record."""
    rng = random.Random(0)
    words = ["".join(rng.choices("abcdefghijklmnopqrstuvwxyz", k=rng.randint(2, 8))) for _ in range(2000)]
    return [{"text": " ".join(rng.choices(words, k=rng.randint(1, 330)))} for _ in range(count)]


def write_corpus(folder, megabytes):
    """Half in a plain file, and half in zstd shards."""
    records = _records(megabytes * 1000)
    save(folder / SPEC["data"] / "plain.jsonl", records[::2])
    for number in range(5):
        save(folder / SPEC["data"] / f"{number}.jsonl.zst", records[1::2][number::5])


def write_jobs(folder):
    """Specs with their numbers of epochs, and the files that they name. An epoch has about 1,000 steps."""
    write_corpus(folder, megabytes=2)
    scored = [record | {"score": number % 5} for number, record in enumerate(_records(600))]
    save(folder / "scored.parquet", scored[:400])
    save(folder / "late.jsonl.gz", scored[400:])
    reference(GPT2).save_pretrained(folder / "tokenizer")
    small = {"tokenizer": "tokenizer", "max_length": 128, "batch_size": 2, "shuffle_window": 1 << 18}
    recipe = {
        "data": None,
        "mixture": {
            "web": {"data": SPEC["data"], "weight": 0.7},
            "scored": {"data": "scored.parquet", "where": "score >= 2", "weight": 0.3},
            "late": {"data": "late.jsonl.gz", "columns": {"text": "# {{ score }}\n{{ text }}"}, "weight": 0},
        },
        "weight_by": "tokens",
        "repeat": True,
        "max_tokens": 2_000_000,
        "stages": [
            {"after_tokens": 900_000, "ramp_tokens": 300_000, "weights": {"web": 2, "scored": 1, "late": 1}}
        ],
    }
    variants = [({"order": "streaming"}, 2), ({"order": "global", "layout": "concat"}, 2), (recipe, 1)]
    return [(SPEC | small | variant, epochs) for variant, epochs in variants]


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
