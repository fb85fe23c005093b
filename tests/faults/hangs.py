"""What a frozen worker, a slow host and a killed trainer cost, against their limits: `make hang-test`."""

import itertools
import logging
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from batchwell import BatchDataset
from tests.faults.cluster import SPEC, cluster_of, write_corpus
from tests.faults.faults import chunk_workers
from tests.support.data import write_jsonl
from tests.support.hosts import WebHost
from tests.support.waiting import wait_until

TRANSFORMS = """
import pathlib, time

def endless(record):
    pathlib.Path(__file__).with_name("begun").touch()
    while True:
        pass

def costly(record):
    until = time.process_time() + 0.005
    while time.process_time() < until:
        pass
    return record
"""
_numbers = itertools.count()


def new_file(folder):
    name = f"{next(_numbers)}.jsonl"
    write_jsonl(folder / name, [{"text": f"Record {number} of {name}. " * 20} for number in range(200)])
    return name


def longest_wait(address, **keywords):
    """For one batch of an epoch."""
    times = [time.monotonic(), *(time.monotonic() for _ in BatchDataset(address, **SPEC | keywords))]
    return max(later - earlier for earlier, later in itertools.pairwise(times))


def frozen_worker(cluster):
    frozen, other = cluster.replicas
    [worker] = chunk_workers(frozen)
    # Resolved before, so that the call that hangs is one with a lease.
    assert BatchDataset(frozen.address, **SPEC).vocab_size
    worker.send_signal(signal.SIGSTOP)
    with ThreadPoolExecutor() as threads:
        own = threads.submit(longest_wait, frozen.address, rank=0, world_size=2)
        wait_until(lambda: cluster.redis.client.keys("batchwell:lease:*"))
        same_job = threads.submit(longest_wait, other.address, rank=1, world_size=2)
        same_data = threads.submit(longest_wait, other.address, seed=1)
    assert frozen.metric("batchwell_worker_replacements_total", reason="frozen") == 1
    yield "A frozen worker holds up a rank on its replica", own.result(), 40
    yield "A frozen worker holds up a rank on another replica", same_job.result(), 40
    yield "A frozen worker holds up another job there, with the same data", same_data.result(), 40


def slow_host(replica, folder, web):
    def first_batches():
        return [longest_wait(replica.address, data=new_file(folder)) for _ in range(5)]

    calm = statistics.median(first_batches())
    with ThreadPoolExecutor(10) as threads, web.failing_reads("hang"):
        before = len(web.requests)
        urls = [f"{web.url}/{new_file(folder)}" for _ in range(10)]
        slow = [threads.submit(longest_wait, replica.address, data=url) for url in urls]
        wait_until(lambda: len(web.requests) >= before + 2 * len(urls))
        delay = max(first_batches()) - calm
        assert not any(job.done() for job in slow)
    assert all(job.result() for job in slow)
    yield f"Ten jobs with a host that hangs delay another's first batch ({calm:.2f} s when calm)", delay, 1


def killed_trainer(replica, folder):
    def kill_when(has_begun, **keywords):
        program = f"import batchwell; list(batchwell.BatchDataset({replica.address!r}, **{SPEC | keywords}))"
        with subprocess.Popen([sys.executable, "-c", program]) as trainer:
            wait_until(has_begun, 120)
            trainer.kill()
        return time.monotonic()

    [worker] = chunk_workers(replica)
    tokens = replica.metric(name := "batchwell_tokenized_tokens_total")
    killed = busy = kill_when(lambda: replica.metric(name) > tokens, transform="costly", order="global")
    while time.monotonic() < busy + 5:
        try:
            if worker.cpu_percent(0.2) > 10:
                busy = time.monotonic()
        except psutil.NoSuchProcess:
            break
    yield "After a trainer is killed, a worker goes on tokenizing for it", busy - killed, 10

    wait_until(lambda: chunk_workers(replica))
    [worker] = chunk_workers(replica)
    killed = kill_when((folder / "begun").exists, transform="endless")
    wait_until(lambda: not worker.is_running(), 120)
    yield "After a trainer is killed, a call that never ends goes on", time.monotonic() - killed, 10
    wait_until(lambda: replica.metric("batchwell_worker_replacements_total", reason="abandoned"))


def measure(folder):
    write_corpus(folder, megabytes=8)
    (transforms := folder / "transforms.py").write_text(TRANSFORMS)
    with (
        WebHost(folder) as web,
        cluster_of(2, folder, "--data-root", web.url, "--transforms", transforms) as cluster,
    ):
        for replica in cluster.replicas:
            longest_wait(replica.address, data=new_file(folder))
        yield from frozen_worker(cluster)
        yield from slow_host(cluster.replicas[1], folder, web)
        yield from killed_trainer(cluster.replicas[1], folder)


if __name__ == "__main__":
    logging.getLogger("batchwell").setLevel(logging.ERROR)
    missed = False
    with tempfile.TemporaryDirectory(prefix="hangs-") as scratch:
        for what, seconds, limit in measure(Path(scratch)):
            print(f"{what}: {seconds:.2f} s (limit: {limit} s)", flush=True)
            missed |= seconds >= limit
    sys.exit(missed)
