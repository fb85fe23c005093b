"""One worker process, as the server sees it."""

import asyncio
import itertools
import pickle
import subprocess
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import psutil

from batchwell_server.workers.child import BUFFER_BYTES, Child
from batchwell_server.workers.messages import FROM_WORKER, PRELOAD, REPORT, TO_WORKER, Read, Report
from batchwell_server.workers.queue import Call

_EXIT_POLL_SECONDS = 0.005
# A process that is stuck in the kernel, as on a dead mount, does not end even when it is killed.
_EXIT_SECONDS = 2
# Progress is this much processor time, beyond the share of it that a worker may spend on watching its calls.
_PROGRESS_CPU_SECONDS = 0.05
_WATCHING_CPU_SHARE = 0.003


REASONS = ("crashed", "frozen", "timeout", "memory", "abandoned")


class Ending(NamedTuple):
    # One of `REASONS`.
    reason: str
    # As the end of a sentence that starts with "The worker".
    words: str


@dataclass(eq=False)
class SentCall:
    call: Call
    ticket: int
    # Both as the pool's watch counts them: how long it has run, and how long nobody has wanted its answer.
    seconds: float = 0
    abandoned_seconds: float = 0
    told_to_stop: bool = False
    # Whether it spends its time waiting for files, and the read that it has open.
    is_slow_reader: bool = False
    read: Read | None = None


class Worker:
    def __init__(
        self, process: subprocess.Popen[bytes], reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        self.process = process
        self._reader, self._writer = reader, writer
        self._tickets = itertools.count(PRELOAD + 1)
        self._cpu_seconds = 0.0
        # Not yet answered, by ticket. The preload counts as the first call.
        self.sent = {PRELOAD: SentCall(Call(b"", "", None), PRELOAD)}
        self.answers = 0
        self.last_call_seconds = 0.0
        # How long it has had calls without answering, computing or waiting for a file.
        self.still_seconds = 0.0
        self.memory_bytes = 0
        # Set if the pool killed it.
        self.ending: Ending | None = None

    @classmethod
    async def attach(cls, child: Child) -> "Worker":
        return cls(child.process, *await asyncio.open_unix_connection(sock=child.channel, limit=BUFFER_BYTES))

    @property
    def slow_readers(self) -> list[SentCall]:
        return [sent for sent in self.sent.values() if sent.is_slow_reader]

    @property
    def reading_jobs(self) -> set[str]:
        """Their further calls would wait behind a slow reader."""
        return {sent.call.job for sent in self.slow_readers}

    @property
    def line(self) -> list[SentCall]:
        """The calls of the other jobs. The first of them is running, and the rest wait for it."""
        reading = self.reading_jobs
        return [sent for sent in self.sent.values() if sent.call.job not in reading]

    @property
    def running(self) -> list[SentCall]:
        return self.line[:1] + self.slow_readers

    def send(self, call: Call) -> None:
        ticket = next(self._tickets)
        self.sent[ticket] = SentCall(call, ticket)
        self._write(TO_WORKER.pack(ticket, hash(call.job), len(call.message)) + call.message)

    def tell_to_stop(self, sent: SentCall) -> None:
        """The call ends before it starts, or at its next read."""
        if not sent.told_to_stop:
            sent.told_to_stop = True
            self._write(TO_WORKER.pack(sent.ticket, 0, 0))

    async def receive(self) -> bool:
        """Take in one answer or report. False when the process has ended."""
        try:
            ticket, size = FROM_WORKER.unpack(await self._reader.readexactly(FROM_WORKER.size))
            message = await self._reader.readexactly(size)
        except (asyncio.IncompleteReadError, ConnectionError):
            return False
        if self.ending:
            return False
        if ticket == REPORT:
            self._note(pickle.loads(message))
            return True
        sent = self.sent.pop(ticket)
        self.answers += 1
        self.still_seconds = 0
        self.last_call_seconds = 0 if ticket == PRELOAD or sent.is_slow_reader else sent.seconds
        if not sent.call.answer.done():
            sent.call.answer.set_result(message)
        return True

    def measure(self, seconds: float) -> None:
        """So much time has passed with calls under way."""
        for sent in self.running:
            sent.seconds += seconds
        for sent in self.sent.values():
            sent.abandoned_seconds += seconds * sent.call.answer.done()
        self.still_seconds += seconds
        with suppress(psutil.Error), (process := psutil.Process(self.process.pid)).oneshot():
            self.memory_bytes = process.memory_info().rss
            used = sum(process.cpu_times()[:2])
            if used >= self._cpu_seconds + _PROGRESS_CPU_SECONDS + _WATCHING_CPU_SHARE * self.still_seconds:
                self._cpu_seconds, self.still_seconds = used, 0

    def kill(self, ending: Ending | None = None) -> None:
        self.ending = self.ending or ending
        self._writer.transport.abort()
        self.process.kill()

    async def end(self) -> Ending:
        """Kill it if it still runs, and say how it ended."""
        self.kill()
        for _ in range(int(_EXIT_SECONDS / _EXIT_POLL_SECONDS)):
            if self.process.poll() is not None:
                break
            await asyncio.sleep(_EXIT_POLL_SECONDS)
        status = self.process.returncode or 0
        words = f"died ({f'signal {-status}' if status < 0 else f'exit status {status}'})"
        return self.ending or Ending("crashed", words)

    def _note(self, report: Report) -> None:
        for ticket, read in report.slow_readers.items():
            self.sent[ticket].is_slow_reader, self.sent[ticket].read = True, read
        if not report.computes:
            self.still_seconds = 0

    def _write(self, data: bytes) -> None:
        if not self._writer.is_closing():
            self._writer.write(data)
