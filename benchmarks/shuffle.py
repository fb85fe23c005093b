"""How well each step mixes the shards of a sorted corpus, and how evenly a step's work is dealt."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from batchwell import BatchDataset
from benchmarks.cluster import new_redis, started
from benchmarks.corpora import CHATS, TEXT, Corpora
from benchmarks.costs import Figures
from benchmarks.shards import SUFFIXES, Shards

_STEP_ROWS = 512
_FIRST_STEPS = 20
_SHARD_BYTES = 2_000_000
# One row for each record.
_SPEC = TEXT | {"layout": "pad", "overlong": "truncate", "max_length": 2, "batch_size": _STEP_ROWS}
_OURS: dict[str, dict[str, Any]] = {
    "streaming, 32 MiB": {},
    "streaming, 256 MiB": {"shuffle_window": 256 << 20},
    "global, 32 MiB": {"order": "global"},
}
_ONLY_ON_ZSTD = {"legacy, 32 MiB": {"order": "legacy"}}


def shuffle(corpora: Corpora, rounds: int) -> Figures:
    shards = Shards(corpora.text, corpora.scratch, _SHARD_BYTES)
    every = np.repeat(np.arange(len(shards.records)), shards.records)
    rng = np.random.default_rng(0)
    perfect = np.mean([_distances(shards, _steps(rng.permutation(every))).mean() for _ in range(3)])
    yield "shuffle: a perfect one's mean distance from the true shares", f"{perfect:.3f}"
    yield "shuffle: perfect", _judge(shards, rng.permutation(every), perfect)
    for kind in SUFFIXES:
        folder = shards.folder(kind)
        with new_redis("4gb") as redis, started(corpora, TEXT, redis) as server:
            for name, keywords in (_OURS | _ONLY_ON_ZSTD if kind == "zstd" else _OURS).items():
                batches = BatchDataset(server.address, data=folder, **_SPEC | keywords)
                order = np.array(
                    [_shard_of(origin.file) for batch in batches for origin in batch.info.origins]
                )
                assert (np.bincount(order) == shards.records).all()
                yield f"shuffle, {kind}: {name}", _judge(shards, order, perfect)
        yield f"shuffle, {kind}: datasets streaming", _judge(shards, _datasets_order(folder, kind), perfect)


def balance(corpora: Corpora, rounds: int) -> Figures:
    several_windows = corpora.repeated(corpora.text, 60_000_000)
    for name, path, spec in (
        ("text, concat", several_windows, TEXT),
        ("text, concat, 8,192", several_windows, TEXT | {"max_length": 8192, "batch_size": 4}),
        ("chats, pack", corpora.chats, CHATS | {"layout": "pack"}),
    ):
        with started(corpora, spec) as server:
            figures = [
                _imbalance(server.address, spec | {"data": path, "order": o}) for o in ("legacy", "streaming")
            ]
        yield (
            f"{name}, 8 ranks: most attention work of a rank over the mean, legacy and streaming",
            ", ".join(f"{figure:.3f}" for figure in figures),
        )


def _imbalance(address: str, spec: dict[str, Any]) -> float:
    """The mean over the whole steps of an epoch."""
    ranks = [BatchDataset(address, rank=rank, world_size=8, **spec) for rank in range(8)]
    works = np.array(
        [
            [int((batch["cu_seq_lens_q"].long().diff() ** 2).sum()) for batch in step]
            for step in zip(*ranks, strict=True)
        ]
    )[:-1]
    return float(np.mean(works.max(axis=1) / works.mean(axis=1)))


def _shard_of(name: str) -> int:
    return int(re.findall(r"domain\d+-(\d+)\.", name)[-1])


def _datasets_order(folder: Path, kind: str) -> np.ndarray:
    """With a buffer of about as many bytes as our window has."""
    import datasets

    files = sorted(map(str, folder.iterdir()))
    stream = datasets.load_dataset(
        "parquet" if kind == "Parquet" else "json", data_files=files, streaming=True
    )
    records: Iterator[Any] = iter(stream["train"].shuffle(seed=0, buffer_size=12_000))
    return np.array([int(record["text"].partition(" ")[0]) for record in records])


def _steps(order: np.ndarray) -> np.ndarray:
    return order[: len(order) // _STEP_ROWS * _STEP_ROWS].reshape(-1, _STEP_ROWS)


def _distances(shards: Shards, steps: np.ndarray) -> np.ndarray:
    """The total-variation distance of each step's shares of the domains from those of the corpus."""
    true = np.bincount(shards.domain_of_shard, shards.records) / shards.records.sum()
    shares = np.array([np.bincount(shards.domain_of_shard[step], minlength=len(true)) for step in steps])
    return np.abs(shares / _STEP_ROWS - true).sum(axis=1) / 2


def _judge(shards: Shards, order: np.ndarray, perfect: float) -> str:
    """For each stretch: the fewest shards in a step, and the mean and the worst distance over `perfect`."""
    steps = _steps(order)
    count = len(steps)
    stretches = {
        "first": steps[:_FIRST_STEPS],
        "middle": steps[count * 45 // 100 : count * 55 // 100],
        "last tenth": steps[count * 9 // 10 :],
        "all": steps,
    }
    cells = []
    for name, some in stretches.items():
        ratios = _distances(shards, some) / perfect
        fewest = min(len(set(step)) for step in some.tolist())
        cells.append(f"{name} {fewest}, {ratios.mean():.2f}, {ratios.max():.2f}")
    return "; ".join(cells)
