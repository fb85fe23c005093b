"""Run functions in worker processes that are replaced when they crash, hang or outgrow their memory."""

import asyncio
import logging
import pickle
from collections.abc import Callable
from typing import Any, Self, TypeVar

from batchwell.errors import BatchwellError
from batchwell_server.workers.child import Child, Program, start_child
from batchwell_server.workers.queue import Call, FairQueue
from batchwell_server.workers.worker import Worker

log = logging.getLogger(__name__)

Result = TypeVar("Result")

_ATTEMPTS = 4
_WATCH_SECONDS = 0.1
_START_SECONDS = 300
# A worker holds its next call while it runs one, unless that one or the last has run for this long.
_SLOW_SECONDS = 0.3


class WorkerError(BatchwellError):
    """A call hung, outgrew its memory, or crashed its worker again and again."""


class WorkerPool:
    """An async context manager. Calls wait while a worker starts.

    A call may run twice, so its result must not depend on that.
    """

    def __init__(
        self, size: int, program: Program, *, timeout: float, memory_bytes: int, started: Child | None = None
    ) -> None:
        """`started` is a child that already runs the program, to be the first worker."""
        self.size = size
        self._program = program
        self._started = started
        self._timeout = timeout
        self._memory_bytes = memory_bytes
        self._too_large = f"outgrew its {memory_bytes >> 20} MiB of memory"
        self._queue = FairQueue()
        self._workers: dict[int, Worker] = {}
        self._tasks: list[asyncio.Task[None]] = []

    async def __aenter__(self) -> Self:
        for slot in range(self.size):
            await self._start(slot)
        self._tasks = [asyncio.create_task(self._staff(slot)) for slot in range(self.size)]
        self._tasks.append(asyncio.create_task(self._watch()))
        return self

    async def __aexit__(self, *_: object) -> None:
        tasks, self._tasks = self._tasks, []
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
        for worker in list(self._workers.values()):
            await worker.end()
            for call in worker.calls:
                call.answer.cancel()
        self._workers.clear()
        for slot in range(self.size):
            while waiting := self._queue.take(slot):
                waiting.answer.cancel()

    @property
    def pids(self) -> list[int]:
        return [worker.process.pid for worker in self._workers.values()]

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

    def broadcast(self, function: Callable[..., None], *args: Any, job: str) -> None:
        """Have every worker prepare for calls to come. An error is left for those calls to meet."""
        for slot in range(self.size):
            answer = self._submit(function, args, job, slot)
            answer.add_done_callback(lambda done: done.cancelled() or done.exception())

    def _submit(
        self, function: Callable[..., object], args: tuple[Any, ...], job: str, slot: int | None
    ) -> asyncio.Future[bytes]:
        if not self._tasks:
            raise RuntimeError(f"The {self._program.name} pool isn't running.")
        call = Call(pickle.dumps((function, args), pickle.HIGHEST_PROTOCOL), job, slot)
        self._queue.add(call)
        self._dispatch()
        return call.answer

    def _dispatch(self) -> None:
        for load in (0, 1):
            for slot, worker in self._workers.items():
                is_quick = max(worker.seconds, worker.last_seconds) < _SLOW_SECONDS
                has_room = len(worker.calls) == load and worker.answers and (is_quick or not load)
                if has_room and not worker.verdict and (call := self._queue.take(slot)):
                    worker.send(call)

    async def _start(self, slot: int) -> None:
        child, self._started = self._started or start_child(self._program), None
        self._workers[slot] = await Worker.attach(child)

    async def _staff(self, slot: int) -> None:
        """Keep a worker in this slot, and hand out its answers."""
        while True:
            worker = self._workers[slot]
            while answered := await worker.receive():
                call, answer = answered
                if worker.answers == 1 and (error := pickle.loads(answer)[1]):
                    log.error("A %s worker could not preload", self._program.name, exc_info=error)
                if not call.answer.done():
                    call.answer.set_result(answer)
                self._dispatch()
            await self._bury(slot, worker)
            while slot not in self._workers:
                try:
                    await self._start(slot)
                except OSError as error:
                    log.error("No %s worker can be started: %s", self._program.name, error)
                    await asyncio.sleep(1)

    async def _bury(self, slot: int, worker: Worker) -> None:
        status = await worker.end()
        del self._workers[slot]
        ending = worker.verdict or f"died ({f'signal {-status}' if status < 0 else f'exit status {status}'})"
        log.warning("The %s worker %d %s, and is replaced", self._program.name, worker.process.pid, ending)
        # If no worker ever starts, calls must fail and not wait for ever.
        calls = list(worker.calls) if worker.answers else list(filter(None, [self._queue.take(slot)]))
        if calls and not calls[0].answer.done():
            calls[0].crashes += 1
            # Memory may have been filled by earlier calls, which earns this one a second try.
            attempts = {None: _ATTEMPTS, self._too_large: 2 if worker.answers > 1 else 1}
            if calls[0].crashes >= attempts.get(worker.verdict, 1):
                calls[0].answer.set_exception(
                    WorkerError(f"The {self._program.name} worker {ending} on this request.")
                )
        for call in reversed(calls):
            self._queue.put_back(call)
        self._dispatch()
        if not worker.answers:
            await asyncio.sleep(_SLOW_SECONDS)

    async def _watch(self) -> None:
        """Time is counted in rounds of this loop, so a server that was busy or frozen blames no worker."""
        while True:
            await asyncio.sleep(_WATCH_SECONDS)
            for worker in self._workers.values():
                if not worker.calls:
                    continue
                worker.seconds += _WATCH_SECONDS
                limit = self._timeout if worker.answers else _START_SECONDS
                if worker.memory_bytes() > self._memory_bytes:
                    worker.kill(self._too_large)
                elif worker.seconds > limit + _WATCH_SECONDS:
                    worker.kill(f"hung for more than {limit:g} s")
                elif worker.seconds >= _SLOW_SECONDS and len(worker.calls) > 1 and self.size > 1:
                    self._offer_elsewhere(worker)
            self._dispatch()

    def _offer_elsewhere(self, worker: Worker) -> None:
        """Free the call that waits behind a slow one. It can't be unsent, so the first answer counts."""
        call = worker.calls[1]
        if call.slot is None and not call.offered_again:
            call.offered_again = True
            self._queue.put_back(call)
