"""Run functions in worker processes that are replaced when they crash, freeze or outgrow their memory."""

import asyncio
import logging
import pickle
from collections import Counter
from collections.abc import Callable
from typing import Any, Self, TypeVar

from batchwell.errors import BatchwellError, UnavailableError, _SourceUnavailableError
from batchwell_server.workers.child import Child, Program, start_child
from batchwell_server.workers.messages import PRELOAD, Read
from batchwell_server.workers.queue import Call, FairQueue
from batchwell_server.workers.worker import Ending, SentCall, Worker

log = logging.getLogger(__name__)

Result = TypeVar("Result")

_ATTEMPTS = 4
_WATCH_SECONDS = 0.1
_START_SECONDS = 300
# A worker holds its next call while it runs one, unless that one or the last has run for this long.
_SLOW_SECONDS = 0.3
# When a worker has made no progress for this long, its replica lets its leases run out.
STALLED_SECONDS = 5
# After this long, the worker is replaced.
_FROZEN_SECONDS = 15
# A call whose client has left gets a moment to finish, since the client may only be reconnecting.
_STOP_ABANDONED_SECONDS = 2
_KILL_ABANDONED_SECONDS = 5


class WorkerError(BatchwellError):
    """A call hung, outgrew its memory, or crashed its worker again and again."""


class WorkerPool:
    """An async context manager. Calls wait while a worker starts.

    A call may run twice, so its result must not depend on that.
    """

    def __init__(
        self,
        size: int,
        program: Program,
        *,
        timeout: float,
        memory_bytes: int,
        started: Child | None = None,
        frozen_seconds: float = _FROZEN_SECONDS,
    ) -> None:
        """`started` is a child that already runs the program, to be the first worker."""
        self.size = size
        self.name = program.name
        # By `Ending.reason`.
        self.replacements: Counter[str] = Counter()
        self._frozen_seconds = frozen_seconds
        self._program = program
        self._started = started
        self._timeout = timeout
        self._memory_bytes = memory_bytes
        self._queue = FairQueue()
        self._workers: dict[int, Worker] = {}
        self._tasks: list[asyncio.Task[None]] = []

    async def __aenter__(self) -> Self:
        for slot in range(self.size):
            await self._start(slot)
        self._tasks = [asyncio.create_task(self._supervise(slot)) for slot in range(self.size)]
        self._tasks.append(asyncio.create_task(self._watch()))
        return self

    async def __aexit__(self, *_: object) -> None:
        tasks, self._tasks = self._tasks, []
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
        for worker in list(self._workers.values()):
            await worker.end()
            for sent in worker.sent.values():
                sent.call.answer.cancel()
        self._workers.clear()
        for slot in range(self.size):
            while waiting := self._queue.take(slot):
                waiting.answer.cancel()

    @property
    def pids(self) -> list[int]:
        return [worker.process.pid for worker in self._workers.values()]

    @property
    def still_seconds(self) -> float:
        """The longest that a worker with a call has now been without progress."""
        return max((worker.still_seconds for worker in self._workers.values()), default=0)

    @property
    def is_stalled(self) -> bool:
        """Whether some call is getting nowhere, be it for its worker or for its file."""
        return max([self.still_seconds, *(read.seconds for read in self.open_reads())]) >= STALLED_SECONDS

    @property
    def is_stuck(self) -> bool:
        """Whether there are calls, and no worker makes progress."""
        if busy := [worker for worker in self._workers.values() if worker.sent]:
            return all(worker.still_seconds >= STALLED_SECONDS for worker in busy)
        return bool(self._queue.counts())

    @property
    def frozen_pids(self) -> list[int]:
        return [one.process.pid for one in self._workers.values() if one.still_seconds >= STALLED_SECONDS]

    def calls(self) -> tuple[Counter[str], Counter[str]]:
        """By job: the calls that workers have, and those in the queue."""
        sent = (sent.call for worker in self._workers.values() for sent in worker.sent.values())
        return Counter(call.job for call in sent if call.job), self._queue.counts()

    def open_reads(self, job: str | None = None) -> list[Read]:
        """The slow ones, of one job or of all."""
        readers = (sent for worker in self._workers.values() for sent in worker.slow_readers)
        return [sent.read for sent in readers if sent.read and job in (None, sent.call.job)]

    async def run(
        self, function: Callable[..., Result], *args: Any, job: str, affinity: int | None = None
    ) -> Result:
        """`function(*args)` in a worker. Jobs take turns, and calls of one `affinity` share a worker."""
        slot = None if affinity is None else affinity % self.size
        result: Result
        result, error = pickle.loads(await self._submit(function, args, job, slot))
        if error:
            raise error
        return result

    def broadcast(
        self,
        function: Callable[..., Result],
        *args: Any,
        job: str,
        then: Callable[[Result], None] = lambda _: None,
    ) -> None:
        """Have every worker prepare for calls to come. An error is left for those calls to meet."""

        def pass_on(answer: asyncio.Future[bytes]) -> None:
            if not answer.cancelled() and not answer.exception():
                result, error = pickle.loads(answer.result())
                if not error:
                    then(result)

        for slot in range(self.size):
            self._submit(function, args, job, slot).add_done_callback(pass_on)

    def _submit(
        self, function: Callable[..., object], args: tuple[Any, ...], job: str, slot: int | None
    ) -> asyncio.Future[bytes]:
        if not self._tasks:
            raise RuntimeError(f"The {self.name} pool isn't running.")
        call = Call(pickle.dumps((function, args), pickle.HIGHEST_PROTOCOL), job, slot)
        self._queue.add(call)
        self._dispatch()
        return call.answer

    def _dispatch(self) -> None:
        for load in (0, 1):
            for slot, worker in self._workers.items():
                if len(line := worker.line) != load or not worker.answers or worker.ending:
                    continue
                is_slow = line and max(line[0].seconds, worker.last_call_seconds) >= _SLOW_SECONDS
                if not is_slow and (call := self._queue.take(slot, worker.reading_jobs)):
                    worker.send(call)

    async def _start(self, slot: int) -> None:
        child, self._started = self._started or start_child(self._program), None
        self._workers[slot] = worker = await Worker.attach(child)
        worker.sent[PRELOAD].call.answer.add_done_callback(self._check_preload)

    def _check_preload(self, answer: asyncio.Future[bytes]) -> None:
        if not answer.cancelled() and (error := pickle.loads(answer.result())[1]):
            log.error("A %s worker could not preload", self.name, exc_info=error)

    async def _supervise(self, slot: int) -> None:
        """Keep a worker in this slot, and take in its answers."""
        while True:
            worker = self._workers[slot]
            while await worker.receive():
                self._dispatch()
            await self._on_worker_exit(slot, worker)
            while slot not in self._workers:
                try:
                    await self._start(slot)
                except OSError as error:
                    log.error("No %s worker can be started: %s", self.name, error)
                    await asyncio.sleep(1)

    async def _on_worker_exit(self, slot: int, worker: Worker) -> None:
        ending = await worker.end()
        del self._workers[slot]
        self.replacements[ending.reason] += 1
        log.warning("The %s worker %d %s, and is replaced", self.name, worker.process.pid, ending.words)
        if worker.answers:
            calls = [sent.call for sent in worker.sent.values()]
            blamed = [sent.call for sent in self._to_blame(worker, ending)]
        else:
            # If no worker ever starts, calls must fail and not wait for ever.
            calls = blamed = list(filter(None, [self._queue.take(slot)]))
        # Memory may have been filled by earlier calls, which earns this one a second try.
        attempts = {"timeout": 1, "memory": 2 if worker.answers > 1 else 1}.get(ending.reason, _ATTEMPTS)
        for call in blamed:
            call.endings[ending.reason] += 1
            if call.endings[ending.reason] >= attempts and not call.answer.done():
                call.answer.set_exception(self._error(worker, ending))
        for call in reversed(calls):
            self._queue.put_back(call)
        self._dispatch()
        if not worker.answers:
            await asyncio.sleep(_SLOW_SECONDS)

    def _to_blame(self, worker: Worker, ending: Ending) -> list[SentCall]:
        if ending.reason == "abandoned":
            return []
        if ending.reason == "timeout":
            return [sent for sent in worker.running if sent.seconds > self._timeout]
        return worker.line[:1] or worker.slow_readers

    def _error(self, worker: Worker, ending: Ending) -> BatchwellError:
        """Another replica may not hang where this one does, so its client is to try there."""
        words = f"The {self.name} worker {ending.words} on this request."
        if ending.reason == "frozen":
            return UnavailableError(words)
        if ending.reason == "timeout" and (files := [one.read.file for one in worker.running if one.read]):
            return _SourceUnavailableError(f"{files[0]} could not be read. {words} Check its disk or host.")
        return WorkerError(words)

    async def _watch(self) -> None:
        """Time is counted in rounds of this loop, so a server that was busy or frozen blames no worker."""
        while True:
            await asyncio.sleep(_WATCH_SECONDS)
            busy = [worker for worker in self._workers.values() if worker.sent]
            for worker in busy:
                worker.measure(_WATCH_SECONDS)
                if ending := self._reason_to_kill(worker):
                    worker.kill(ending)
                    continue
                for sent in worker.sent.values():
                    if sent.abandoned_seconds >= _STOP_ABANDONED_SECONDS:
                        worker.tell_to_stop(sent)
                self._offer_elsewhere(worker)
            self._dispatch()

    def _reason_to_kill(self, worker: Worker) -> Ending | None:
        running = worker.running
        if worker.memory_bytes > self._memory_bytes:
            return Ending("memory", f"outgrew its {self._memory_bytes >> 20} MiB of memory")
        limit = self._timeout if worker.answers else _START_SECONDS
        if any(sent.seconds > limit + _WATCH_SECONDS for sent in running):
            return Ending("timeout", f"hung for more than {limit:g} s")
        # A call may have a good reason to sleep, so each further try waits three times as long.
        limit = self._frozen_seconds * 3 ** max(sent.call.endings["frozen"] for sent in running)
        if worker.still_seconds > limit:
            return Ending("frozen", f"made no progress for {limit:g} s")
        if any(
            min(sent.seconds, sent.abandoned_seconds) > _KILL_ABANDONED_SECONDS
            for sent in running
            if not sent.read
        ):
            return Ending("abandoned", "went on with a call that nobody waits for")
        return None

    def _offer_elsewhere(self, worker: Worker) -> None:
        """Free the calls that wait behind a slow one. They can't be unsent, so the first answer counts."""
        running = worker.running
        if self.size > 1 and any(sent.seconds >= _SLOW_SECONDS for sent in running):
            for call in (sent.call for sent in worker.sent.values() if sent not in running):
                if call.slot is None and not call.offered_again:
                    call.offered_again = True
                    self._queue.put_back(call)
