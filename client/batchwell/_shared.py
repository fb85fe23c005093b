"""A little memory that a dataset shares with its DataLoader workers."""

import json
import os
import weakref
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch.utils.data import get_worker_info

from batchwell.errors import SpecError

_CAPACITY = 1 << 18


class SharedNote:
    """A dict. A process that is no DataLoader worker, such as a forked rank, takes a copy of its own."""

    _memory: torch.Tensor
    _owner: int

    def __init__(self) -> None:
        self.__setstate__((torch.from_numpy(np.zeros(_CAPACITY, np.uint8)),))

    def read(self) -> Any:
        return json.loads(self.claim().numpy().tobytes().partition(b"\0")[0])

    def write(self, note: Mapping[str, Any]) -> None:
        text = json.dumps(note).encode() + b"\0"
        if len(text) > _CAPACITY:
            raise SpecError(
                f"The state takes {len(text):,} bytes of {_CAPACITY:,} allowed. Use fewer sources."
            )
        self.claim().numpy().data[: len(text)] = text

    def claim(self) -> torch.Tensor:
        if self._owner != os.getpid() and get_worker_info() is None:
            # Not by `clone` or `share_memory_`, which start torch's threads: those hang in a forked child.
            own = torch.empty(0, dtype=torch.uint8, device="cpu").set_(
                torch.UntypedStorage._new_shared(_CAPACITY)
            )
            own.numpy()[:] = self._memory.numpy()
            self._memory, self._owner = own, os.getpid()
        return self._memory

    def __getstate__(self) -> tuple[torch.Tensor]:
        return (self.claim(),)

    def __setstate__(self, state: tuple[torch.Tensor]) -> None:
        [self._memory], self._owner = state, 0
        _notes.add(self)


_notes: weakref.WeakSet[SharedNote] = weakref.WeakSet()


def _claim_all() -> None:
    """Or the workers of ranks that were themselves forked would all share their grandparent's note."""
    for note in list(_notes):
        note.claim()


os.register_at_fork(before=_claim_all)
