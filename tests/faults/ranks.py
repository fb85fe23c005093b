"""Ranks as processes on hosts of their own, which go through some jobs again and again.

A rank reads a number of batches from its standard input. When it has had that many, it prints a `Report`.
"""

import itertools
import json
import logging
import select
import subprocess
import sys
import time
from typing import NamedTuple

from batchwell import BatchDataset
from batchwell._connect import connection, moves, replicas
from tests.faults.trainers import digest
from tests.support.data import ROOT
from tests.support.streams import NARROW

_STUCK_SECONDS = 300


class Report(NamedTuple):
    digests: list[str]
    longest_wait: float


def digests_of(address, rank, world_size, jobs):
    """A job is a spec and its number of epochs.

    Each gets a new dataset, since a state also counts what the dataset's earlier epochs gave.
    """
    for spec, epochs in jobs:
        dataset = BatchDataset(address, rank=rank, world_size=world_size, prefetch=0, **spec)
        for epoch in range(epochs):
            if epoch:
                dataset.set_epoch(epoch)
            yield from (digest(batch).hex() for batch in dataset)


class Rank:
    """A context manager. It checks every batch against `expected`, one pass's digests."""

    def __init__(self, host, address, rank, world_size, jobs, expected, log):
        self.host, self.batches, self._expected, self._log = host, 0, itertools.cycle(expected), log
        self._arguments = json.dumps([address, rank, world_size, jobs])

    def __enter__(self):
        command = [*self.host.prefix, sys.executable, "-m", "tests.faults.ranks", self._arguments]
        with self._log.open("w") as log:
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log}
            self._process = subprocess.Popen(command, cwd=ROOT, text=True, **pipes)
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.communicate()

    @property
    def log(self):
        return self._log.read_text()

    def ask_for(self, batches):
        print(batches, file=self._process.stdin, flush=True)

    def finish(self):
        """Wait for the batches that were asked for. Gives the longest that the rank waited for one."""
        has_output = select.select([self._process.stdout], [], [], _STUCK_SECONDS)[0]
        line = has_output and self._process.stdout.readline()
        assert line, f"{self.host.name} {'failed' if has_output else 'is stuck'}:\n{self.log[-4000:]}"
        report = Report(*json.loads(line))
        for got in report.digests:
            assert got == next(self._expected), f"batch {self.batches} of {self.host.name} has changed"
            self.batches += 1
        return report.longest_wait


def _train(address, rank, world_size, jobs):
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    # Or a whole epoch would arrive before a fault could strike it.
    connection._CHANNEL_OPTIONS += NARROW
    # Faults come far more often here than in a real job.
    moves.LOOK_SECONDS, replicas._SHUN_SECONDS = 1, 15
    coming = digests_of(address, rank, world_size, itertools.cycle(jobs))
    for line in sys.stdin:
        digests, longest = [], 0
        for _ in range(int(line)):
            asked = time.monotonic()
            digests.append(next(coming))
            longest = max(longest, time.monotonic() - asked)
        print(json.dumps(Report(digests, longest)), flush=True)


if __name__ == "__main__":
    _train(*json.loads(sys.argv[1]))
