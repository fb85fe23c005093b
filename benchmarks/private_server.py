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


def private_server(corpora: Corpora, rounds: int) -> Iterator[tuple[str, str]]:
    """A first run has the tokenizer's files in the hub's cache, and nothing that batchwell made earlier."""
    for name, path, spec in (("text", corpora.text, TEXT), ("chats", corpora.chats, CHATS)):
        command = [sys.executable, "-c", _SCRIPT, json.dumps(spec | {"data": str(path)})]
        seconds: dict[str, list[float]] = {"first": [], "second": []}
        for _ in range(rounds):
            with tempfile.TemporaryDirectory(dir=corpora.scratch) as empty:
                caches = {"BATCHWELL_STORE": f"{empty}/store", "HF_ASSETS_CACHE": f"{empty}/assets"}
                environment = os.environ | caches | {"BATCHWELL_ADDRESS": ""}
                for times in seconds.values():
                    times.append(float(subprocess.check_output(command, env=environment)))
        for run, times in seconds.items():
            yield (
                f"{name}: from BatchDataset() to the first batch, in a script's {run} run",
                f"{statistics.median(times):.2f} s ({min(times):.2f} to {max(times):.2f})",
            )
