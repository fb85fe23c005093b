"""What `where` costs a cold pass, as a ratio to the same pass with no filter."""

import json
import statistics
import time
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from batchwell import BatchDataset
from benchmarks.cluster import count_tokens, cpu_seconds, started
from benchmarks.corpora import CHATS, TEXT, Corpora
from benchmarks.costs import Figures
from tests.support.servers import Server

_FILTERS = {
    "nothing": None,
    "keeps all": "score >= 0 and language == 'en'",
    "keeps a tenth": "score >= 9 and language == 'en'",
}
# A pass is short, so each round has several.
_PASSES_PER_ROUND = 3


def filters(corpora: Corpora, rounds: int) -> Figures:
    """One server takes all passes. Its tokenizer knows the words, so the filter's share is at its most."""
    for name, corpus, spec, suffix in (
        ("text", corpora.text, TEXT, "jsonl"),
        ("text", corpora.text, TEXT, "parquet"),
        ("chats", corpora.chats, CHATS, "jsonl"),
    ):
        path = _with_scores(corpus, corpora.scratch / f"scored-{name}.{suffix}")
        with started(corpora, spec) as server:
            _cold_pass(server, path, spec, _FILTERS["keeps all"])
            passes = [_in_turn(server, path, spec, turn) for turn in range(rounds * _PASSES_PER_ROUND)]
        for kind in list(_FILTERS)[1:]:
            wall, cpu = ([one[kind][at] / one["nothing"][at] for one in passes] for at in (0, 1))
            title = f"{name}, {suffix}: time and server CPU with a filter that {kind}, against none"
            yield title, f"{_quartiles(wall)}, {_quartiles(cpu)}"


def _with_scores(corpus: Path, path: Path) -> Path:
    lines = corpus.read_bytes().splitlines() * 2
    records = [json.loads(line) | {"score": at % 10, "language": "en"} for at, line in enumerate(lines)]
    if path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(records), path, row_group_size=1000)
    else:
        path.write_text("".join(json.dumps(one, ensure_ascii=False) + "\n" for one in records), "utf-8")
    return path


def _in_turn(server: Server, path: Path, spec: dict[str, Any], turn: int) -> dict[str, tuple[float, float]]:
    """Each kind comes first as often as the others."""
    kinds, first = list(_FILTERS), turn % len(_FILTERS)
    return {kind: _cold_pass(server, path, spec, _FILTERS[kind]) for kind in kinds[first:] + kinds[:first]}


def _cold_pass(server: Server, path: Path, spec: dict[str, Any], where: str | None) -> tuple[float, float]:
    path.touch()  # To the server it is now another file.
    server.redis.client.flushall()
    cpu, start = cpu_seconds(server), time.perf_counter()
    count_tokens(BatchDataset(server.address, data=path, where=where, **spec))
    return time.perf_counter() - start, cpu_seconds(server) - cpu


def _quartiles(ratios: list[float]) -> str:
    low, middle, high = statistics.quantiles(ratios, n=4)
    return f"{middle:.2f}x ({low:.2f} to {high:.2f})"
