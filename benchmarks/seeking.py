"""How long a seek over a billion tokens takes."""

import time

from batchwell import BatchDataset
from benchmarks.cluster import new_redis, new_server, started
from benchmarks.corpora import TEXT, Corpora
from benchmarks.costs import Figures

_TOKENS = 10**9


def seeking(corpora: Corpora, rounds: int) -> Figures:
    """Each source is 200 MB of text, which is repeated. No two passes have the same windows."""
    path = corpora.repeated(corpora.text, 200_000_000)
    weights = {"web": 0.6, "code": 0.3, "math": 0.1}
    stage = {"after_tokens": _TOKENS // 2, "ramp_tokens": _TOKENS // 4, "weights": dict.fromkeys(weights, 1)}
    mixture = {name: {"data": path, "weight": weight} for name, weight in weights.items()}
    step = _TOKENS // (TEXT["batch_size"] * TEXT["max_length"])
    for name, keywords in (
        ("one source", {"data": path}),
        ("three by tokens, with a ramp", {"mixture": mixture, "weight_by": "tokens", "stages": [stage]}),
    ):
        spec = TEXT | keywords | {"repeat": True}
        with new_redis() as redis:
            with started(corpora, TEXT, redis) as server:
                BatchDataset(server.address, data=path, **TEXT).count()
                from_tokens = _seconds(BatchDataset(server.address, **spec), step)
            with new_server(redis) as server:  # It has nothing in its memory.
                BatchDataset(server.address, **spec).seek(1)
                times = sorted(_seconds(BatchDataset(server.address, **spec), step) for _ in range(rounds))
        yield (
            f"{name}: a seek over a billion tokens from cached tokens; from cached indexes",
            f"{from_tokens:.1f} s; {', '.join(f'{seconds:.2f}' for seconds in times)} s",
        )


def _seconds(dataset: BatchDataset, step: int) -> float:
    start = time.perf_counter()
    dataset.seek(step)
    return time.perf_counter() - start
