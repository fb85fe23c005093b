"""How long a trainer has waited for batches, and a warning when one is late."""

import logging
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TypeVar

Item = TypeVar("Item")

# The first warning comes after this long, and another each time the same wait has doubled.
LATE_SECONDS = 30.0

_log = logging.getLogger("batchwell")


@dataclass
class Waiting:
    """Times the waits of the trainer's thread. Any thread may read the total, or report the cause."""

    # The total of the finished waits, and the start of the current one. They are one value so that other
    # threads see both change at once.
    _times: tuple[float, float | None] = (0.0, None)
    _warn_at: float = 0.0

    @property
    def seconds(self) -> float:
        past, since = self._times
        return past if since is None else past + time.perf_counter() - since

    def timed(self, items: Iterator[Item]) -> Iterator[Item]:
        """Yield the same items, and count the time until each arrives as waiting."""
        while True:
            self._warn_at, self._times = LATE_SECONDS, (self.seconds, time.perf_counter())
            try:
                item = next(items, None)
            finally:
                self._times = (self.seconds, None)
            if item is None:
                return
            yield item

    def note_cause(self, rank: int, cause: str) -> None:
        since = self._times[1]
        if since is not None and (seconds := time.perf_counter() - since) >= self._warn_at:
            self._warn_at = 2 * seconds
            _log.warning("Rank %d has had no batch for %.0f s. It is waiting for %s.", rank, seconds, cause)
