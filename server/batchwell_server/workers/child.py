"""Start a worker's process. This module imports little, so that a worker can start before the rest loads."""

import os
import socket
import subprocess
import sys
from contextlib import suppress
from typing import NamedTuple

# Room for whole answers, so that a worker goes on to its next call while the server is busy.
BUFFER_BYTES = 4 << 20


class Program(NamedTuple):
    # For the log, and for the list of processes.
    name: str
    # A module to import or a "module:function" to call, before the first call.
    preload: str


class Child(NamedTuple):
    process: subprocess.Popen[bytes]
    channel: socket.socket


def start_child(program: Program) -> Child:
    ours, theirs = socket.socketpair()
    with theirs:
        for end in (ours, theirs):
            with suppress(OSError):
                end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, BUFFER_BYTES)
        arguments = (str(theirs.fileno()), program.preload, program.name)
        try:
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", "batchwell_server.workers.process", *arguments],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
                start_new_session=True,
            )
        except BaseException:
            ours.close()
            raise
    return Child(process, ours)
