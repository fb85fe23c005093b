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
from batchwell_server.workers.worker import ExitCause, SentCall, Worker

log = logging.getLogger(__name__)

Result = TypeVar("Result")

_ATTEMPTS = 4
_WATCH_SECONDS = 0.1
_START_SECONDS = 300
# A worker is sent its next call while it still runs one, unless its current or previous call took this long.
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
        # How many workers were replaced, by `ExitCause.reason`.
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
    def stalled_seconds(self) -> float:
        """The longest time for which any busy worker has now made no progress."""
        return max((worker.stalled_seconds for worker in self._workers.values()), default=0)

    @property
    def is_stalled(self) -> bool:
        """Whether some call is stalled, in its worker or in a read."""
        return max([self.stalled_seconds, *(read.seconds for read in self.open_reads())]) >= STALLED_SECONDS

    @property
    def is_stuck(self) -> bool:
        """Whether there are calls, and no worker makes progress."""
        if busy := [worker for worker in self._workers.values() if worker.sent]:
            return all(worker.stalled_seconds >= STALLED_SECONDS for worker in busy)
        return bool(self._queue.counts())

    @property
    def frozen_pids(self) -> list[int]:
        return [one.process.pid for one in self._workers.values() if one.stalled_seconds >= STALLED_SECONDS]

    def calls(self) -> tuple[Counter[str], Counter[str]]:
        """The number of calls per job: those sent to workers, and those in the queue."""
        sent = (sent.call for worker in self._workers.values() for sent in worker.sent.values())
        return Counter(call.job for call in sent if call.job), self._queue.counts()

    def open_reads(self, job: str | None = None) -> list[Read]:
        """The slow reads that are under way, for one job or for all."""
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
        """Run a function in every worker, to prepare for later calls. Errors are left to those calls."""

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
                if len(queue := worker.queue) != load or not worker.answers or worker.kill_cause:
                    continue
                is_slow = queue and max(queue[0].seconds, worker.last_call_seconds) >= _SLOW_SECONDS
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
        """Keep a worker running in this slot, and receive its answers."""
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
        cause = await worker.end()
        del self._workers[slot]
        self.replacements[cause.reason] += 1
        log.warning("The %s worker %d %s, and is replaced", self.name, worker.process.pid, cause.description)
        if worker.answers:
            calls = [sent.call for sent in worker.sent.values()]
            at_fault = [sent.call for sent in self._calls_at_fault(worker, cause)]
        else:
            # If no worker ever starts, calls must fail and not wait for ever.
            calls = at_fault = list(filter(None, [self._queue.take(slot)]))
        # Earlier calls may have filled the memory, so in that case this call gets a second try.
        attempts = {"timeout": 1, "memory": 2 if worker.answers > 1 else 1}.get(cause.reason, _ATTEMPTS)
        for call in at_fault:
            call.exits[cause.reason] += 1
            if call.exits[cause.reason] >= attempts and not call.answer.done():
                call.answer.set_exception(self._error(worker, cause))
        for call in reversed(calls):
            self._queue.put_back(call)
        self._dispatch()
        if not worker.answers:
            await asyncio.sleep(_SLOW_SECONDS)

    def _calls_at_fault(self, worker: Worker, cause: ExitCause) -> list[SentCall]:
        if cause.reason == "abandoned":
            return []
        if cause.reason == "timeout":
            return [sent for sent in worker.running if sent.seconds > self._timeout]
        return worker.queue[:1] or worker.slow_readers

    def _error(self, worker: Worker, cause: ExitCause) -> BatchwellError:
        """A hang is reported as unavailable, so that the client tries another replica."""
        message = f"The {self.name} worker {cause.description} on this request."
        if cause.reason == "frozen":
            return UnavailableError(message)
        if cause.reason == "timeout" and (files := [one.read.file for one in worker.running if one.read]):
            return _SourceUnavailableError(f"{files[0]} could not be read. {message} Check its disk or host.")
        return WorkerError(message)

    async def _watch(self) -> None:
        """Check on the busy workers, and kill those that are over a limit.

        Time is counted in rounds of this loop, so that a pause of the server itself doesn't count against a
        worker.
        """
        while True:
            await asyncio.sleep(_WATCH_SECONDS)
            busy = [worker for worker in self._workers.values() if worker.sent]
            for worker in busy:
                worker.measure(_WATCH_SECONDS)
                if cause := self._reason_to_kill(worker):
                    worker.kill(cause)
                    continue
                for sent in worker.sent.values():
                    if sent.abandoned_seconds >= _STOP_ABANDONED_SECONDS:
                        worker.tell_to_stop(sent)
                self._requeue_blocked_calls(worker)
            self._dispatch()

    def _reason_to_kill(self, worker: Worker) -> ExitCause | None:
        running = worker.running
        if worker.memory_bytes > self._memory_bytes:
            return ExitCause("memory", f"outgrew its {self._memory_bytes >> 20} MiB of memory")
        limit = self._timeout if worker.answers else _START_SECONDS
        if any(sent.seconds > limit + _WATCH_SECONDS for sent in running):
            return ExitCause("timeout", f"hung for more than {limit:g} s")
        # A call may have a good reason to sleep, so each further try waits three times as long.
        limit = self._frozen_seconds * 3 ** max(sent.call.exits["frozen"] for sent in running)
        if worker.stalled_seconds > limit:
            return ExitCause("frozen", f"made no progress for {limit:g} s")
        if any(
            min(sent.seconds, sent.abandoned_seconds) > _KILL_ABANDONED_SECONDS
            for sent in running
            if not sent.read
        ):
            return ExitCause("abandoned", "went on with a call that nobody waits for")
        return None

    def _requeue_blocked_calls(self, worker: Worker) -> None:
        """Requeue the calls that wait behind a slow one. They can't be recalled, so the first answer wins."""
        running = worker.running
        if self.size > 1 and any(sent.seconds >= _SLOW_SECONDS for sent in running):
            for call in (sent.call for sent in worker.sent.values() if sent not in running):
                if call.slot is None and not call.requeued:
                    call.requeued = True
                    self._queue.put_back(call)
