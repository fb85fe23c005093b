"""One worker process, as the server sees it."""

import asyncio
import subprocess
from collections import deque
from dataclasses import dataclass

import psutil

from batchwell_server.workers.child import BUFFER_BYTES, Child
from batchwell_server.workers.process import LENGTH
from batchwell_server.workers.queue import Call

_EXIT_POLL_SECONDS = 0.005


@dataclass(eq=False)
class Worker:
    process: subprocess.Popen[bytes]
    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter
    # Sent and not yet answered. The first one is running.
    calls: deque[Call]
    # How long that one has run and the one before it ran, as the pool's watch counts it.
    seconds: float = 0
    last_seconds: float = 0
    answers: int = 0
    # Why the pool killed it, as the end of a sentence.
    verdict: str | None = None

    @classmethod
    async def attach(cls, child: Child) -> "Worker":
        reader, writer = await asyncio.open_unix_connection(sock=child.channel, limit=BUFFER_BYTES)
        # Its preload counts as its first call.
        return cls(child.process, reader, writer, deque([Call(b"", "", None)]))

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
            return int(psutil.Process(self.process.pid).memory_info().rss)
        except psutil.Error:
            return 0

    def kill(self, verdict: str | None = None) -> None:
        self.verdict = self.verdict or verdict
        self.writer.transport.abort()
        self.process.kill()

    async def end(self) -> int:
        """Kill it if it still runs, and give its exit status."""
        self.kill()
        while (status := self.process.poll()) is None:
            await asyncio.sleep(_EXIT_POLL_SECONDS)
        return status
