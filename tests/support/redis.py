"""Real Redis servers, on loopback or on a host of a test's `Network`."""

import subprocess
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from tests.support.ports import free_port
from tests.support.waiting import wait_until


class Redis:
    """`redis-server` with the given arguments. `stop` and `start` keep the port and lose the data."""

    def __init__(self, *args, host=None):
        self.args = [str(arg) for arg in args]
        self.host, self._ip, self.port = host, host.ip if host else "127.0.0.1", 6379 if host else free_port()
        self.url = f"redis://{self._ip}:{self.port}"
        options = dict(zip(self.args, self.args[1:], strict=False))
        self.client = redis.Redis(
            self._ip,
            self.port,
            password=options.get("--requirepass"),
            socket_timeout=10,
            retry=Retry(NoBackoff(), 0),
        )

    def __enter__(self):
        self._folder = tempfile.TemporaryDirectory(prefix="redis-")
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()
        self._folder.cleanup()

    def start(self):
        log = Path(self._folder.name, "redis.log")
        place = ["--bind", self._ip, "--port", str(self.port), "--dir", log.parent, "--logfile", log]
        command = ["redis-server", *place, "--save", "", *self.args]
        if self.host:
            command = [*self.host.prefix, *command, "--protected-mode", "no"]
        self.process = subprocess.Popen(command)
        deadline = time.monotonic() + 30
        while self.process.poll() is None and time.monotonic() < deadline:
            try:
                self.client.ping()
                return
            except redis.ConnectionError:
                time.sleep(0.01)
        self.stop()
        raise RuntimeError(f"redis-server did not start:\n{log.read_text() if log.exists() else self.args}")

    def stop(self):
        self.client.close()
        self.process.kill()
        self.process.wait()


@contextmanager
def redis_cluster(*args):
    """The three nodes of a Redis Cluster that is ready."""
    with ExitStack() as stack:
        buses = [free_port() for _ in range(3)]
        nodes = [
            stack.enter_context(Redis("--cluster-enabled", "yes", "--cluster-port", bus, *args))
            for bus in buses
        ]
        for index, node in enumerate(nodes):
            first, stop = 16384 * index // 3, 16384 * (index + 1) // 3
            node.client.execute_command("CLUSTER", "ADDSLOTS", *range(first, stop))
            node.client.execute_command("CLUSTER", "MEET", "127.0.0.1", nodes[0].port, buses[0])
        wait_until(lambda: all(node.client.cluster("INFO")["cluster_state"] == "ok" for node in nodes), 60)
        yield nodes
