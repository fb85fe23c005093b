"""Track a trainer's progress in updates. An update is the batches that share one optimizer step."""

from collections import deque
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

from batchwell._batch import Batch
from batchwell._dataset import BatchDataset
from batchwell._state import State
from batchwell.errors import SpecError


class Progress:
    """Wraps a dataset as a trainer's loader. Trainers read ahead, so `place` advances only at `commit`.

    An epoch ends when its batches run out, never after a fixed count. The number of batches differs from
    epoch to epoch, and changes if a run is resumed with another batch shape.
    """

    def __init__(self, dataset: BatchDataset) -> None:
        self.dataset = dataset
        start = dataset._cursor.start
        self.place = start if start.position else start.at_start_of(0)
        self._stream: Iterator[Batch] = iter(())
        self._ahead: deque[Batch] = deque()  # Fetched, and not yet committed.
        self._handed_out = 0  # How many of those the trainer has received.

    def __iter__(self) -> Iterator[Batch]:
        """Yield the rest of the epoch, starting at the last commit."""
        self._open()
        if self.place.position and not self._fetch(1):
            self.start_epoch(self.place.epoch + 1)
            self._open()
        while self._fetch(self._handed_out + 1):
            self._handed_out += 1
            yield self._ahead[self._handed_out - 1]

    def load(self, state: Mapping[str, Any]) -> None:
        self.dataset.load_state_dict(state)
        self.dataset._seek_again()
        self.place = State.from_dict(self.dataset.state_dict())

    def follow_seek(self) -> None:
        """Move to the position of a `seek` that was called after this object was created."""
        self.place = self.dataset._unused_seek or self.place

    def start_epoch(self, epoch: int) -> None:
        """Skip what is left of earlier epochs. An endless stream just goes on."""
        if epoch > self.place.epoch and not self.dataset._spec.repeat:
            self.place = self.place.at_start_of(epoch)

    @property
    def is_spent(self) -> bool:
        """Whether `max_tokens` has ended a stream that has no next epoch."""
        return bool(self.dataset._spec.repeat and self.dataset._spec.max_tokens) and not self._fetch(1)

    def upcoming(self, count: int) -> list[Batch]:
        """Return the next `count` batches after the last commit, or fewer at the end of an epoch."""
        self._fetch(count)
        return list(islice(self._ahead, count))

    def commit(self, count: int) -> bool:
        """Record that the optimizer has stepped on `count` batches. Returns whether they end the epoch."""
        *_, last = (self._ahead.popleft() for _ in range(count))
        self._handed_out -= count
        self.place = State.from_dict(last.info.state)
        if ended := not self._fetch(1):
            self.start_epoch(self.place.epoch + 1)
        return ended

    def _open(self) -> None:
        self.dataset._cursor.load(self.place)
        self._stream, self._ahead, self._handed_out = iter(self.dataset), deque(), 0

    def _fetch(self, count: int) -> bool:
        self._ahead.extend(islice(self._stream, max(count - len(self._ahead), 0)))
        return len(self._ahead) >= count


def refuse_endless(dataset: BatchDataset) -> None:
    if dataset._is_endless:
        raise SpecError("An evaluation on an endless stream would never end. Give it repeat=False.")
