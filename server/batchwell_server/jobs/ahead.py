"""Work on several packets at once, within a bound in bytes, and give them in their order."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Coroutine
from contextlib import aclosing
from typing import Any, TypeVar

from batchwell_server.jobs.concurrency import abandon

Result = TypeVar("Result")
# The bytes that its result will take, and what makes that.
Work = tuple[int, Callable[[], Coroutine[Any, Any, Result]]]


async def work_ahead(
    works: AsyncGenerator[Work[Result]], most: int, most_bytes: int
) -> AsyncGenerator[Result]:
    """Work starts while fewer than `most` results, of fewer than `most_bytes`, are yet to be taken.

    An error comes in its turn, after the results before it.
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
