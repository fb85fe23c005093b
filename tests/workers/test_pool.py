import asyncio
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

from batchwell.errors import DataError
from batchwell_server.workers.child import Program
from batchwell_server.workers.pool import WorkerError, WorkerPool
from tests.support import chores
from tests.support.waiting import asynchronous, eventually, wait_until


def workers(size=1, preload="os", timeout=60):
    return WorkerPool(size, Program("test", preload), timeout=timeout, memory_bytes=200 << 20)


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@asynchronous
async def test_each_call_gets_its_own_result_whatever_its_size():
    values = [os.urandom(size) for size in [0, 1, 130_000, 9_000_000] * 4]
    async with workers(2, preload="tests.support.chores:mark") as pool:
        assert await asyncio.gather(*(pool.run(bytes, value, job="a") for value in values)) == values
        assert await pool.run(os.getenv, "PRELOADED", job="a") == "yes"
        pids = pool.pids
    assert len(pids) == 2 and all(map(is_gone, pids))


@asynchronous
async def test_calls_of_one_affinity_share_a_worker():
    async with workers(2) as pool:
        homes = [
            set(await asyncio.gather(*(pool.run(os.getpid, job="a", affinity=name) for _ in range(9))))
            for name in range(8)
        ]
        assert all(len(home) == 1 for home in homes)
        assert set.union(*homes) == set(pool.pids)


@asynchronous
async def test_a_broadcast_reaches_every_worker():
    async with workers(2) as pool:
        pool.broadcast(chores.mark, job="a")
        marks = (pool.run(os.getenv, "PRELOADED", job="a", affinity=name) for name in range(8))
        assert await asyncio.gather(*marks) == ["yes"] * 8


@asynchronous
async def test_a_small_job_takes_turns_with_a_large_one_that_came_first():
    jobs = ["large"] * 50 + ["small"] * 3
    async with workers() as pool:
        times = await asyncio.gather(*(pool.run(time.monotonic_ns, job=job) for job in jobs))
    assert [job for _, job in sorted(zip(times, jobs, strict=True))][:6] == ["large", "small"] * 3


@asynchronous
async def test_errors_keep_their_type_and_unexpected_ones_their_traceback():
    async with workers() as pool:
        with pytest.raises(DataError, match=r"^line 3$"):
            await pool.run(chores.fail, "data", job="a")
        with pytest.raises(KeyError, match=r"chores\.py.* in fail"):
            await pool.run(chores.fail, "key", job="a")
        with pytest.raises(RuntimeError, match="PickyError: 1 and 2"):
            await pool.run(chores.fail, "picky", job="a")


@asynchronous
async def test_a_call_survives_a_crash_and_the_pool_a_killed_worker(tmp_path):
    async with workers() as pool:
        assert await pool.run(chores.crash_once, tmp_path / "crashed", job="a") == "mended"
        [pid] = pool.pids
        os.kill(pid, signal.SIGKILL)
        assert await pool.run(os.getpid, job="a") != pid


@pytest.mark.parametrize(
    ("call", "timeout", "cause"),
    [
        ((time.sleep, 999), 1, "hung for more than 1 s"),
        ((chores.grow,), 60, "outgrew its 200 MiB of memory"),
        ((chores.crash,), 60, r"died \(exit status 3\)"),
    ],
)
@asynchronous
async def test_a_bad_call_fails_alone_and_says_why(call, timeout, cause):
    async with workers(timeout=timeout) as pool:
        bad = asyncio.create_task(pool.run(*call, job="a"))
        others = asyncio.gather(*(pool.run(abs, -number, job="a") for number in range(4)))
        with pytest.raises(WorkerError, match=cause):
            await bad
        assert await others == [0, 1, 2, 3]


@asynchronous
async def test_calls_fail_when_no_worker_can_start():
    async with workers(preload="tests.support.chores:crash") as pool:
        with pytest.raises(WorkerError, match="died"):
            await pool.run(abs, -1, job="a")


@asynchronous
async def test_a_slow_call_holds_up_no_other_while_a_second_worker_runs(tmp_path):
    async with workers(2) as pool:
        await asyncio.gather(*(pool.run(os.getpid, job="a", affinity=name) for name in range(8)))
        slow = asyncio.create_task(pool.run(chores.hold, tmp_path / "held", job="a"))
        assert await asyncio.gather(*(pool.run(abs, -number, job="b") for number in range(9))) == [*range(9)]
        assert not slow.done()


@asynchronous
async def test_calls_that_are_all_slow_all_end():
    async with workers(2) as pool, asyncio.timeout(120):
        calls = (pool.run(time.sleep, 0.6, job="a") for _ in range(8))
        assert await asyncio.gather(*calls) == [None] * 8


@asynchronous
async def test_a_cancelled_call_is_not_started_and_a_running_one_gives_no_other_its_answer(tmp_path):
    held, unwanted = tmp_path / "held", tmp_path / "unwanted"
    async with workers() as pool:
        calls = [(chores.hold, held), (abs, -1), (unwanted.touch,)]
        tasks = [asyncio.create_task(pool.run(*call, job="a")) for call in calls]
        await eventually(held.exists)
        for task in tasks:
            task.cancel()
        held.unlink()
        assert await pool.run(abs, -7, job="a") == 7
    assert not unwanted.exists()


@asynchronous
async def test_a_busy_server_blames_no_worker():
    async with workers(timeout=0.5) as pool:
        pid = await pool.run(os.getpid, job="a")
        call = asyncio.create_task(pool.run(time.sleep, 0.05, job="a"))
        await asyncio.sleep(0)
        time.sleep(1)
        await call
        assert pool.pids == [pid]


PARENT = """
import asyncio, sys
from batchwell_server.workers.child import Program
from batchwell_server.workers.pool import WorkerPool
from tests.support import chores

async def main():
    async with WorkerPool(1, Program("test", "os"), timeout=60, memory_bytes=1 << 30) as pool:
        await pool.run(chores.hold, sys.argv[1], job="a")

asyncio.run(main())
"""


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere a worker first finishes its call")
def test_a_busy_worker_dies_with_a_killed_parent(tmp_path, pytestconfig):
    held = tmp_path / "held"
    with subprocess.Popen([sys.executable, "-c", PARENT, held], cwd=pytestconfig.rootpath) as parent:
        wait_until(held.exists)
        [worker] = psutil.Process(parent.pid).children()
        parent.kill()
    wait_until(lambda: is_gone(worker.pid))


@asynchronous
async def test_a_worker_ignores_sigint():
    async with workers() as pool:
        pid = await pool.run(os.getpid, job="a")
        os.kill(pid, signal.SIGINT)
        assert await pool.run(os.getpid, job="a") == pid
