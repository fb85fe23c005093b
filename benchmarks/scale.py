"""Whether time and memory stay flat as a source grows. It needs 13 GB of scratch space."""

import gzip
import tempfile
import time
from itertools import islice
from pathlib import Path
from typing import Any

from batchwell import BatchDataset
from benchmarks.cluster import peak_memory, started
from benchmarks.corpora import CHATS, TEXT, Corpora
from benchmarks.costs import Figures
from benchmarks.shards import Shards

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


def scale_shards(corpora: Corpora, rounds: int) -> Figures:
    """1,000 zstd shards of 10 MB, which are copies of 16."""
    originals = sorted(
        Shards(corpora.text, corpora.scratch, 10_000_000, domains=(16,)).folder("zstd").iterdir()
    )
    (folder := corpora.scratch / "1000-shards").mkdir(exist_ok=True)
    for number in range(1000):
        if not (path := folder / f"{number:04}.jsonl.zst").exists():
            path.hardlink_to(originals[number % len(originals)])
    spec = TEXT | {"data": folder}
    firsts = sorted(_first_batch(corpora, spec, None) for _ in range(rounds))
    yield "10 GB in 1,000 zstd shards: first batch", ", ".join(f"{first:.2f} s" for first in firsts)
    with tempfile.TemporaryDirectory(dir=corpora.scratch) as store:
        with started(corpora, spec, flags=("--store", store)) as server, peak_memory(server) as peak:
            start = time.perf_counter()
            *_, last = (batch.info for batch in islice(BatchDataset(server.address, **spec), 16_000))
            rate = (last.step + 1) * last.tokens / (time.perf_counter() - start)
        yield (
            "its first GB, cold: tokens a second, peak memory",
            f"{rate / 1e6:.1f} M, {peak[0] / _GB:.2f} GB",
        )
        cold, stored = (_first_batch(corpora, spec, last.state, flags) for flags in ((), ("--store", store)))
        yield (
            "a resume there: first batch with nothing cached, with the store",
            f"{cold:.2f} s, {stored:.2f} s",
        )


def global_order(corpora: Corpora, rounds: int) -> Figures:
    """Six gzip shards, with the tokens in a store."""
    member = gzip.compress(text := corpora.text.read_bytes(), 1)
    for size in (_GB, 10 * _GB):
        with tempfile.TemporaryDirectory(dir=corpora.scratch) as scratch:
            (folder := Path(scratch, "shards")).mkdir()
            with (folder / "0.jsonl.gz").open("wb") as file:
                file.writelines([member] * (copies := round(size / 6 / len(text))))
            for number in range(1, 6):
                (folder / f"{number}.jsonl.gz").hardlink_to(folder / "0.jsonl.gz")
            spec = TEXT | {"data": folder, "order": "global", "layout": "pack", "overlong": "truncate"}
            with started(corpora, TEXT, flags=("--store", Path(scratch, "store"))) as server:
                with peak_memory(server) as peak:
                    start, first = time.perf_counter(), 0.0
                    for _ in (dataset := BatchDataset(server.address, **spec)):
                        first = first or time.perf_counter() - start
                assert dataset.stats()["delivered"] == 6 * copies * text.count(b"\n")
                seconds = time.perf_counter() - start
        yield (
            f"global, {6 * copies * len(text) / _GB:.1f} GB in six shards: first batch, epoch, peak memory",
            f"{first:.0f} s, {seconds:.0f} s, {peak[0] / _GB:.2f} GB",
        )


def _first_batch(
    corpora: Corpora, spec: dict[str, Any], state: dict[str, Any] | None, flags: tuple[object, ...] = ()
) -> float:
    with started(corpora, spec, flags=flags) as server:
        start = time.perf_counter()
        dataset = BatchDataset(server.address, **spec)
        if state:
            dataset.load_state_dict(state)
        next(iter(dataset))
        return time.perf_counter() - start


def _size(path: Path) -> int:
    return sum(file.stat().st_size for file in (path.iterdir() if path.is_dir() else [path]))
