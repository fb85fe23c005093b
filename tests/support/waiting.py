"""Wait for something that is bound to happen, and fail if it doesn't."""

import asyncio
import functools
import inspect
import time


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"still false after {seconds} s"
        time.sleep(0.02)


async def eventually(condition, seconds=30):
    async with asyncio.timeout(seconds):
        while not (await result if inspect.isawaitable(result := condition()) else result):
            await asyncio.sleep(0.02)


def asynchronous(test):
    """Run an `async def` test in an event loop of its own."""

    @functools.wraps(test)
    def run(*args, **kwargs):
        asyncio.run(asyncio.wait_for(test(*args, **kwargs), 90))

    return run
