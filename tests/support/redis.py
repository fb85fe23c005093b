"""Real Redis servers on loopback."""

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

    def __init__(self, *args):
        self.args = [str(arg) for arg in args]
        self.port = free_port()
        self.url = f"redis://127.0.0.1:{self.port}"
        options = dict(zip(self.args, self.args[1:], strict=False))
        self.client = redis.Redis(
            "127.0.0.1",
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
        place = ["--bind", "127.0.0.1", "--port", str(self.port), "--dir", log.parent, "--logfile", log]
        self.process = subprocess.Popen(["redis-server", *place, "--save", "", *self.args])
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
