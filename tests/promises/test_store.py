"""Tokens outlive Redis and every replica."""

from contextlib import contextmanager

import pytest

from batchwell import BatchDataset
from tests.support.data import GPT2
from tests.support.hosts import minio
from tests.support.jobs import content, ranks, sentences, trained_ids
from tests.support.redis import Redis
from tests.support.servers import Server
from tests.support.sources import save
from tests.support.store import entry_files

SPEC = {"data": "data", "tokenizer": GPT2, "task": "causal", "max_length": 64, "batch_size": 16}
SPEC |= {"shuffle_window": 32 << 10}


@contextmanager
def folder(tmp_path):
    yield tmp_path / "store"


@contextmanager
def bucket(tmp_path):
    with minio(tmp_path):
        yield "s3://corpus/tokens"


@pytest.mark.parametrize("place", [folder, bucket])
def test_after_redis_is_flushed_and_the_replica_restarted_nothing_is_tokenized(tmp_path, place):
    records = [{"text": text} for text in sentences(2000)]
    for number, suffix in enumerate(["jsonl", "jsonl.gz", "jsonl.zst", "parquet"]):
        save(tmp_path / f"data/{number}.{suffix}", records[number::4])
    with (
        place(tmp_path) as store,
        Redis() as redis,
        Server("--redis", redis.url, "--store", store, "--workers", 1, data_root=tmp_path) as replica,
    ):
        batches = list(BatchDataset(replica.address, **SPEC))
        assert replica.metric("batchwell_tokenized_tokens_total") >= sum(b.info.tokens for b in batches)
        replica.stop()
        redis.client.flushall()
        replica.start()

        # Deep inside the compressed shards, with no worker's call that could decompress them.
        [resumed] = ranks(replica.address, 1, batches[-20].info.state, **SPEC)
        assert list(map(content, resumed)) == list(map(content, batches[-19:]))
        assert list(map(content, BatchDataset(replica.address, **SPEC))) == list(map(content, batches))
        assert len(list(BatchDataset(replica.address, order="global", seed=1, **SPEC))) == len(batches)
        assert replica.metric("batchwell_cache_requests_total", layer="chunks", result="miss") == 0
        assert replica.metric("batchwell_tokenized_tokens_total") == 0
        if place is not folder:
            return

        for path in entry_files(store):
            path.write_bytes(path.read_bytes()[:-1] + b"?")
        redis.client.flushall()
        assert sorted(trained_ids(BatchDataset(replica.address, seed=2, **SPEC))) == sorted(
            trained_ids(batches)
        )
        assert "entries that are damaged" in replica.log and "Traceback" not in replica.log
