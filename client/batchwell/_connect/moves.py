"""When an open stream should move, so that ranks spread over replicas that were added or have come back."""

import math
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from batchwell._connect.failover import Reconnect
from batchwell._connect.replicas import Replica, Replicas
from batchwell.errors import BatchwellError

LOOK_SECONDS = 30.0


class Move:
    """A stream leaves its replica only for one that has just resolved its spec, and so is ready for it."""

    def __init__(
        self, replicas: Replicas, rank: int, current: Replica, prepare: Callable[[Replica], object]
    ) -> None:
        self._replicas, self._rank, self._current, self._prepare = replicas, rank, current, prepare
        self._next_look = math.inf if replicas.private else time.monotonic() + LOOK_SECONDS
        self._target: Replica | None = None

    def target(self) -> Replica | None:
        """Where to go now. It never waits: a thread looks the names up, and asks the replica."""
        if not self._target and time.monotonic() >= self._next_look:
            self._next_look = math.inf
            threading.Thread(target=self._look, name="batchwell-move", daemon=True).start()
        return self._target

    def _look(self) -> None:
        own = self._replicas.own(self._rank)
        if own != self._current and not self._replicas.is_shunned(own):
            with suppress(BatchwellError, Reconnect):
                self._prepare(own)
                self._target = own
        self._next_look = time.monotonic() + LOOK_SECONDS
