"""Keep gRPC out of use while the process forks, as it does for a DataLoader's workers.

gRPC skips its own preparations for a fork while another thread is inside it. The child then inherits that
thread's locks, and hangs or aborts in its first call. So a fork first closes the client's channels, and their
calls go on afterwards on new ones.

When its last channel has closed, gRPC shuts down in threads of its own, and nothing tells when it is done.
The fork waits for that too.
"""

import atexit
import math
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import grpc

from batchwell._connect.failover import Reconnect
from batchwell._connect.stub import Stub
from batchwell._receive.prefetch import has_threads_of

# The shutdown takes a few milliseconds on an idle machine.
_SHUTDOWN_SECONDS = 0.25
# Forks come in bursts. Calls stay away this long after one, so that only the first fork has to wait.
_BURST_SECONDS = 0.1


class _Channels:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        # Held throughout a fork. Reentrant, since the garbage collector may close a stream at any moment.
        self._lock = threading.RLock()
        self._open: set[grpc.Channel] = set()
        # This one never connects. It spares gRPC a shutdown and a new start between epochs. The first fork
        # closes it for good, so that later ones need not wait for it.
        self._unused: grpc.Channel | None = None
        self._closed_at = self._forked_at = -math.inf

    @contextmanager
    def stub(self, open_channel: Callable[[], grpc.Channel]) -> Iterator[Stub]:
        """On a channel of its own. If a fork has closed that, the block's error becomes `Reconnect`.

        Make unary calls with `future`: closing a channel does not wait for a blocking call to leave gRPC.
        """
        process = os.getpid()
        with self._lock:
            if not self._unused:
                self._unused = grpc.insecure_channel("unix:unused")
                self._open.add(self._unused)
            self._open.add(channel := open_channel())
            stub = Stub(channel)  # On a closed channel, this would crash the process.
        try:
            yield stub
        except (grpc.RpcError, ValueError):  # The latter from a call that starts on a closed channel.
            if channel in self._open:
                raise
            while (seconds := self._rest_of_burst()) > 0:
                time.sleep(seconds)
            raise Reconnect from None
        finally:
            # The garbage collector may get here with locks that a fork needs, and so must not wait for one.
            if has_threads_of(process) and channel in self._open:
                self._close(channel)

    def before_fork(self) -> None:
        self._lock.acquire()
        for channel in list(self._open):
            self._close(channel)
        time.sleep(max(self._closed_at + _SHUTDOWN_SECONDS - time.monotonic(), 0))

    def after_fork(self) -> None:
        self._forked_at = time.monotonic()
        self._lock.release()

    def before_exit(self) -> None:
        """Let gRPC shut down before Python does."""
        if self._unused:
            self._close(self._unused)

    def _rest_of_burst(self) -> float:
        with self._lock:
            return self._forked_at + _BURST_SECONDS - time.monotonic()

    def _close(self, channel: grpc.Channel) -> None:
        with self._lock:
            if channel in self._open:
                self._open.remove(channel)
                channel.close()
                self._closed_at = time.monotonic()


CHANNELS = _Channels()
atexit.register(CHANNELS.before_exit)
os.register_at_fork(
    before=CHANNELS.before_fork, after_in_parent=CHANNELS.after_fork, after_in_child=CHANNELS.reset
)
