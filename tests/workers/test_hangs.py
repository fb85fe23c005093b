"""Workers that freeze, wait for a file, or work for nobody."""

import asyncio
import os
import signal
import time
from types import SimpleNamespace
from unittest.mock import MagicMock

import psutil
import pytest

from batchwell.errors import UnavailableError
from batchwell_server.service.condition import Condition
from batchwell_server.workers import pool as pools
from batchwell_server.workers.child import Program
from batchwell_server.workers.worker import Worker
from tests.support import chores
from tests.support.waiting import asynchronous, eventually


def one_worker(timeout=60, **more):
    program = Program("test", "tests.support.chores")
    return pools.WorkerPool(1, program, timeout=timeout, memory_bytes=200 << 20, **more)


@pytest.mark.parametrize("while_reading", [False, True])
@asynchronous
async def test_a_frozen_worker_is_replaced_and_its_call_is_answered(tmp_path, monkeypatch, while_reading):
    monkeypatch.setattr(pools, "STALLED_SECONDS", 0.5)
    held = tmp_path / "held"
    async with one_worker(frozen_seconds=2) as pool:
        pid = await pool.run(os.getpid, job="a")
        call = asyncio.create_task(
            pool.run(chores.read_while if while_reading else chores.hold, held, job="a")
        )
        await eventually(held.exists)
        os.kill(pid, signal.SIGSTOP)
        await eventually(lambda: pool.is_stalled and pool.is_stuck and pool.frozen_pids == [pid])
        held.unlink()
        await eventually(held.exists)
        held.unlink()
        await call
        assert pool.replacements == {"frozen": 1} and not pool.is_stalled and not pool.is_stuck


@asynchronous
async def test_a_call_that_has_a_reason_to_sleep_gets_more_time_at_each_try():
    async with one_worker(frozen_seconds=0.7) as pool:
        assert await pool.run(time.sleep, 1.8, job="a") is None


@pytest.mark.parametrize(("cpu_share", "is_progress"), [(0.001, False), (0.02, True)])
@asynchronous
async def test_watching_a_call_never_adds_up_to_progress(monkeypatch, cpu_share, is_progress):
    """The first share is that of a worker whose call sleeps. The time is that of a call's last try."""
    worker, longest = Worker(SimpleNamespace(pid=os.getpid()), None, None), 0
    process = MagicMock(**{"cpu_times.side_effect": [(second * cpu_share, 0) for second in range(405)]})
    monkeypatch.setattr(psutil, "Process", lambda _: process)
    for _ in range(405):
        worker.measure(1)
        longest = max(longest, worker.stalled_seconds)
    assert longest < pools.STALLED_SECONDS if is_progress else longest == 405


@asynchronous
async def test_a_replica_stays_ready_while_its_loader_waits_for_the_hub(monkeypatch):
    monkeypatch.setattr(pools, "STALLED_SECONDS", 0.3)
    async with one_worker() as waiting:
        call = asyncio.create_task(waiting.run(time.sleep, 60, job="a"))
        await eventually(lambda: waiting.is_stuck)
        calls, idle = SimpleNamespace(draining=False), one_worker()
        assert Condition(calls, None, loader=waiting, workers=idle).is_ready
        assert not Condition(calls, None, loader=idle, workers=waiting).is_ready
        call.cancel()


@pytest.mark.parametrize("remote", [True, False])
@asynchronous
async def test_other_jobs_pass_a_call_that_waits_for_a_file_and_its_own_job_does_not(tmp_path, remote):
    held = tmp_path / "held"
    async with one_worker(frozen_seconds=1) as pool:
        pid = await pool.run(os.getpid, job="slow")
        reading = asyncio.create_task(pool.run(chores.read_while, held, remote, job="slow"))
        behind = asyncio.create_task(pool.run(time.monotonic, job="slow"))
        await eventually(held.exists)
        assert await asyncio.gather(*(pool.run(abs, -number, job="other") for number in range(9))) == [
            *range(9)
        ]
        await eventually(lambda: any(read.seconds > 1.5 for read in pool.open_reads("slow")))
        assert [read.file for read in pool.open_reads()] == ["slow.jsonl"] and not pool.is_stuck
        held.unlink()
        assert await reading < await behind
        assert pool.pids == [pid]


@asynchronous
async def test_a_read_that_never_ends_names_its_file_and_may_be_tried_elsewhere(tmp_path):
    async with one_worker(timeout=1) as pool:
        with pytest.raises(UnavailableError, match=r"slow\.jsonl could not be read"):
            await pool.run(chores.read_while, tmp_path / "held", job="a")


@pytest.mark.parametrize(
    ("chore", "replacements"), [(chores.read_for_ever, {}), (chores.spin, {"abandoned": 1})]
)
@asynchronous
async def test_a_call_that_nobody_waits_for_ends_at_its_next_read_or_with_its_worker(
    tmp_path, monkeypatch, chore, replacements
):
    monkeypatch.setattr(pools, "_STOP_ABANDONED_SECONDS", 0.1)
    monkeypatch.setattr(pools, "_KILL_ABANDONED_SECONDS", 0.3 if replacements else 30)
    async with one_worker() as pool:
        call = asyncio.create_task(pool.run(chore, tmp_path / "begun", job="a"))
        await eventually((tmp_path / "begun").exists)
        call.cancel()
        assert await pool.run(abs, -1, job="a") == 1
        assert pool.replacements == replacements
