"""One worker process, as the server sees it."""

import asyncio
import os
import signal
import socket
import sys
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field

import psutil

from batchwell_server.workers import process
from batchwell_server.workers.process import LENGTH
from batchwell_server.workers.queue import Call

# Room for whole answers, so that a worker goes on to its next call while the server is busy.
_BUFFER_BYTES = 4 << 20


@dataclass(eq=False)
class Worker:
    child: asyncio.subprocess.Process
    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter
    # Sent and not yet answered. The first one is running.
    calls: deque[Call] = field(default_factory=deque)
    # How long that one has run and the one before it ran, as the pool's watch counts it.
    seconds: float = 0
    last_seconds: float = 0
    answers: int = 0
    # Why the pool killed it, as the end of a sentence.
    verdict: str | None = None

    @classmethod
    async def start(cls, name: str) -> "Worker":
        """`name` only shows in the list of processes."""
        ours, theirs = socket.socketpair()
        with theirs:
            for end in (ours, theirs):
                with suppress(OSError):
                    end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _BUFFER_BYTES)
            reader, writer = await asyncio.open_unix_connection(sock=ours, limit=_BUFFER_BYTES)
            try:
                child = await asyncio.create_subprocess_exec(
                    *(sys.executable, "-P", "-m", process.__name__, str(theirs.fileno()), name),
                    stdin=asyncio.subprocess.DEVNULL,
                    pass_fds=[theirs.fileno()],
                    env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
                    start_new_session=True,
                )
            except BaseException:
                writer.close()
                raise
        return cls(child, reader, writer)

    def send(self, call: Call) -> None:
        self.calls.append(call)
        if not self.writer.is_closing():
            self.writer.write(LENGTH.pack(len(call.message)) + call.message)

    async def receive(self) -> tuple[Call, bytes] | None:
        """The running call and its answer. None when the process has ended."""
        try:
            answer = await self.reader.readexactly(*LENGTH.unpack(await self.reader.readexactly(LENGTH.size)))
        except (asyncio.IncompleteReadError, ConnectionError):
            return None
        if self.verdict:
            return None
        self.last_seconds, self.seconds = self.seconds if self.answers else 0, 0
        self.answers += 1
        return self.calls.popleft(), answer

    def memory_bytes(self) -> int:
        try:
            return int(psutil.Process(self.child.pid).memory_info().rss)
        except psutil.Error:
            return 0

    def kill(self, verdict: str | None = None) -> None:
        self.verdict = self.verdict or verdict
        self.writer.transport.abort()
        if self.child.returncode is None:
            # `child.kill` would reap a dead child, and hide its exit status from asyncio.
            with suppress(ProcessLookupError):
                os.kill(self.child.pid, signal.SIGKILL)
