"""Fork at random moments while the client's threads are busy. Every child must get the right batch."""

import argparse
import faulthandler
import itertools
import logging
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from pathlib import Path

from batchwell import BatchDataset
from tests.support.data import GPT2, write_jsonl
from tests.support.servers import Server

HANG_SECONDS = 60
STEPS = 40
# A fork spends most of its time waiting, so several parents fork side by side.
PARENTS = 8


class Parent:
    def __init__(self, address, folder):
        data = Path(folder, f"{os.getpid()}.jsonl")
        write_jsonl(data, [{"text": f"Record {number} of many."} for number in range(2 * STEPS)])
        spec = {"data": str(data), "tokenizer": GPT2, "task": "causal", "max_length": 16, "batch_size": 2}
        self._make = partial(BatchDataset, address, shuffle=False, **spec)
        self._expected = [batch["input_ids"].tolist() for batch in self._make()]
        self._done = threading.Event()

    def fork(self, count):
        """How many children were fine, hung or failed.

        The first half of the forks meet no lasting stream, since that keeps gRPC from shutting down.
        """
        outcomes, busy = Counter(), []
        with ThreadPoolExecutor() as threads:
            try:
                for work, forks in [(self._open_and_close, count // 2), (self._stream, count - count // 2)]:
                    busy.append(threads.submit(work))
                    for _ in range(forks):
                        time.sleep(random.uniform(0, 0.3))
                        outcomes[self._fork_once()] += 1
            finally:
                self._done.set()
        for one in busy:
            one.result()
        return outcomes

    def _fork_once(self):
        if not (child := os.fork()):
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(HANG_SECONDS)
            try:
                self._check(steps=1)
                os._exit(0)
            except BaseException:
                sys.excepthook(*sys.exc_info())
                os._exit(1)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        return {0: "fine", -signal.SIGALRM: "hung"}.get(status, "failed")

    def _check(self, steps):
        got = [batch["input_ids"].tolist() for batch in itertools.islice(self._make(), steps)]
        assert got == self._expected[:steps]

    def _stream(self):
        for batch, expected in zip(self._make(repeat=True), itertools.cycle(self._expected)):
            assert batch["input_ids"].tolist() == expected
            if self._done.wait(0.002):
                return

    def _open_and_close(self):
        """As at the ends of epochs. The longer pauses let gRPC shut down."""
        while not self._done.wait(random.choice([0, 0, 0.02, 0.3])):
            self._check(steps=random.choice([1, STEPS]))
            assert self._make().vocab_size == 50257


def _as_parent(address, folder, count):
    """A parent that hangs or crashes prints its stacks, and ends the whole run."""
    faulthandler.enable()
    faulthandler.dump_traceback_later(5 * HANG_SECONDS + 5 * count, exit=True)
    return Parent(address, folder).fork(count)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--forks", type=int, default=2000)
    total = parser.parse_args().forks
    logging.getLogger("batchwell").setLevel(logging.ERROR)
    with (
        tempfile.TemporaryDirectory(prefix="forks-") as scratch,
        Server("--workers", 1, data_root=scratch) as server,
        ProcessPoolExecutor(PARENTS, multiprocessing.get_context("fork")) as parents,
    ):
        shares = [len(range(number, total, PARENTS)) for number in range(PARENTS)]
        outcomes = sum(parents.map(partial(_as_parent, server.address, scratch), shares), Counter())
    print(f"{total} forks: {outcomes['fine']} fine, {outcomes['hung']} hung, {outcomes['failed']} failed")
    sys.exit(outcomes["fine"] != total)
