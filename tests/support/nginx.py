"""A real nginx with deploy/nginx.conf, on a host of a test's network."""

import socket
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil

from tests.support.data import ROOT
from tests.support.waiting import wait_until

PORT = 50051
_MAIN = """
daemon off;
pid nginx.pid;
user root;
worker_shutdown_timeout 1s;
events {}
http {
    access_log off;
    client_body_temp_path bodies;
    include %s;
}
"""


class Nginx:
    """A context manager. Its backends are the hosts with the name "batchwell"."""

    def __init__(self, host):
        self.host, self.address = host, f"{host.name}:{PORT}"

    def __enter__(self):
        self._folder = tempfile.TemporaryDirectory(prefix="nginx-")
        Path(self._folder.name, "main.conf").write_text(_MAIN % (ROOT / "deploy/nginx.conf"))
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()
        self._folder.cleanup()

    def start(self):
        command = ["nginx", "-p", self._folder.name, "-c", "main.conf", "-e", "error.log"]
        self.process = subprocess.Popen([*self.host.prefix, *command])
        wait_until(self._is_listening)

    def stop(self):
        master = psutil.Process(self.process.pid)
        master.suspend()  # Or it would replace the workers.
        for process in [*master.children(), master]:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self.process.wait()

    def _is_listening(self):
        assert self.process.poll() is None, Path(self._folder.name, "error.log").read_text()
        with socket.socket() as probe:
            return probe.connect_ex((self.host.ip, PORT)) == 0
