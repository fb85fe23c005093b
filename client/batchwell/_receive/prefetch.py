"""Working ahead of the trainer, in a thread."""

import os
import queue
import sys
import threading
from collections.abc import Callable, Generator
from contextlib import closing
from typing import Any, TypeVar

from batchwell.errors import BatchwellError

Item = TypeVar("Item")

_END = object()
_JOIN_SECONDS = 1


def prefetch(
    items: Generator[Item, None, None], *, limit: int, size: Callable[[Item], int], cancel: Callable[[], None]
) -> Generator[Item, None, None]:
    """The same items and errors, made while those that wait have a total size under `limit`.

    Closing or dropping the result ends the thread. `cancel` must wake `items` if that is blocked.
    """
    made: queue.SimpleQueue[Any] = queue.SimpleQueue()
    taken: queue.SimpleQueue[int | None] = queue.SimpleQueue()  # Safe to use from the garbage collector.
    # Items that have been used. Freeing their tensors takes a moment, so the thread does it.
    used: list[Item] = []

    def work() -> None:
        waiting = 0
        try:
            with closing(items):
                for item in items:
                    waiting += size(item)
                    made.put(item)
                    del item
                    while waiting >= limit or not taken.empty():
                        if (freed := taken.get()) is None:
                            return
                        waiting -= freed
                        used.clear()
            made.put(_END)
            while taken.get() is not None:
                used.clear()
        except BaseException as error:
            made.put(error)

    process = os.getpid()
    thread = threading.Thread(target=work, name="batchwell-prefetch", daemon=True)
    thread.start()
    try:
        while (item := made.get()) is not _END:
            if isinstance(item, BaseException):
                raise item
            taken.put(size(item))
            yield item
            used[:] = [item]
            if os.getpid() != process:
                raise BatchwellError("An iterator can't cross a fork. Call iter(dataset) in the new process.")
    finally:
        if has_threads_of(process):
            taken.put(None)
            cancel()
            if thread is not threading.current_thread():
                thread.join(_JOIN_SECONDS)


def has_threads_of(process: int) -> bool:
    """False after a fork and as Python exits. Cleaning up would then wait for threads that are gone."""
    return os.getpid() == process and not sys.is_finalizing()
