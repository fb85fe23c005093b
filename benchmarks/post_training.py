"""The post-training tasks from cached tokens, beside a prepared Arrow file with each library's collator."""

import itertools
import json
import multiprocessing
import statistics
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from batchwell import BatchDataset
from batchwell_server.service.settings import usable_cores
from benchmarks.cluster import cpu_seconds, started
from benchmarks.corpora import CHATS, MLM, Corpora

_RECORDS = 4000
_ENCODER = MLM | {"batch_size": 32}
# By the name of its function in `post_training_peers`.
SPECS = {
    "each_reply": CHATS | {"task": {"sft": {"train_on": "each"}}},
    "rewards": CHATS | {"task": "preference", "overlong": "drop"},
    "kto": CHATS | {"task": "kto"},
    "classification": _ENCODER | {"task": "classification"},
    "token_classification": _ENCODER | {"task": "token_classification"},
    "embedding": _ENCODER | {"task": "embedding"},
}


class _Seconds(NamedTuple):
    wall: float
    cpu: float


def post_training(corpora: Corpora, rounds: int) -> Iterator[tuple[str, str]]:
    """Both sides pass over the same records, in turn. The peer's better number of workers counts."""
    with (
        started(corpora, CHATS) as server,
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as peer_process,
    ):
        for name, spec in SPECS.items():
            dataset = BatchDataset(server.address, data=(path := _write(name, corpora)), **spec)
            ours: list[_Seconds] = []
            theirs: dict[int, list[_Seconds]] = {0: [], usable_cores(): []}
            for epoch in range(rounds + 1):
                dataset.set_epoch(epoch)
                before = cpu_seconds(server)
                client = _seconds(dataset)
                # This also waits until the server is idle, as it must be for the peer's turn.
                ours.append(_Seconds(client.wall, client.cpu + cpu_seconds(server) - before))
                for workers, seconds in theirs.items() if epoch else ():
                    seconds.append(peer_process.submit(_peer_seconds, name, path, workers).result())
            yield f"{name}, new epoch", _compare(ours[1:], theirs)


def _compare(ours: list[_Seconds], theirs: dict[int, list[_Seconds]]) -> str:
    """CPU time is compared with the peer's without workers, where it is least."""
    walls = {workers: statistics.median(one.wall for one in rounds) for workers, rounds in theirs.items()}
    workers = min(walls, key=walls.__getitem__)
    ratios = [peer.wall / own.wall for own, peer in zip(ours, theirs[workers], strict=True)]
    cpu_ratio = sum(one.cpu for one in theirs[0]) / sum(one.cpu for one in ours)
    return (
        f"{_RECORDS / statistics.median(one.wall for one in ours):,.0f} records per second, "
        f"the peer {_RECORDS / walls[workers]:,.0f} with {workers} workers: "
        f"{statistics.median(ratios):.1f}x ({min(ratios):.1f} to {max(ratios):.1f}), "
        f"and {cpu_ratio:.1f}x by CPU time"
    )


def _write(name: str, corpora: Corpora) -> Path:
    """Records of the task's shape, from chats that are spread over the corpus. Their labels mean nothing."""
    lines = corpora.chats.read_bytes().splitlines()
    chats = [json.loads(lines[at * len(lines) // _RECORDS])["messages"] for at in range(_RECORDS)]
    records = (_record(name, at, *pair) for at, pair in enumerate(itertools.pairwise([*chats, chats[0]])))
    path = corpora.scratch / f"{name}.jsonl"
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def _record(
    name: str, number: int, chat: list[dict[str, str]], other: list[dict[str, str]]
) -> dict[str, Any]:
    question, words = chat[-2]["content"], chat[-2]["content"].split()
    records: dict[str, dict[str, Any]] = {
        "each_reply": {"messages": chat},
        "rewards": {
            "prompt": chat[:-1],
            "chosen": chat[-1:],
            "rejected": other[-1:],
            "margin": number % 4 / 2,
        },
        "kto": {"prompt": chat[:-1], "completion": chat[-1:], "label": number % 2 == 0},
        "classification": {"text": question, "label": number % 77},
        "token_classification": {"tokens": words, "tags": [len(word) % 9 for word in words]},
        # The numbers keep the corpus's repeated small talk from being left out, on one side only.
        "embedding": {
            "anchor": f"{number} {question}",
            "positive": f"{number} {chat[-1]['content']}",
            "negative": f"{(number + 1) % _RECORDS} {other[-1]['content']}",
        },
    }
    return records[name]


def _seconds(batches: Any) -> _Seconds:
    wall, cpu = time.perf_counter(), time.process_time()
    for _ in batches:
        pass
    return _Seconds(time.perf_counter() - wall, time.process_time() - cpu)


def _peer_seconds(name: str, path: Path, workers: int) -> _Seconds:
    return _seconds(_loader(name, path, workers))


@cache
def _loader(name: str, path: Path, workers: int) -> Any:
    from torch.utils.data import DataLoader

    # A spawned process would spawn its DataLoader workers too, which is not the default on Linux.
    multiprocessing.set_start_method("fork", force=True)
    prepared, collator = _prepared(name, path)
    rows = SPECS[name]["batch_size"]
    # TRL has paired KTO's rows with their neighbours, so it can't shuffle them.
    loader = DataLoader(
        prepared,
        rows,
        name != "kto",
        collate_fn=collator,
        num_workers=workers,
        persistent_workers=workers > 0,
    )
    next(iter(loader))
    return loader


@cache
def _prepared(name: str, path: Path) -> tuple[Any, Callable[..., Any]]:
    import datasets

    from benchmarks import post_training_peers

    raw = datasets.Dataset.from_json(str(path), cache_dir=f"{path}-cache")
    prepared, collator = getattr(post_training_peers, name)(raw, SPECS[name])
    prepared.save_to_disk(f"{path}-arrow")
    return datasets.load_from_disk(f"{path}-arrow"), collator
