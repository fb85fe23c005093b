"""Keep a fork, such as a DataLoader's, from landing in the middle of gRPC's shutdown.

When its last channel has closed, gRPC shuts down in threads of its own, and nothing tells when it is done.
A child that is forked meanwhile inherits their locks, and hangs for ever in its first call.
"""

import math
import os
import time

# The shutdown takes a few milliseconds on an idle machine.
_SHUTDOWN_SECONDS = 0.25

_closed_at = -math.inf


def note_closed_channel() -> None:
    global _closed_at
    _closed_at = time.monotonic()


def _await_shutdown() -> None:
    time.sleep(max(_closed_at + _SHUTDOWN_SECONDS - time.monotonic(), 0))


os.register_at_fork(before=_await_shutdown)
