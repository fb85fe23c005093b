"""The private server, which a process starts for itself when it is given no address."""

import atexit
import contextlib
import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

from batchwell.errors import BatchwellError

_SERVER_MODULES = ("batchwell_server", "fastokens", "grpc_health", "msgspec", "redis", "transformers")
_LONGEST_SOCKET_FOLDER = 60  # A socket's whole path must fit about 100 bytes.
_STOP_SECONDS = 5


class PrivateServer:
    """A handle on the server of this process and working folder. It starts warming up at once.

    A copy in another process, such as a DataLoader worker, uses the same server while that is there.
    """

    def __init__(self) -> None:
        self._folder = os.getcwd()
        self._owner = os.getpid()
        self._socket = _process_in(self._folder).socket

    def address(self) -> str:
        """Wait until the server listens. One that has died is started again."""
        if self._owner == os.getpid() or not self._socket.parent.exists():
            process = _process_in(self._folder)
            process.wait_until_ready()
            self._owner, self._socket = os.getpid(), process.socket
        return f"unix:{self._socket}"


class _Process:
    def __init__(self, folder: str) -> None:
        if missing := [name for name in _SERVER_MODULES if not importlib.util.find_spec(name)]:
            raise BatchwellError(
                f"No address was given, and a private server can't start without {', '.join(missing)}. "
                "Pass a server's address, set BATCHWELL_ADDRESS, or install batchwell with its "
                'server extra: pip install "PATH_TO_BATCHWELL[server]".'
            )
        fits = len(os.fsencode(tempfile.gettempdir())) <= _LONGEST_SOCKET_FOLDER
        self.socket = Path(tempfile.mkdtemp(prefix="batchwell-", dir=None if fits else "/tmp"), "socket")
        self._folder = folder
        self._lock = threading.Lock()
        self._start()

    def _start(self) -> None:
        self.socket.unlink(missing_ok=True)
        self._ready = False
        self.child = subprocess.Popen(
            [sys.executable, "-m", "batchwell_server", "private", str(self.socket)],
            cwd=self._folder,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
            start_new_session=True,  # Ctrl-C is for the trainer, which may want to go on.
        )

    def wait_until_ready(self) -> None:
        with self._lock:
            if self.child.poll() is not None:
                self.close_pipes()
                self._start()
            self._ready = self._ready or any(line.strip() == b"ready" for line in self.child.stdout or ())
            if not self._ready:
                raise BatchwellError(
                    f"The private server ended with status {self.child.wait()} before it was ready. "
                    "Its reason is above, on stderr."
                )

    def close_pipes(self) -> None:
        """The server ends when no process holds its stdin, however its owner dies."""
        for pipe in (self.child.stdin, self.child.stdout):
            if pipe:
                pipe.close()

    def stop(self) -> None:
        self.close_pipes()
        if self._ready:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.child.wait(_STOP_SECONDS)
        self.child.kill()
        self.child.wait()
        shutil.rmtree(self.socket.parent, ignore_errors=True)


_processes: dict[str, _Process] = {}
_processes_lock = threading.Lock()


def _process_in(folder: str) -> _Process:
    with _processes_lock:
        if folder not in _processes:
            _processes[folder] = _Process(folder)
        return _processes[folder]


@atexit.register
def _stop_all() -> None:
    while _processes:
        _processes.popitem()[1].stop()


def _disown_all() -> None:
    global _processes_lock
    _processes_lock = threading.Lock()
    while _processes:
        _processes.popitem()[1].close_pipes()


os.register_at_fork(after_in_child=_disown_all)
