"""Real tokens a second, in the trainer's process, for batchwell and for its peers in turn."""

import importlib
import itertools
import multiprocessing
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any, Literal

from batchwell import BatchDataset
from batchwell_server.service.settings import usable_cores
from benchmarks.cluster import count_tokens, cpu_seconds, started
from benchmarks.corpora import CHATS, MLM, TEXT, Corpora
from benchmarks.shards import as_shards

# A pass over prepared data is quick. It is repeated for at least this long.
_QUICK_SECONDS = 0.5


@dataclass(frozen=True)
class Peer:
    title: str
    # A module of this package, and its function.
    function: str
    # Whether it is also tried with a worker for each core.
    has_workers: bool = True
    # A slow peer reads a single copy of the corpus.
    is_slow: bool = False


@dataclass(frozen=True)
class Work:
    name: str
    title: str
    corpus: Literal["text", "chats"]
    spec: dict[str, Any]
    # What the cache holds: nothing, the tokenized chunks, or the batches too.
    cached: Literal["nothing", "tokens", "batches"]
    peers: tuple[Peer, ...]
    copies: int = 1
    # Empty for one JSONL file, or else a key of `shards.SUFFIXES`.
    shards: str = ""


_BARE = Peer("a bare loop", "fast_peers.bare_loop", has_workers=False)
_MEMMAP = Peer("a memmap", "fast_peers.memmap", has_workers=False)
_ZEPHON = Peer("Zephon", "fast_peers.zephon", is_slow=True)
_ZEPHON_BEST = Peer("Zephon with gigatoken", "fast_peers.zephon_gigatoken")
_MEGATRON = Peer("Megatron's GPTDataset", "fast_peers.megatron")
_LITDATA = Peer("LitData", "peers.litdata_text")
_STREAMED_TEXT = Peer("datasets streaming", "peers.streamed_text", is_slow=True)
_STREAMED_CHATS = Peer("datasets streaming", "peers.streamed_chats", is_slow=True)
_ARROW_CHATS = Peer("prepared Arrow, collator", "peers.arrow_chats", is_slow=True)
_ARROW_MLM = Peer("prepared Arrow, collator", "peers.arrow_mlm", is_slow=True)

WORKS = (
    Work("cold", "text, cold", "text", TEXT, "nothing", (_BARE,), copies=6),
    Work(
        "cold_once",
        "text, cold, one copy",
        "text",
        TEXT,
        "nothing",
        (_BARE, _ZEPHON_BEST, _ZEPHON, _STREAMED_TEXT),
    ),
    Work("cold_zstd", "text, cold, zstd shards", "text", TEXT, "nothing", (_BARE,), 6, "zstd"),
    Work("cold_parquet", "text, cold, Parquet shards", "text", TEXT, "nothing", (_BARE,), 6, "Parquet"),
    Work("new_epoch", "text, new epoch", "text", TEXT, "tokens", (_MEMMAP, _MEGATRON, _LITDATA), copies=6),
    Work("warm", "text, warm", "text", TEXT, "batches", (_MEMMAP, _LITDATA), copies=6),
    Work("cold_chats", "chats, cold, one copy", "chats", CHATS, "nothing", (_STREAMED_CHATS,)),
    Work("new_epoch_chats", "chats, new epoch", "chats", CHATS, "tokens", (_ARROW_CHATS,), copies=12),
    Work("new_epoch_mlm", "mlm, new epoch", "text", MLM, "tokens", (_ARROW_MLM,), copies=3),
)


@dataclass(frozen=True)
class Comparison:
    work: Work
    peer: Peer
    # Tokens a second, one a round.
    ours: list[float]
    theirs: list[float]
    peer_workers: int

    @property
    def ratios(self) -> list[float]:
        """Round by round, which cancels most of a machine's changes of speed."""
        return [ours / theirs for ours, theirs in zip(self.ours, self.theirs, strict=True)]


def compare(work: Work, corpora: Corpora, rounds: int) -> Iterator[Comparison]:
    """The peers run in another process, with and without workers. Each one's better way counts."""
    once = getattr(corpora, work.corpus)
    path = corpora.repeated(once, work.copies * once.stat().st_size) if work.copies > 1 else once
    path = as_shards(path, work.shards, 24) if work.shards else path
    ours: list[float] = []
    theirs: dict[Peer, dict[int, list[float]]] = {peer: defaultdict(list) for peer in work.peers}
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        for rate in _our_rounds(work, corpora, path, rounds):
            ours.append(rate)
            for peer, ways in theirs.items():
                for workers in (0, usable_cores()) if peer.has_workers else (0,):
                    arguments = (peer.function, once if peer.is_slow else path, corpora.scratch, workers)
                    ways[workers].append(process.submit(_peer_round, work, *arguments).result())
    for peer, ways in theirs.items():
        best = max(ways, key=lambda workers: statistics.median(ways[workers]))
        yield Comparison(work, peer, ours, ways[best], best)


def _our_rounds(work: Work, corpora: Corpora, path: Path, rounds: int) -> Iterator[float]:
    """Each cold round has a new server, whose tokenizer has not seen the text."""
    cold = work.cached == "nothing"
    epochs = itertools.count() if work.cached == "tokens" else itertools.repeat(0)

    def one_pass(dataset: BatchDataset) -> int:
        dataset.set_epoch(next(epochs))
        return count_tokens(dataset)

    for _ in range(rounds if cold else 1):
        with started(corpora, work.spec) as server:
            dataset = BatchDataset(server.address, data=path, **work.spec)
            if not cold:
                one_pass(dataset)
            for _ in range(1 if cold else rounds):
                rate = _rate(partial(one_pass, dataset), cold)
                cpu_seconds(server)  # It must be idle before the peers' turn.
                # A full Redis would spare the later rounds the storing of their batches.
                if work.cached == "tokens" and (keys := server.redis.client.keys("batchwell:run:*")):
                    server.redis.client.delete(*keys)
                yield rate


def _peer_round(work: Work, function: str, path: Path, scratch: Path, workers: int) -> float:
    cold = work.cached == "nothing"
    set_up = _set_up_peer if cold else _set_up_peer_once
    return _rate(set_up(function, path, scratch, workers), cold)


def _set_up_peer(function: str, path: Path, scratch: Path, workers: int) -> Callable[[], int]:
    module, name = function.split(".")
    # A spawned process would spawn its DataLoader workers too, which is not the default on Linux.
    multiprocessing.set_start_method("fork", force=True)
    return getattr(importlib.import_module(f"benchmarks.{module}"), name)(path, scratch, workers)


_set_up_peer_once = cache(_set_up_peer)


def _rate(one_pass: Callable[[], int], cold: bool) -> float:
    start = time.perf_counter()
    tokens = one_pass()
    if not cold and time.perf_counter() - start < _QUICK_SECONDS:
        # That one woke the processes up.
        start, tokens = time.perf_counter(), 0
        while time.perf_counter() - start < _QUICK_SECONDS:
            tokens += one_pass()
    return tokens / (time.perf_counter() - start)
