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
# A worker has made progress once it has used this much CPU time, plus the share that its own polling takes.
_PROGRESS_CPU_SECONDS = 0.05
_WATCHING_CPU_SHARE = 0.003


REASONS = ("crashed", "frozen", "timeout", "memory", "abandoned")


class ExitCause(NamedTuple):
    # One of `REASONS`.
    reason: str
    # As the end of a sentence that starts with "The worker".
    description: str


@dataclass(eq=False)
class SentCall:
    call: Call
    call_id: int
    # How long it has run, and how long nobody has wanted its answer, as `WorkerPool._watch` counts time.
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
        self._call_ids = itertools.count(PRELOAD + 1)
        self._cpu_seconds = 0.0
        # The calls not yet answered, by id. The preload counts as the first call.
        self.sent = {PRELOAD: SentCall(Call(b"", "", None), PRELOAD)}
        self.answers = 0
        self.last_call_seconds = 0.0
        # How long it has had calls without answering, computing or waiting for a file.
        self.stalled_seconds = 0.0
        self.memory_bytes = 0
        # Set if the pool killed it.
        self.kill_cause: ExitCause | None = None

    @classmethod
    async def attach(cls, child: Child) -> "Worker":
        return cls(child.process, *await asyncio.open_unix_connection(sock=child.channel, limit=BUFFER_BYTES))

    @property
    def slow_readers(self) -> list[SentCall]:
        return [sent for sent in self.sent.values() if sent.is_slow_reader]

    @property
    def reading_jobs(self) -> set[str]:
        """The jobs that have a slow reader here. Their further calls would have to wait for it."""
        return {sent.call.job for sent in self.slow_readers}

    @property
    def queue(self) -> list[SentCall]:
        """The calls of jobs with no slow reader here. The first is running, and the rest wait for it."""
        reading = self.reading_jobs
        return [sent for sent in self.sent.values() if sent.call.job not in reading]

    @property
    def running(self) -> list[SentCall]:
        return self.queue[:1] + self.slow_readers

    def send(self, call: Call) -> None:
        call_id = next(self._call_ids)
        self.sent[call_id] = SentCall(call, call_id)
        self._write(TO_WORKER.pack(call_id, hash(call.job), len(call.message)) + call.message)

    def tell_to_stop(self, sent: SentCall) -> None:
        """The call ends before it starts, or at its next read."""
        if not sent.told_to_stop:
            sent.told_to_stop = True
            self._write(TO_WORKER.pack(sent.call_id, 0, 0))

    async def receive(self) -> bool:
        """Receive one answer or report. Returns False when the process has ended."""
        try:
            call_id, size = FROM_WORKER.unpack(await self._reader.readexactly(FROM_WORKER.size))
            message = await self._reader.readexactly(size)
        except (asyncio.IncompleteReadError, ConnectionError):
            return False
        if self.kill_cause:
            return False
        if call_id == REPORT:
            self._note(pickle.loads(message))
            return True
        sent = self.sent.pop(call_id)
        self.answers += 1
        self.stalled_seconds = 0
        self.last_call_seconds = 0 if call_id == PRELOAD or sent.is_slow_reader else sent.seconds
        if not sent.call.answer.done():
            sent.call.answer.set_result(message)
        return True

    def measure(self, seconds: float) -> None:
        """Add `seconds` to the running calls' timers, and sample the process's memory and CPU time."""
        for sent in self.running:
            sent.seconds += seconds
        for sent in self.sent.values():
            sent.abandoned_seconds += seconds * sent.call.answer.done()
        self.stalled_seconds += seconds
        with suppress(psutil.Error), (process := psutil.Process(self.process.pid)).oneshot():
            self.memory_bytes = process.memory_info().rss
            used = sum(process.cpu_times()[:2])
            if used >= self._cpu_seconds + _PROGRESS_CPU_SECONDS + _WATCHING_CPU_SHARE * self.stalled_seconds:
                self._cpu_seconds, self.stalled_seconds = used, 0

    def kill(self, cause: ExitCause | None = None) -> None:
        self.kill_cause = self.kill_cause or cause
        self._writer.transport.abort()
        self.process.kill()

    async def end(self) -> ExitCause:
        """Kill it if it still runs, and say how it ended."""
        self.kill()
        for _ in range(int(_EXIT_SECONDS / _EXIT_POLL_SECONDS)):
            if self.process.poll() is not None:
                break
            await asyncio.sleep(_EXIT_POLL_SECONDS)
        status = self.process.returncode or 0
        description = f"died ({f'signal {-status}' if status < 0 else f'exit status {status}'})"
        return self.kill_cause or ExitCause("crashed", description)

    def _note(self, report: Report) -> None:
        for call_id, read in report.slow_readers.items():
            self.sent[call_id].is_slow_reader, self.sent[call_id].read = True, read
        if not report.computes:
            self.stalled_seconds = 0

    def _write(self, data: bytes) -> None:
        if not self._writer.is_closing():
            self._writer.write(data)
