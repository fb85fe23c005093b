"""Each fault in mid-stream, with real processes. `soak.py` mixes them at random."""

import os
import random
import threading

import pytest

from tests.faults import faults
from tests.faults.cluster import SPEC, cluster_of, write_corpus
from tests.faults.trainers import Trainers, calm_run
from tests.support.waiting import wait_until

RANKS = 2


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    write_corpus(folder := tmp_path_factory.mktemp("corpus"), megabytes=4)
    return folder


@pytest.fixture(scope="module")
def calm(corpus):
    return calm_run(corpus, RANKS)


@pytest.fixture(scope="module")
def cluster(corpus):
    with cluster_of(2, corpus, "--memory", 4) as cluster:
        yield cluster


@pytest.fixture
def cold(cluster, corpus):
    make_cold(cluster, corpus)


def make_cold(cluster, corpus):
    """A new modification time changes the cache's keys, and no batch."""
    wait_until(
        lambda: all(one.log.count(" is away") <= one.log.count(" is back") for one in cluster.replicas)
    )
    for path in (corpus / SPEC["data"]).iterdir():
        os.utime(path)
    cluster.redis.client.flushall()


def run_through(fault, cluster):
    """The digests of an epoch that the fault strikes after its first batch, and what the fault yields."""
    with Trainers(cluster.addresses, RANKS) as trainers:
        trainers.run(1)
        assert cluster.metric("batchwell_open_streams") >= RANKS
        # Workers get calls only while ranks ask for batches.
        if fault in (faults.workers_killed, faults.lease_holder_dead):
            threading.Timer(0.1, trainers.allow).start()
        with fault(cluster, random.Random(0)) as yielded:
            digests = trainers.run()
    for replica in cluster.replicas:
        replica.check_log()
    return digests, yielded


@pytest.mark.parametrize(
    ("fault", "trace"),
    [
        (faults.workers_killed, "died (signal 9), and is replaced"),
        (faults.redis_killed, "is away"),
        (faults.redis_frozen, "is away"),
        (faults.redis_full, "stores nothing new"),
    ],
)
def test_a_fault_behind_the_replicas_changes_no_byte(calm, cluster, cold, fault, trace):
    before = [replica.log.count(trace) for replica in cluster.replicas]
    assert run_through(fault, cluster)[0] == calm
    assert all(replica.log.count(trace) > old for replica, old in zip(cluster.replicas, before, strict=True))


def test_a_warm_cache_that_is_damaged_or_flushed_changes_no_byte(calm, cluster, cold):
    with Trainers(cluster.addresses, RANKS) as trainers:
        assert trainers.run() == calm
    for fault in (faults.values_damaged, faults.redis_flushed):
        before = cluster.metric("batchwell_tokenized_tokens_total")
        assert run_through(fault, cluster)[0] == calm
        assert cluster.metric("batchwell_tokenized_tokens_total") > before


@pytest.mark.parametrize(
    "fault",
    [faults.replica_frozen, faults.replica_killed, faults.replica_restarted, faults.all_replicas_down],
)
def test_a_lost_replica_changes_no_byte(calm, cluster, cold, fault, caplog):
    assert run_through(fault, cluster)[0] == calm
    assert "Going on from the same position" in caplog.text


def test_a_dead_lease_holder_changes_no_byte(calm, cluster, corpus):
    # The other replica may take all the leases first, and then the fault is tried again.
    for _ in range(4):
        make_cold(cluster, corpus)
        digests, orphaned_leases = run_through(faults.lease_holder_dead, cluster)
        assert digests == calm
        if orphaned_leases:
            break
    assert orphaned_leases
