"""What runs inside a worker: take calls from the socket and answer them, until the socket closes.

Calls run in order, one at a time. But while a call waits for a slow file, calls of other jobs may overtake
it. Each call then has its own thread. Only the thread that holds the `computing` lock runs, so the called
code needs no locks.
"""

import ctypes
import os
import pickle
import pkgutil
import select
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass

from batchwell.errors import BatchwellError
from batchwell_server.core import reads
from batchwell_server.workers.messages import FROM_WORKER, PRELOAD, REPORT, TO_WORKER, Read, Report
from batchwell_server.workers.tuning import tune_process

# A call is a slow reader from its first remote read on, or once its local reads have taken this long.
_SLOW_READ_SECONDS = 0.1
# Jobs whose slow files one worker can wait for at once.
_THREADS = 64
_PR_SET_PDEATHSIG = 1


@dataclass(eq=False)
class _Request:
    runner: "_Runner"
    call_id: int
    job: int
    message: bytes
    started: bool = False
    abandoned: bool = False
    is_slow_reader: bool = False
    read_seconds: float = 0
    # The file that it is reading now, and since when.
    open_read: tuple[str, float] | None = None

    def begin_read(self, name: str, remote: bool) -> None:
        self.open_read = name, time.monotonic()
        self.runner.computing.release()
        if remote and not self.is_slow_reader:
            self.is_slow_reader = True
            self.runner.report_and_schedule()

    def end_read(self) -> None:
        assert self.open_read
        self.read_seconds += time.monotonic() - self.open_read[1]
        self.open_read = None
        self.runner.computing.acquire()

    def current_read(self) -> Read | None:
        read = self.open_read
        return Read(read[0], time.monotonic() - read[1]) if read else None


class _Runner:
    def __init__(self, channel: socket.socket) -> None:
        self.computing = threading.Lock()
        self._channel = channel
        # The requests not yet answered, in the order of arrival. `_lock` guards them and the sending of
        # answers.
        self._requests: dict[int, _Request] = {}
        self._lock = threading.Lock()
        self._threads = ThreadPoolExecutor(_THREADS, "call")

    def listen(self) -> None:
        socket_events = select.poll()
        socket_events.register(self._channel, select.POLLIN)
        while True:
            if socket_events.poll(1000 * _SLOW_READ_SECONDS if self._requests else None):
                call_id, job, size = TO_WORKER.unpack(self._receive(TO_WORKER.size))
                message = self._receive(size)
                with self._lock:
                    if size:
                        self._requests[call_id] = _Request(self, call_id, job, message)
                    elif call_id in self._requests:
                        self._requests[call_id].abandoned = True
            self.report_and_schedule()

    def report_and_schedule(self) -> None:
        """Report slow readers to the server, and start a call that may overtake them."""
        with self._lock:
            slow = {}
            for request in self._requests.values():
                read = request.current_read()
                if request.read_seconds + (read.seconds if read else 0) >= _SLOW_READ_SECONDS:
                    request.is_slow_reader = True
                if request.is_slow_reader:
                    slow[request.call_id] = read
            if slow:
                self.send(REPORT, pickle.dumps(Report(slow, self.computing.locked())))
            if following := self._take_next():
                self._threads.submit(self._work, following)

    def send(self, call_id: int, message: bytes) -> None:
        self._channel.sendall(FROM_WORKER.pack(call_id, len(message)) + message)

    def _receive(self, size: int) -> bytes:
        data = b""
        while len(data) < size:
            if not (piece := self._channel.recv(size - len(data), socket.MSG_WAITALL)):
                raise ConnectionError
            data += piece
        return data

    def _take_next(self) -> _Request | None:
        """The next call to start. A job's calls stay in order, since each may reuse the last one's file."""
        started = [request for request in self._requests.values() if request.started]
        if all(request.is_slow_reader for request in started):
            busy_jobs = {request.job for request in started}
            for request in self._requests.values():
                if request.job not in busy_jobs:
                    request.started = True
                    return request
        return None

    def _work(self, request: _Request | None) -> None:
        try:
            while request:
                reads.watcher.set(request)
                with self.computing:
                    answer = _answer(_run, request.message)
                with self._lock:
                    self.send(request.call_id, answer)
                    del self._requests[request.call_id], answer
                    request = self._take_next()
        except ConnectionError:
            os._exit(0)
        except BaseException:  # Such as a panic in Rust. The server replaces this process.
            traceback.print_exc()
            os._exit(1)


def serve(channel: socket.socket, preload: str) -> None:
    tune_process()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if sys.platform == "linux":
        # Have the kernel kill this process when the server dies, even during a call that holds the GIL.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    runner = _Runner(channel)
    with suppress(ConnectionError):
        runner.send(PRELOAD, _answer(_preload, preload))
        runner.listen()
    os._exit(0)  # Without waiting for the threads.


def _preload(name: str) -> None:
    if callable(found := pkgutil.resolve_name(name)):
        found()


def _run(call: bytes) -> object:
    reads.stop_if_abandoned()
    function, args = pickle.loads(call)
    return function(*args)


def _answer(function: Callable[..., object], *args: object) -> bytes:
    """A result and an error, at least one of which is None."""
    try:
        return pickle.dumps((function(*args), None), pickle.HIGHEST_PROTOCOL)
    except reads.Abandoned:
        return pickle.dumps((None, None))
    except Exception as error:
        return pickle.dumps((None, _picklable(error)))


def _picklable(error: Exception) -> Exception:
    """A copy of the error that survives pickling. Unless it is meant for users, it gets the traceback."""
    try:
        copy: Exception = pickle.loads(pickle.dumps(error))
    except Exception:
        copy = RuntimeError(f"{type(error).__name__}: {error}")
    if not isinstance(copy, BatchwellError):
        copy.add_note("In a worker:\n" + "".join(traceback.format_exception(error)).rstrip())
    return copy


if __name__ == "__main__":
    serve(socket.socket(fileno=int(sys.argv[1])), sys.argv[2])
