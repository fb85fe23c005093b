"""Show the first pass of order="global": a bar in a terminal, and else a line in the log now and then."""

import logging
import sys
import time

_SECONDS_BETWEEN_LINES = 10
_WIDTH = 30
_WHAT = 'Tokenizing the data once for order="global"'

_log = logging.getLogger("batchwell")


class IndexingBar:
    def __init__(self) -> None:
        self._next_line = 0.0

    def show(self, progress: float) -> None:
        if sys.stderr and sys.stderr.isatty():
            bar = ("#" * int(progress * _WIDTH)).ljust(_WIDTH, "-")
            print(
                f"\r{_WHAT} [{bar}] {progress:4.0%}", end="\n" * (progress >= 1), file=sys.stderr, flush=True
            )
        elif progress >= 1 or time.monotonic() >= self._next_line:
            self._next_line = time.monotonic() + _SECONDS_BETWEEN_LINES
            # As a warning, since Python shows nothing less by default, and the wait needs an explanation.
            _log.warning("%s: %.0f%%", _WHAT, 100 * progress)
