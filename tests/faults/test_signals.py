"""The metrics, messages and checks of the table in docs/operations.md fire, on a real replica.

`test_faults.py` has those of lost replicas, `hangs.py` the slow ones, and `tests/cluster` those of networks.
"""

import itertools
import random
import re
import signal
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from batchwell import BatchDataset, UnavailableError
from batchwell._deliver import waiting
from batchwell_server.jobs import metrics
from tests.faults import faults
from tests.support import cli
from tests.support.data import GPT2, ROOT, write_jsonl
from tests.support.hosts import WebHost
from tests.support.redis import Redis
from tests.support.servers import Server
from tests.support.streams import narrow_channel, open_stream
from tests.support.waiting import wait_until

_numbers = itertools.count()


@pytest.fixture(scope="module")
def setup(tmp_path_factory):
    folder, store = tmp_path_factory.mktemp("data"), tmp_path_factory.mktemp("store")
    with (
        Redis() as redis,
        WebHost(folder) as web,
        Server(
            *("--redis", redis.url, "--store", store, "--workers", 1, "--data-root", web.url),
            data_root=folder,
        ) as server,
    ):
        yield (setup := SimpleNamespace(server=server, redis=redis, web=web, folder=folder, store=store))
        setup.server.check_log()


@pytest.fixture
def server(setup):
    return setup.server


@pytest.fixture
def new_job(setup):
    """A dataset over a file that the replica has not seen."""

    def make(remote=False, also=(), **spec):
        name = f"{next(_numbers)}.jsonl"
        write_jsonl(setup.folder / name, [{"text": f"Record {number} of {name}."} for number in range(20)])
        data = f"{setup.web.url}/{name}" if remote else name
        spec |= {
            "data": [data, *also],
            "tokenizer": GPT2,
            "task": "causal",
            "max_length": 16,
            "batch_size": 2,
        }
        return BatchDataset(setup.server.address, **spec)

    return make


def status(server):
    return cli.run("status", server=server.address)


def probe(server, path):
    try:
        return urllib.request.urlopen(server.metrics_url.replace("/metrics", path)).status
    except urllib.error.HTTPError as error:
        return error.code


def test_status_and_metrics_show_a_job_its_ranks_and_the_slowest(server, setup):
    assert "No job is streaming" in status(server).out
    write_jsonl(setup.folder / "ranks.jsonl", [{"text": f"Record {n} " * 100} for n in range(2000)])
    spec = {"tokenizer": GPT2, "task": "causal", "max_length": 4096, "batch_size": 8, "layout": "concat"}
    spec |= {"mixture": {"web": {"data": "ranks.jsonl", "weight": 1}}, "repeat": True}
    with narrow_channel(server.address) as channel:
        slow, fast = (open_stream(channel, spec, rank, world_size=3) for rank in (1, 0))
        next(slow)
        steps = sum(len(response.run.steps) for response in itertools.islice(fast, 10))
        shown = status(server)
        job = re.search(r"Job (\w{8}) \(causal; web; files 1\): 2 of 3 ranks connected", shown.out)[1]
        assert int(re.search(r"Sent up to step (\d+) by \S+ rank 0\n", shown.out)[1]) >= steps - 32
        assert shown.status == 0 and "Not connected: rank 2" in shown.out and "Slowest: rank 1," in shown.out
        assert server.metric("batchwell_job_streams", job_id=job) == 2
    assert server.metric("batchwell_job_served_tokens_total", job_id=job) >= steps * 8 * 4096
    assert server.metric("batchwell_source_tokenized_tokens_total", job_id=job, source="web") >= 400_000
    assert server.metric("batchwell_stream_wait_seconds_count") and server.metric(
        "batchwell_worker_call_seconds_sum"
    )
    [engine] = re.findall(r"with the engine '(\w+)'", server.log)
    assert server.metric("batchwell_tokenizer_loads_total", engine=engine) == 1
    wait_until(lambda: not server.metric("batchwell_open_streams"))


def test_a_frozen_worker_fails_readiness_and_is_named(server, new_job, monkeypatch, caplog):
    monkeypatch.setattr(waiting, "LATE_SECONDS", 5)
    list(new_job())
    [worker] = faults.chunk_workers(server)
    worker.send_signal(signal.SIGSTOP)
    with ThreadPoolExecutor() as threads:
        trainers = [threads.submit(list, new_job()) for _ in range(4)]
        try:
            wait_until(lambda: probe(server, "/readyz") == 503)
            assert probe(server, "/healthz") == 200 and cli.run("health", server=server.address).status == 1
            assert server.metric("batchwell_ready") == 0 and server.metric("batchwell_queued_calls") >= 1
            assert server.metric("batchwell_worker_stall_seconds") >= 5
            assert server.metric("batchwell_job_wait_seconds") >= 5
            shown, named = status(server), f"the chunk worker {worker.pid} makes no progress"
            assert shown.status == 1 and "NOT READY" in shown.out and named in shown.out
            wait_until(lambda: f"It is waiting for the workers: {named}" in caplog.text)
        finally:
            worker.kill()
        assert [len(trainer.result()) for trainer in trainers] == [10] * 4
    assert server.metric("batchwell_worker_replacements_total", reason="crashed") == 1
    wait_until(lambda: probe(server, "/readyz") == 200)


def test_a_slow_host_is_named_and_holds_up_no_other_job(server, setup, new_job, monkeypatch, caplog):
    monkeypatch.setattr(waiting, "LATE_SECONDS", 1)
    with ThreadPoolExecutor() as threads, setup.web.failing_reads("hang"):
        trainer = threads.submit(list, new_job(remote=True))
        wait_until(lambda: server.metric("batchwell_read_wait_seconds") >= 1)
        assert len(list(new_job())) == 10
        wait_until(lambda: re.search(r"It is waiting for a read of \S+\.jsonl", caplog.text))
        assert re.search(r"It has waited \d+ s for a read of \S+\.jsonl", status(server).out)
        assert probe(server, "/readyz") == 200
    assert len(trainer.result()) == 10


def test_a_failing_host_is_named(server, setup, new_job):
    with setup.web.failing_reads(500), pytest.raises(UnavailableError, match=r"could not read.*500"):
        list(new_job(remote=True, timeout=1))
    assert server.metric("batchwell_source_errors_total") == 1


def test_damage_in_redis_and_in_the_store_is_counted(server, setup, new_job):
    shared = write_jsonl(setup.folder / "shared.jsonl", [{"text": "In every job."}] * 2)
    list(new_job(also=[shared]))
    wait_until(lambda: list(setup.store.glob("*/??/*")))

    def is_counted(tier):
        with faults.values_damaged(setup, rng := random.Random(0)), faults.store_damaged(setup, rng):
            assert len(list(new_job(also=[shared]))) == 11
        return server.metric("batchwell_damaged_values_total", tier=tier)

    wait_until(lambda: is_counted("redis") and is_counted("store"))


def test_a_redis_that_is_full_read_only_or_dead_shows(server, setup, new_job):
    def is_seen(read, write):
        assert len(list(new_job())) == 10
        up = [server.metric("batchwell_cache_up", tier="redis", access=one) for one in ("read", "write")]
        return up == [read, write]

    with faults.redis_full(setup, None):
        wait_until(lambda: is_seen(read=1, write=0))
        assert "Redis stores nothing new" in status(server).out
    with Redis() as primary:
        setup.redis.client.replicaof("127.0.0.1", primary.port)
        wait_until(lambda: is_seen(read=0, write=0))
        assert "read only replica" in server.log
        setup.redis.client.replicaof("NO", "ONE")
    wait_until(lambda: is_seen(read=1, write=1))
    with faults.redis_killed(setup, None):
        wait_until(lambda: is_seen(read=0, write=0))
        shown = status(server)
        assert shown.status == 0 and "Redis is away" in shown.out


def test_a_store_that_cannot_be_written_shows(server, setup, new_job):
    setup.store.rename(setup.store.with_name("gone"))
    setup.store.touch()
    wait_until(
        lambda: list(new_job()) and not server.metric("batchwell_cache_up", tier="store", access="write")
    )
    assert "the store stores nothing new" in status(server).out


def test_the_manual_the_alerts_and_the_dashboard_name_the_metrics_that_there_are(server):
    def names(text):
        return {re.sub("_(bucket|sum)$", "", name) for name in re.findall(r"\bbatchwell_[a-z_]+\b", text)}

    scraped = urllib.request.urlopen(server.metrics_url).read().decode()
    served = names(" ".join(re.findall(r"^# TYPE (\S+)(?<!_created) ", scraped, re.MULTILINE)))
    assert names((ROOT / "docs/operations.md").read_text()) - {"batchwell_server"} == served
    for path in (ROOT / "deploy/monitoring").iterdir():
        assert names(path.read_text()) <= served


def test_labels_are_bounded():
    counters = metrics.JobCounters()
    for job, source in itertools.product(range(100), range(50)):
        counters.add("source_errors", f"{job:08}", 1, source=f"source{source}")
    [errors] = [family for family in counters.families() if family.name == "batchwell_source_errors"]
    assert {sample.labels["job_id"] for sample in errors.samples} == {f"{job:08}" for job in range(36, 100)}
    assert len(errors.samples) == 64 * 33 and sum(sample.value for sample in errors.samples) == 64 * 50
