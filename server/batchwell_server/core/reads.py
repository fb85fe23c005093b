"""Tell a worker that its call waits for a file, so that another job can use the processor meanwhile."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Protocol


class Abandoned(BaseException):
    """Nobody wants the call's answer any more.

    It is a `BaseException`, so that no `except Exception` mistakes it for a broken file.
    """


class ReadWatcher(Protocol):
    abandoned: bool

    def begin_read(self, name: str, remote: bool) -> None: ...

    def end_read(self) -> None: ...


# Set only in the thread that runs a worker's call.
watcher: ContextVar[ReadWatcher | None] = ContextVar("watcher", default=None)


@contextmanager
def reading(name: str, *, remote: bool) -> Iterator[None]:
    """Wrap a read. Other calls of this process may run meanwhile, so state shared with them needs a lock."""
    if (call := watcher.get()) is None:
        yield
        return
    stop_if_abandoned()
    call.begin_read(name, remote)
    try:
        yield
    finally:
        call.end_read()


def stop_if_abandoned() -> None:
    if (call := watcher.get()) and call.abandoned:
        raise Abandoned
