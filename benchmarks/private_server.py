"""How long a script waits for its first batch when it starts a private server."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator

from benchmarks.corpora import CHATS, TEXT, Corpora

# It prints the seconds to the first batch. It reads on, so that the store has all tokens for the next run.
_SCRIPT = """
import json, sys, time
from batchwell import BatchDataset

start = time.perf_counter()
batches = iter(BatchDataset(**json.loads(sys.argv[1])))
next(batches)
print(time.perf_counter() - start)
for _ in batches:
    pass
"""
# The runs of a round, in order, and the store that each uses.
_STORES = {"with a new tokenizer": "first", "with new data": "second", "with stored tokens": "second"}


def private_server(corpora: Corpora, rounds: int) -> Iterator[tuple[str, str]]:
    """The tokenizer's files are in the hub's cache throughout."""
    for name, path, spec in (("text", corpora.text, TEXT), ("chats", corpora.chats, CHATS)):
        command = [sys.executable, "-c", _SCRIPT, json.dumps(spec | {"data": str(path)})]
        seconds: dict[str, list[float]] = {run: [] for run in _STORES}
        for _ in range(rounds):
            with tempfile.TemporaryDirectory(dir=corpora.scratch) as empty:
                environment = os.environ | {"HF_ASSETS_CACHE": f"{empty}/assets", "BATCHWELL_ADDRESS": ""}
                for run, store in _STORES.items():
                    environment["BATCHWELL_STORE"] = f"{empty}/{store}"
                    seconds[run].append(float(subprocess.check_output(command, env=environment)))
        for run, times in seconds.items():
            yield (
                f"{name}: from BatchDataset() to the first batch, {run}",
                f"{statistics.median(times):.2f} s ({min(times):.2f} to {max(times):.2f})",
            )
