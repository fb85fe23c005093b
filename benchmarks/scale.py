"""Whether time and memory stay flat as a source grows. It needs 13 GB of scratch space."""

import time
from pathlib import Path
from typing import Any

from batchwell import BatchDataset
from benchmarks.cluster import peak_memory, started
from benchmarks.corpora import CHATS, TEXT, Corpora
from benchmarks.costs import Figures

_GB = 10**9


def scale(corpora: Corpora, rounds: int) -> Figures:
    for name, path, spec in (
        ("1 GB of text", corpora.repeated(corpora.text, _GB), TEXT),
        ("10 GB of text", corpora.repeated(corpora.text, 10 * _GB), TEXT),
        ("10,000 files of text", corpora.scattered(corpora.text, files=10_000, lines=30), TEXT),
        ("1 GB of chats", corpora.repeated(corpora.chats, _GB), CHATS | {"layout": "pack"}),
    ):
        spec = spec | {"data": path}
        with started(corpora, spec) as server, peak_memory(server) as peak:
            start = time.perf_counter()
            batches = BatchDataset(server.address, **spec)
            states = [batch.info.state for batch in batches if batch.info.step % 100 == 0]
            seconds = time.perf_counter() - start
        yield (
            f"{name}: a cold pass, peak memory of the server",
            f"{seconds * _GB / _size(path):.1f} s a GB, {peak[0] / _GB:.2f} GB",
        )
        first, resumed = (
            _first_batch(corpora, spec, state) for state in (None, states[len(states) * 9 // 10])
        )
        yield f"{name}: first batch, first batch of a resume at 90%", f"{first:.2f} s, {resumed:.2f} s"


def _first_batch(corpora: Corpora, spec: dict[str, Any], state: dict[str, Any] | None) -> float:
    with started(corpora, spec) as server:
        start = time.perf_counter()
        dataset = BatchDataset(server.address, **spec)
        if state:
            dataset.load_state_dict(state)
        next(iter(dataset))
        return time.perf_counter() - start


def _size(path: Path) -> int:
    return sum(file.stat().st_size for file in (path.iterdir() if path.is_dir() else [path]))
