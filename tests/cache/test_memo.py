import asyncio

import pytest

from batchwell_server.cache.memo import Memo
from tests.support.waiting import asynchronous


class Computation:
    def __init__(self):
        self.starts = 0
        self.started, self.finish, self.ended = asyncio.Event(), asyncio.Event(), asyncio.Event()

    async def __call__(self):
        self.starts += 1
        self.started.set()
        try:
            await self.finish.wait()
        finally:
            self.ended.set()
        return "value"


def giving(value):
    return lambda: asyncio.sleep(0, value)


@pytest.mark.parametrize(("capacity", "later"), [(0, "again"), (10, "value")])
@asynchronous
async def test_callers_share_one_computation_and_capacity_zero_keeps_nothing(capacity, later):
    memo, compute = Memo(capacity, len), Computation()
    compute.finish.set()
    assert await asyncio.gather(*(memo.get("key", compute) for _ in range(5))) == ["value"] * 5
    assert compute.starts == 1
    assert await memo.get("key", giving("again")) == later


@asynchronous
async def test_the_least_recently_used_goes_first_and_the_newest_always_stays():
    memo = Memo(6, len)
    for key in ["aaa", "bbb", "aaa", "ccc"]:
        await memo.get(key, giving(key))
    assert [key in memo for key in ["aaa", "bbb", "ccc"]] == [True, False, True]
    await memo.get("heavy", giving("x" * 99))
    assert [key in memo for key in ["aaa", "ccc", "heavy"]] == [False, False, True]


@asynchronous
async def test_cancelling_the_first_caller_leaves_the_second_its_value():
    memo, compute = Memo(10, len), Computation()
    first, second = (asyncio.create_task(memo.get("key", compute)) for _ in range(2))
    await compute.started.wait()
    first.cancel()
    await asyncio.wait([first])
    compute.finish.set()
    assert (await second, compute.starts) == ("value", 1)


@asynchronous
async def test_a_computation_that_nobody_waits_for_is_cancelled_and_can_start_again():
    memo, compute = Memo(10, len), Computation()
    caller = asyncio.create_task(memo.get("key", compute))
    await compute.started.wait()
    caller.cancel()
    await asyncio.sleep(0)
    assert await memo.get("key", giving("fresh")) == "fresh"
    await compute.ended.wait()


@asynchronous
async def test_a_failure_reaches_every_caller_and_is_forgotten():
    async def fail():
        raise KeyError("broken")

    memo = Memo(10, len)
    results = await asyncio.gather(memo.get("key", fail), memo.get("key", fail), return_exceptions=True)
    assert [type(result) for result in results] == [KeyError, KeyError]
    assert await memo.get("key", giving("mended")) == "mended"
