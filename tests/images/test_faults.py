"""The faults of `tests/faults`, in the midst of a stream of images."""

import os
import random
import threading

import pytest

from tests.faults import faults
from tests.faults.cluster import cluster_of
from tests.faults.trainers import Trainers, calm_run
from tests.support.images import TinyVlm, records, save_parquet
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow
RANKS = 2
SPEC = {"data": "chats.parquet", "tokenizer": "model", "task": "sft", "processor": True, "batch_size": 1}


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    folder = tmp_path_factory.mktemp("corpus")
    TinyVlm("qwen2_5_vl", folder / "model")
    save_parquet(folder / SPEC["data"], records([1, 0, 2, 0, 0] * 40), row_group_size=10)
    return folder


@pytest.fixture(scope="module")
def calm(corpus):
    return calm_run(corpus, RANKS, **SPEC)


@pytest.fixture(scope="module")
def cluster(corpus):
    with cluster_of(2, corpus) as cluster:
        yield cluster


@pytest.mark.parametrize(
    "fault",
    [
        faults.values_damaged,
        faults.redis_flushed,
        faults.redis_full,
        faults.redis_killed,
        faults.redis_frozen,
        faults.workers_killed,
        faults.replica_frozen,
        faults.replica_killed,
        faults.all_replicas_down,
    ],
)
def test_a_fault_changes_no_byte(fault, calm, cluster, corpus):
    wait_until(
        lambda: all(one.log.count(" is away") <= one.log.count(" is back") for one in cluster.replicas)
    )
    os.utime(corpus / SPEC["data"])
    cluster.redis.client.flushall()
    with Trainers(cluster.addresses, RANKS, **SPEC) as trainers:
        trainers.run(1)
        assert cluster.metric("batchwell_open_streams") >= RANKS
        if fault is faults.workers_killed:  # Workers get calls only while ranks ask for batches.
            threading.Timer(0.1, trainers.allow).start()
        with fault(cluster, random.Random(0)):
            assert trainers.run() == calm
    for replica in cluster.replicas:
        replica.check_log()
