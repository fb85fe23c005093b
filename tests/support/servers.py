"""Real `batchwell serve` processes on loopback."""

import os
import re
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

# For tests that run beside libraries which are too old for the server.
PYTHON = os.environ.get("TEST_SERVER_PYTHON", sys.executable)


class Server:
    """A context manager. `stop` and `start` keep the address. `host` is one of a test's `Network`."""

    def __init__(self, *flags, data_root, env=None, host=None):
        self.flags = [str(flag) for flag in flags]
        self.data_root = Path(data_root)
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("BATCHWELL_")}
        self.env = inherited | (env or {})
        self.address = f"{host.ip}:50051" if host else "127.0.0.1:0"
        self.host, self._earlier_logs = host, ""

    def __enter__(self):
        self._scratch = tempfile.TemporaryDirectory(prefix="server-")
        self._log = Path(self._scratch.name, "log")
        self._log.touch()
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()
        self._scratch.cleanup()

    @property
    def log(self):
        """Of the latest start."""
        return self._log.read_text()

    @property
    def full_log(self):
        return self._earlier_logs + self.log

    def check_log(self):
        """Fails on a traceback. The message ends near it, since a short report keeps only a message's end."""
        before, traceback, after = self.full_log.partition("Traceback")
        if traceback:
            raise AssertionError(f"The server logged a traceback:\n{before[-600:]}{traceback}{after[:2000]}")

    def start(self):
        self._earlier_logs = self.full_log
        # A flag that is given again among `self.flags` wins, and a further data root is added.
        defaults = ["--listen", self.address, "--metrics", "127.0.0.1:0", "--workers", "2"]
        command = [PYTHON, "-m", "batchwell_server", "serve", "--data-root", self.data_root]
        if self.host:
            command = [*self.host.prefix, *command]
            defaults += ["--metrics", f"{self.host.ip}:9090", "--insecure"]
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                [*command, *defaults, *self.flags],
                stdout=log,
                stderr=log,
                env=self.env | {"TMPDIR": self._scratch.name},
            )
        deadline = time.monotonic() + 120
        while not (listening := re.search(r"Listening on (\S+)\n", self.log)):
            if self.process.poll() is not None or time.monotonic() > deadline:
                self.process.kill()
                raise RuntimeError(f"The server did not start:\n{self.log}")
            time.sleep(0.02)
        self.address = listening[1]
        self.metrics_url = re.search(r"Metrics at (\S+)", self.log)[1]

    def stop(self):
        self.process.terminate()
        try:
            self.process.wait(60)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()

    def metric(self, name, **labels):
        """The sum of the samples that have this name and these labels."""
        with urllib.request.urlopen(self.metrics_url, timeout=30) as response:
            families = text_string_to_metric_families(response.read().decode())
        samples = (sample for family in families for sample in family.samples)
        return sum(s.value for s in samples if s.name == name and labels.items() <= s.labels.items())
