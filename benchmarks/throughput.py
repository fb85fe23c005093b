"""Real tokens a second, in the trainer's process, for batchwell and for a peer in turn."""

import itertools
import multiprocessing
import statistics
import time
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

# A pass over prepared data is quick. It is repeated for this long, in this many times as many rounds.
_QUICK_SECONDS = 0.3
_QUICK_ROUNDS = 3


@dataclass(frozen=True)
class Work:
    title: str
    corpus: Literal["text", "chats"]
    spec: dict[str, Any]
    # What the cache holds: nothing, the tokenized chunks, or the batches too.
    cached: Literal["nothing", "tokens", "batches"]
    peer_title: str
    # A function of `peers`.
    peer: str


WORKS = (
    Work("text, cold", "text", TEXT, "nothing", "datasets streaming", "streamed_text"),
    Work("chats, cold", "chats", CHATS, "nothing", "datasets streaming, collator", "streamed_chats"),
    Work("text, warm", "text", TEXT, "batches", "LitData, prepared", "litdata_text"),
    Work("chats, warm", "chats", CHATS, "batches", "prepared Arrow, collator", "arrow_chats"),
    Work("text, new epoch", "text", TEXT, "tokens", "prepared Arrow", "arrow_text"),
    Work("mlm, new epoch", "text", MLM, "tokens", "prepared Arrow, masking collator", "arrow_mlm"),
)


@dataclass(frozen=True)
class Comparison:
    work: Work
    # Tokens a second, one a round.
    ours: list[float]
    theirs: list[float]
    peer_workers: int

    @property
    def ratios(self) -> list[float]:
        """Round by round, which cancels most of a machine's changes of speed."""
        return [ours / theirs for ours, theirs in zip(self.ours, self.theirs, strict=True)]


def compare(work: Work, corpora: Corpora, rounds: int) -> Comparison:
    """The peer runs in its own process, with and without DataLoader workers. Its better way counts."""
    path = getattr(corpora, work.corpus)
    ours: list[float] = []
    theirs: dict[int, list[float]] = {0: [], usable_cores(): []}
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as peer_process:
        for rate in _our_rounds(work, corpora, path, rounds):
            ours.append(rate)
            for workers, rates in theirs.items():
                rates.append(peer_process.submit(_peer_round, work, path, corpora.scratch, workers).result())
    best = max(theirs, key=lambda workers: statistics.median(theirs[workers]))
    return Comparison(work, ours, theirs[best], best)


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
            for _ in range(1 if cold else rounds * _QUICK_ROUNDS):
                rate = _rate(partial(one_pass, dataset), cold)
                cpu_seconds(server)  # It must be idle before the peer's turn.
                yield rate


def _peer_round(work: Work, path: Path, scratch: Path, workers: int) -> float:
    cold = work.cached == "nothing"
    set_up = _set_up_peer if cold else _set_up_peer_once
    return _rate(set_up(work.peer, path, scratch, workers), cold)


def _set_up_peer(name: str, path: Path, scratch: Path, workers: int) -> Callable[[], int]:
    from benchmarks import peers

    # A spawned process would spawn its DataLoader workers too, which is not the default on Linux.
    multiprocessing.set_start_method("fork", force=True)
    return getattr(peers, name)(path, scratch, workers)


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
