"""Builds several packets concurrently, within a memory limit, and yields them in order."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Coroutine
from contextlib import aclosing
from typing import Any, TypeVar

from batchwell_server.jobs.concurrency import abandon

Result = TypeVar("Result")
# The size of the result in bytes, and the function that computes the result.
Work = tuple[int, Callable[[], Coroutine[Any, Any, Result]]]


async def work_ahead(
    works: AsyncGenerator[Work[Result]], most: int, most_bytes: int
) -> AsyncGenerator[Result]:
    """Run the work concurrently, and yield the results in order.

    More work starts while the results not yet taken number fewer than `most`, and total less than
    `most_bytes`. An error is raised in its turn, after the results before it.
    """
    started: asyncio.Queue[tuple[int, asyncio.Task[Result]] | None] = asyncio.Queue()
    sizes: list[int] = []
    taken = asyncio.Event()

    async def start_each() -> None:
        try:
            async with aclosing(works):
                async for size, make in works:
                    sizes.append(size)
                    started.put_nowait((size, asyncio.create_task(make())))
                    while len(sizes) >= most or sum(sizes) >= most_bytes:
                        taken.clear()
                        await taken.wait()
        finally:
            started.put_nowait(None)

    starter = asyncio.create_task(start_each())
    try:
        while entry := await started.get():
            result = await entry[1]
            sizes.remove(entry[0])
            taken.set()
            yield result
        await starter
    finally:
        abandon(starter)
        while not started.empty():
            if entry := started.get_nowait():
                abandon(entry[1])
