"""Where a dataset's next iteration starts, in memory that it shares with its DataLoader workers."""

import json
import os
import weakref
from typing import Any

import torch
from torch.utils.data import get_worker_info

from batchwell._state import State
from batchwell.errors import SpecError

_CAPACITY = 1 << 18


class Cursor:
    """Only workers share it. Any other process that gets one, such as a spawned rank, takes a copy."""

    def __init__(self) -> None:
        self._memory = torch.zeros(_CAPACITY, dtype=torch.uint8, device="cpu")
        self._owner = 0
        self.start = State()
        _cursors.add(self)

    @property
    def start(self) -> State:
        return State.from_dict(json.loads(self._bytes()[1:].tobytes().partition(b"\0")[0]))

    @start.setter
    def start(self, state: State) -> None:
        text = json.dumps(state.to_dict()).encode() + b"\0"
        if len(text) >= _CAPACITY:
            raise SpecError(
                f"The state takes {len(text):,} bytes of at most {_CAPACITY:,}. Use fewer sources."
            )
        self._bytes()[1 : 1 + len(text)] = text

    @property
    def in_worker(self) -> bool:
        """Whether a worker has taken over, so that its parent no longer knows the last batch."""
        return bool(self._bytes()[0])

    @in_worker.setter
    def in_worker(self, value: bool) -> None:
        self._bytes()[0] = value

    def claim(self) -> None:
        if self._owner != os.getpid() and get_worker_info() is None:
            # Through numpy, as torch would start its threads, which does not go with a fork.
            self._memory = torch.from_numpy(self._memory.numpy().copy()).share_memory_()
            self._owner = os.getpid()

    def _bytes(self) -> memoryview:
        self.claim()
        return self._memory.numpy().data

    def __getstate__(self) -> dict[str, Any]:
        self.claim()
        return {"_memory": self._memory, "_owner": 0}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        _cursors.add(self)


_cursors: weakref.WeakSet[Cursor] = weakref.WeakSet()


def _claim_all() -> None:
    """Or the workers of ranks that were themselves forked would all share their grandparent's cursor."""
    for cursor in list(_cursors):
        cursor.claim()


os.register_at_fork(before=_claim_all)
