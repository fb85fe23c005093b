"""A little memory that a dataset shares with its DataLoader workers."""

import json
import os
import threading
import weakref
from collections.abc import Mapping
from typing import Any

import torch
from torch.utils.data import get_worker_info

from batchwell.errors import SpecError

# It has room for the longest list of files that a server pins.
_CAPACITY = 2 << 20
_LENGTH_BYTES = 4

# A fork in another thread moves every note into shared memory, which must not lose a write.
_lock = threading.RLock()


class SharedNote:
    """A dict. A process that is no DataLoader worker, such as a forked rank, takes a copy of its own.

    It takes shared memory only when the process forks or pickles it.
    """

    def __init__(self) -> None:
        self._text = b""
        self._memory: torch.Tensor | None = None
        self._owner = 0
        with _lock:
            _notes.add(self)

    def read(self) -> Any:
        with _lock:
            memory = self._shared()
            return json.loads(self._text if memory is None else _read(memory))

    def write(self, note: Mapping[str, Any]) -> None:
        text = json.dumps(note).encode()
        if len(text) > (room := _CAPACITY - _LENGTH_BYTES):
            raise SpecError(f"The state takes {len(text):,} bytes of {room:,} allowed. Use fewer sources.")
        with _lock:
            if (memory := self._shared()) is None:
                self._text = text
            else:
                _write(memory, text)

    def share(self) -> torch.Tensor:
        if (memory := self._shared()) is None:
            # Not by `share_memory_`, which starts torch's threads: those hang in a forked child.
            storage = torch.UntypedStorage._new_shared(_CAPACITY)
            memory = torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage)
            _write(memory, self._text)
            self._memory, self._owner = memory, os.getpid()
        return memory

    def _shared(self) -> torch.Tensor | None:
        if self._memory is not None and self._owner != os.getpid() and get_worker_info() is None:
            self._text, self._memory = _read(self._memory), None
        return self._memory

    def __getstate__(self) -> tuple[torch.Tensor]:
        with _lock:
            return (self.share(),)

    def __setstate__(self, state: tuple[torch.Tensor]) -> None:
        self._text, [self._memory], self._owner = b"", state, 0
        with _lock:
            _notes.add(self)


def _read(memory: torch.Tensor) -> bytes:
    data = memory.numpy().data
    return bytes(data[_LENGTH_BYTES:][: int.from_bytes(data[:_LENGTH_BYTES], "little")])


def _write(memory: torch.Tensor, text: bytes) -> None:
    memory.numpy().data[: _LENGTH_BYTES + len(text)] = len(text).to_bytes(_LENGTH_BYTES, "little") + text


_notes: weakref.WeakSet[SharedNote] = weakref.WeakSet()


def _share_all() -> None:
    """Or the workers of ranks that were themselves forked would all share their grandparent's note."""
    _lock.acquire()
    for note in list(_notes):
        note.share()


os.register_at_fork(before=_share_all, after_in_parent=_lock.release, after_in_child=_lock.release)
