"""Many ranks, many replicas, and clients that are slow, gone or greedy."""

import itertools
import subprocess
import sys
import time

import grpc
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
        assert "Traceback" not in replica.log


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


def test_a_client_that_stops_reading_is_sent_only_a_few_runs_and_can_go_on(replica):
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


def test_three_cold_replicas_tokenize_the_corpus_about_once_and_then_drain(corpus):
    with cluster_of(3, corpus) as cluster:
        for address in cluster.addresses:
            assert BatchDataset(address, **SPEC).vocab_size  # Or the first to load its tokenizer does it all.
        with Trainers(cluster.addresses, 8, shuffle_window=4 << 20) as trainers:
            trainers.run()
        tokens = cluster.metric("batchwell_served_tokens_total")
        shares = [one.metric("batchwell_tokenized_tokens_total") / tokens for one in cluster.replicas]
        assert 0.99 <= sum(shares) <= 1.15 and min(shares) > 0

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
        assert "Traceback" not in replica.log
