"""How long a trainer has waited for batches, and a warning when one is late."""

import logging
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TypeVar

Item = TypeVar("Item")

# The next warning comes when the same wait has doubled.
LATE_SECONDS = 30.0

_log = logging.getLogger("batchwell")


@dataclass
class Waiting:
    """The trainer's thread waits. Any thread may ask for how long, or say what the cause is."""

    # The waits that are over, and the start of the one under way. One value, so that threads see both change.
    _times: tuple[float, float | None] = (0.0, None)
    _warn_at: float = 0.0

    @property
    def seconds(self) -> float:
        past, since = self._times
        return past if since is None else past + time.perf_counter() - since

    def timed(self, items: Iterator[Item]) -> Iterator[Item]:
        """The same items. The time until each comes is a wait."""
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
