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
    # How often a worker has ended while it ran, by the reason.
    endings: Counter[str] = field(default_factory=Counter)
    offered_again: bool = False
    number: int = field(default_factory=itertools.count().__next__)


class FairQueue:
    def __init__(self) -> None:
        self._jobs: OrderedDict[str, dict[int | None, deque[Call]]] = OrderedDict()

    def counts(self) -> Counter[str]:
        """The calls of each job that somebody waits for."""
        lines = (line for lines in self._jobs.values() for line in lines.values())
        return Counter(call.job for line in lines for call in line if not call.answer.done())

    def add(self, call: Call) -> None:
        self._line(call).append(call)

    def put_back(self, call: Call) -> None:
        self._line(call).appendleft(call)

    def take(self, slot: int, except_jobs: Container[str] = ()) -> Call | None:
        """The oldest call that this worker may run, of the job whose turn it is. Cancelled ones vanish."""
        while True:
            fitting = (name for name, lines in self._jobs.items() if slot in lines or None in lines)
            name = next((name for name in fitting if name not in except_jobs), None)
            if name is None:
                return None
            lines = self._jobs[name]
            line = min((lines[key] for key in (slot, None) if key in lines), key=lambda line: line[0].number)
            call = line.popleft()
            if not line:
                del lines[call.slot]
            if not lines:
                del self._jobs[name]
            if not call.answer.done():
                if lines:
                    self._jobs.move_to_end(name)
                return call

    def _line(self, call: Call) -> deque[Call]:
        return self._jobs.setdefault(call.job, {}).setdefault(call.slot, deque())
