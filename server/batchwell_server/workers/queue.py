"""Calls that wait for a worker, taken from each job in turn."""

import asyncio
import itertools
from collections import Counter, OrderedDict, deque
from collections.abc import Container
from dataclasses import dataclass, field


@dataclass(eq=False)
class Call:
    message: bytes
    job: str
    # The only worker that may run it. None: any.
    slot: int | None
    answer: asyncio.Future[bytes] = field(default_factory=asyncio.Future)
    # How often a worker exited while running this call, by reason.
    exits: Counter[str] = field(default_factory=Counter)
    requeued: bool = False
    number: int = field(default_factory=itertools.count().__next__)


class FairQueue:
    def __init__(self) -> None:
        self._jobs: OrderedDict[str, dict[int | None, deque[Call]]] = OrderedDict()

    def counts(self) -> Counter[str]:
        """The calls of each job that somebody waits for."""
        queues = (queue for queues in self._jobs.values() for queue in queues.values())
        return Counter(call.job for queue in queues for call in queue if not call.answer.done())

    def add(self, call: Call) -> None:
        self._queue_of(call).append(call)

    def put_back(self, call: Call) -> None:
        self._queue_of(call).appendleft(call)

    def take(self, slot: int, except_jobs: Container[str] = ()) -> Call | None:
        """The oldest call for this worker, of the job whose turn it is. Cancelled calls are dropped."""
        while True:
            fitting = (name for name, queues in self._jobs.items() if slot in queues or None in queues)
            name = next((name for name in fitting if name not in except_jobs), None)
            if name is None:
                return None
            queues = self._jobs[name]
            queue = min(
                (queues[key] for key in (slot, None) if key in queues), key=lambda queue: queue[0].number
            )
            call = queue.popleft()
            if not queue:
                del queues[call.slot]
            if not queues:
                del self._jobs[name]
            if not call.answer.done():
                if queues:
                    self._jobs.move_to_end(name)
                return call

    def _queue_of(self, call: Call) -> deque[Call]:
        return self._jobs.setdefault(call.job, {}).setdefault(call.slot, deque())
