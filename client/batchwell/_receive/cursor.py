"""Where a dataset stands, and where its next iteration starts."""

from collections.abc import Mapping
from dataclasses import replace

from torch.utils.data import get_worker_info

from batchwell._batch import Info
from batchwell._deliver.accounts import Ledger
from batchwell._receive.shared_memory import SharedNote
from batchwell._state import State


class Cursor:
    """The start is shared with DataLoader workers: a persistent one would otherwise miss `set_epoch`,
    and a fresh one would resume a second time. The place is each process's own."""

    place: State | Info  # The info of the last batch handed out, if there is one.

    def __init__(self, start: State) -> None:
        self._shared = SharedNote()
        self._overruled_epoch = -1
        self._move_to(start)

    @property
    def start(self) -> State:
        return State.from_dict(self._shared.read())

    @property
    def is_with_worker(self) -> bool:
        """Whether a worker streams, so that its parent does not know the place."""
        return bool(self._shared.read()["in_worker"])

    @property
    def state(self) -> State:
        return self.place._place() if isinstance(self.place, Info) else self.place

    def set_epoch(self, epoch: int) -> None:
        if epoch != (start := self.start).epoch:
            if not self.is_with_worker and self.state.epoch == start.epoch:
                start = replace(start, ledger=self.state.ledger)
            self._move_to(start.at_start_of(epoch), epoch_is_fresh=True)

    def load(self, state: State) -> None:
        note = self._shared.read()
        self._overruled_epoch = note["epoch"] if note["epoch_is_fresh"] else -1
        self._move_to(state)

    def begin(self) -> State:
        """An iterator is made. It may never be used, so a loaded position stays for the next one."""
        if not (start := self.start).position:
            start = start.at_start_of(start.epoch)  # The accounts of an earlier go at it don't count twice.
        self._move_to(start)
        return start

    def leave(self, start: State, fingerprint: Mapping[str, str]) -> None:
        """An iterator delivers from `start`, so the next one runs the whole epoch, of the same data."""
        if self.start == start:
            self._write(State(start.epoch, fingerprint=fingerprint, ledger=Ledger(start.ledger.earlier)))

    def finish(self) -> None:
        """An iterator has ended. A worker hands its accounts to the parent, for the next epoch."""
        if get_worker_info() and (start := self.start).epoch == self.state.epoch and not start.position:
            self._write(replace(start, ledger=self.state.ledger))

    def settle_late_load(self) -> State:
        """StatefulDataLoader loads only as it iterates, after the `set_epoch` that was meant to follow."""
        start = self.start
        if self._overruled_epoch > start.epoch:
            start = start.at_start_of(self._overruled_epoch)
        self._write(start.at_start_of(start.epoch))
        self.place = start
        return start

    def _move_to(self, start: State, epoch_is_fresh: bool = False) -> None:
        self._write(start, epoch_is_fresh)
        self.place = start

    def _write(self, start: State, epoch_is_fresh: bool = False) -> None:
        flags = {"in_worker": get_worker_info() is not None, "epoch_is_fresh": epoch_is_fresh}
        self._shared.write(start.to_dict() | flags)
