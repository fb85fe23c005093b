"""One side of `release.py`. It runs on an earlier release's files too, so it uses only what those have.

Each line of its input says what is cached. It answers with the tokens per second.
"""

import itertools
import sys
import tempfile
import time
from pathlib import Path

import batchwell
from benchmarks.cluster import count_tokens, cpu_seconds, started
from benchmarks.corpora import CHATS, MLM, TEXT, Corpora

WORKS = {"text": ("text", TEXT), "chats": ("chats", CHATS), "mlm": ("text", MLM)}
_TURN_SECONDS = 0.2
_PAUSE_SECONDS = 0.05


def answer(corpora: Corpora, work: str, copies: int) -> None:
    corpus, spec = WORKS[work]
    path = getattr(corpora, corpus)
    path = corpora.repeated(path, copies * path.stat().st_size) if copies > 1 else path
    with started(corpora, spec) as server:
        dataset, epochs = batchwell.BatchDataset(server.address, data=path, **spec), itertools.count(1)
        for cached in map(str.strip, sys.stdin):
            start, tokens = time.perf_counter(), 0
            if cached == "cold":
                tokens = count_tokens(dataset)
            while cached in ("warm", "new epoch") and time.perf_counter() - start < _TURN_SECONDS:
                dataset.set_epoch(0 if cached == "warm" else next(epochs))
                tokens += count_tokens(dataset)
            rate = tokens / (time.perf_counter() - start)
            # A full Redis would spare the later turns the storing of their batches.
            if cached == "new epoch" and (keys := server.redis.client.keys("batchwell:run:*")):
                server.redis.client.delete(*keys)
            # The server must be idle before another side's turn.
            if cached in ("ready", "cold"):
                cpu_seconds(server)
            time.sleep(_PAUSE_SECONDS)
            print(rate, flush=True)


if __name__ == "__main__":
    assert Path(batchwell.__file__).is_relative_to(Path.cwd()), batchwell.__file__
    folder = Path(sys.argv[3])
    with tempfile.TemporaryDirectory(prefix="bench-") as scratch:
        answer(
            Corpora(folder / "text.jsonl", folder / "chats.jsonl", Path(scratch)),
            sys.argv[1],
            int(sys.argv[2]),
        )
