"""What runs inside a worker: read a call from the socket, answer it, and again until the socket closes.

Messages are pickles, each after its length. They pass only between a server and its own children.
"""

import ctypes
import pickle
import pkgutil
import signal
import socket
import struct
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress

from batchwell.errors import BatchwellError
from batchwell_server.workers.tuning import tune_process

LENGTH = struct.Struct("<Q")

_PR_SET_PDEATHSIG = 1


def serve(channel: socket.socket, preload: str) -> None:
    tune_process()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if sys.platform == "linux":
        # Even in the middle of a call. Elsewhere a worker ends when it next finds the socket closed.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    with suppress(ConnectionError), channel.makefile("rb") as calls:
        _answer(channel, _preload, preload)
        while header := calls.read(LENGTH.size):
            _answer(channel, _run, calls.read(*LENGTH.unpack(header)))


def _preload(name: str) -> None:
    if callable(found := pkgutil.resolve_name(name)):
        found()


def _run(call: bytes) -> object:
    function, args = pickle.loads(call)
    return function(*args)


def _answer(channel: socket.socket, function: Callable[..., object], *args: object) -> None:
    """Send a result and an error, one of which is None."""
    try:
        answer = pickle.dumps((function(*args), None), pickle.HIGHEST_PROTOCOL)
    except Exception as error:
        answer = pickle.dumps((None, _portable(error)))
    channel.sendall(LENGTH.pack(len(answer)) + answer)


def _portable(error: Exception) -> Exception:
    """The error as it survives pickling, with its traceback unless it is one that users are meant to read."""
    try:
        copy: Exception = pickle.loads(pickle.dumps(error))
    except Exception:
        copy = RuntimeError(f"{type(error).__name__}: {error}")
    if not isinstance(copy, BatchwellError):
        copy.add_note("In a worker:\n" + "".join(traceback.format_exception(error)).rstrip())
    return copy


if __name__ == "__main__":
    serve(socket.socket(fileno=int(sys.argv[1])), sys.argv[2])
