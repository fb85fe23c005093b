"""Many ranks, many replicas, and clients that are slow, gone or greedy."""

import itertools
import subprocess
import sys
import time

import grpc
import numpy as np
import psutil
import pytest

from batchwell import BatchDataset, DataError, UnavailableError
from tests.faults.cluster import SPEC, cluster_of, write_corpus
from tests.faults.trainers import Trainers
from tests.support.data import BERT, write_jsonl
from tests.support.servers import Server
from tests.support.streams import narrow_channel, open_stream
from tests.support.waiting import wait_until

ENDLESS = SPEC | {"repeat": True}


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    write_corpus(folder := tmp_path_factory.mktemp("corpus"), megabytes=16)
    return folder


@pytest.fixture(scope="module")
def started(corpus):
    write_jsonl(corpus / "small.jsonl", [{"text": "word " * number} for number in range(1, 41)])
    with Server("--max-streams", 512, "--workers", 1, data_root=corpus) as replica:
        yield replica
        replica.check_log()


@pytest.fixture
def replica(started):
    wait_until(lambda: started.metric("batchwell_open_streams") == 0)
    return started


def settled(replica, name):
    """The metric, once it has stopped growing."""
    values = [None]

    def is_still():
        time.sleep(0.5)
        values.append(replica.metric(name))
        return values[-1] == values[-2]

    wait_until(is_still, 60)
    return values[-1]


def test_the_metrics_count_what_a_job_got(replica):
    names = ["tokenized_tokens_total", "served_tokens_total", "served_padding_total"]
    counters = [(name, {}) for name in names] + [
        ("errors_total", {"status": "FAILED_PRECONDITION"}),
        ("cache_requests_total", {"layer": "chunks", "result": "miss"}),
        ("cache_requests_total", {"layer": "runs", "result": "miss"}),
        ("cache_requests_total", {"layer": "runs", "result": "hit"}),
    ]
    before = [replica.metric(f"batchwell_{name}", **labels) for name, labels in counters]
    dataset = BatchDataset(replica.address, **SPEC | {"data": "small.jsonl", "layout": "pad"})
    masks = [batch["attention_mask"] for _ in range(2) for batch in dataset]
    with pytest.raises(DataError):
        list(BatchDataset(replica.address, **SPEC | {"data": "missing.jsonl"}))
    after = [replica.metric(f"batchwell_{name}", **labels) for name, labels in counters]
    tokens, pads = (sum(int((mask == value).sum()) for mask in masks) for value in (1, 0))
    *counts, misses, hits = (new - old for old, new in zip(before, after, strict=True))
    assert counts == [tokens / 2, tokens, pads, 1, 1]
    assert misses == hits > 0
    for stage in ("list", "read", "tokenize", "window", "batch"):
        assert replica.metric("batchwell_stage_seconds_total", stage=stage) > 0


def test_512_streams_all_advance_and_one_more_is_refused(replica):
    spec = ENDLESS | {"batch_size": 1, "max_length": 256, "shuffle_window": 2 << 20}
    with narrow_channel(replica.address) as channel:
        streams = [open_stream(channel, spec, rank, 512) for rank in range(512)]
        assert all(next(stream).HasField("resolution") for stream in streams)
        assert replica.metric("batchwell_open_streams") == 512
        with pytest.raises(UnavailableError, match=r"512 open streams.*--max-streams"):
            next(iter(BatchDataset(replica.address, timeout=0, **spec)))
        step = 0
        for _ in range(3):
            [numbers] = {tuple(one.number for one in next(stream).run.steps) for stream in streams}
            assert numbers[0] == step
            step += len(numbers)
        streams[0].cancel()
        assert next(iter(BatchDataset(replica.address, **spec))).info.step == 0


def test_a_client_that_stops_reading_is_sent_only_a_few_packets_and_can_go_on(replica):
    before = replica.metric("batchwell_served_bytes_total")
    with narrow_channel(replica.address) as channel:
        stream = open_stream(channel, ENDLESS)
        _, first = next(stream), next(stream)
        sent = settled(replica, "batchwell_served_bytes_total") - before
        messages = [first, *itertools.islice(stream, 9)]
        assert sent <= sum(one.ByteSize() for one in messages[:4])
        numbers = [step.number for one in messages for step in one.run.steps]
        assert numbers == [*range(len(numbers))]


def test_a_killed_client_frees_its_stream(replica):
    program = f"""
from tests.support.streams import *
stream = open_stream(channel := narrow_channel("{replica.address}"), {ENDLESS})
input()
"""
    with subprocess.Popen([sys.executable, "-c", program], stdin=subprocess.PIPE) as client:
        wait_until(lambda: replica.metric("batchwell_open_streams") == 1)
        client.kill()
    wait_until(lambda: replica.metric("batchwell_open_streams") == 0)


def test_a_small_job_passes_a_large_one_whose_work_ends_when_its_client_leaves(replica):
    # With a slow tokenizer, and the whole corpus in the first window.
    large = SPEC | {"tokenizer": BERT, "task": "mlm", "shuffle_window": 64 << 20}
    before = settled(replica, "batchwell_tokenized_tokens_total")
    with narrow_channel(replica.address) as channel:
        streams = [open_stream(channel, large, rank, 8) for rank in range(8)]
        wait_until(lambda: replica.metric("batchwell_tokenized_tokens_total") > before, 90)
        assert list(BatchDataset(replica.address, **large | {"data": "small.jsonl"}))
        assert all(stream.is_active() for stream in streams)
    # The corpus has more than 7 million.
    assert settled(replica, "batchwell_tokenized_tokens_total") - before < 3_500_000


@pytest.fixture(scope="module")
def cluster(corpus):
    with cluster_of(3, corpus) as cluster:
        for address in cluster.addresses:
            assert BatchDataset(address, **SPEC).vocab_size  # Or the first to load its tokenizer does it all.
        yield cluster


def run_on(cluster, replicas=3, cold=False, **spec):
    """The digests of eight ranks, and what each replica has tokenized and built for them."""

    def totals():
        windows = {"name": "batchwell_cache_requests_total", "layer": "windows", "result": "miss"}
        names = [
            {"name": "batchwell_tokenized_tokens_total"},
            windows,
            {"name": "batchwell_served_tokens_total"},
        ]
        return np.array([[replica.metric(**name) for replica in cluster.replicas] for name in names])

    before = totals()
    if cold:  # Only now, or a replica that still builds ahead for the last job could tokenize uncounted.
        cluster.redis.client.flushall()
    with Trainers(cluster.addresses[:replicas], 8, **spec) as trainers:
        digests = trainers.run()
    tokenized, built, served = totals() - before
    return digests, tokenized / served.sum(), built


@pytest.mark.parametrize("order", ["streaming", "global"])
def test_three_cold_replicas_share_the_tokenizing_and_do_it_about_once(cluster, order):
    # The work takes under a second, and a busy machine may keep a replica waiting for that long.
    for seed in range(10, 22):
        _, shares, _ = run_on(cluster, cold=True, shuffle_window=4 << 20, order=order, seed=seed)
        assert 0.99 <= sum(shares) <= 1.15
        if min(shares) > 0:
            break
    assert min(shares) > 0


def test_replicas_build_each_window_once_and_fetch_only_their_own_rows(cluster):
    client, spec = cluster.redis.client, {"shuffle_window": 2 << 20, "seed": 1}
    client.flushall()
    BatchDataset(cluster.addresses[0], **SPEC | spec).count()

    def reading(replicas):
        for name in client.scan_iter("batchwell:run:*"):
            client.delete(name)
        before = client.info()["total_net_output_bytes"]
        digests, tokenized, built = run_on(cluster, replicas, **spec)
        assert not tokenized.any()
        return digests, built.sum(), client.info()["total_net_output_bytes"] - before

    spread, built, read = reading(replicas=3)
    tokens = sum(map(client.strlen, client.scan_iter("batchwell:chunk:*")))
    # The 16 MB are eight windows. Before them comes one that measures, and two are built for the next epoch.
    assert 9 <= built <= 13
    # The chunks of those, and then two thirds of the rows. With each replica on its own it would be 3.5.
    assert 1.4 < read / tokens < 2.4
    assert reading(replicas=1)[0] == spread


def test_a_replica_that_is_told_to_stop_ends_its_streams_and_its_workers(cluster):
    replica = cluster.replicas[0]
    workers = psutil.Process(replica.process.pid).children()
    with narrow_channel(replica.address) as one, narrow_channel(replica.address) as other:
        reading, stalled = open_stream(one, ENDLESS), open_stream(other, ENDLESS)
        next(reading), next(stalled)
        replica.process.terminate()
        with pytest.raises(grpc.RpcError, match="The server is stopping") as ending:
            list(reading)
        assert ending.value.code() == grpc.StatusCode.UNAVAILABLE
        assert replica.process.wait(30) == 0
    assert workers and not any(worker.is_running() for worker in workers)
    replica.check_log()
