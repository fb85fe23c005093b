"""What a replica counts, for Prometheus."""

import time
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import ParamSpec, TypeVar

from prometheus_client import Counter, Gauge, Histogram, Metric
from prometheus_client.core import CounterMetricFamily

TOKENIZED_TOKENS = Counter("batchwell_tokenized_tokens", "Tokens that this replica's workers made from text.")
SERVED_TOKENS = Counter("batchwell_served_tokens", "Real tokens in the batches that were sent.")
SERVED_PADDING = Counter("batchwell_served_padding", "Pad tokens in the batches that were sent.")
SERVED_BYTES = Counter("batchwell_served_bytes", "Bytes of the batches that were sent.")
CACHE_REQUESTS = Counter("batchwell_cache_requests", "Look-ups in the cache.", ["layer", "result"])
OPEN_STREAMS = Gauge("batchwell_open_streams", "Streams of batches, and surveys, that are open.")
STAGE_SECONDS = Counter("batchwell_stage_seconds", "Time spent in each stage.", ["stage"])
ERRORS = Counter("batchwell_errors", "Calls that ended in an error.", ["status"])
_SECONDS = (0.005, 0.02, 0.1, 0.5, 2, 10, 30, 120, 600)
STREAM_WAIT_SECONDS = Histogram(
    "batchwell_stream_wait_seconds",
    "How long a stream waited for its next message of batches.",
    buckets=_SECONDS,
)
WORKER_CALL_SECONDS = Histogram(
    "batchwell_worker_call_seconds",
    "How long it took to get chunks tokenized, the queue included.",
    buckets=_SECONDS,
)
TOKENIZER_ENGINES = Counter("batchwell_tokenizer_loads", "Tokenizers that workers set up.", ["engine"])

MAX_JOBS = 64
MAX_SOURCES = 32
# The label shared by a job's sources beyond the first `MAX_SOURCES`.
OTHER = "other"

_BY_JOB = {
    "job_served_tokens": "Real tokens in the batches that were sent.",
}
_BY_SOURCE = {
    "source_tokenized_tokens": "Tokens that this replica's workers made from text.",
    "source_read_seconds": "Time spent reading and parsing.",
    "source_errors": "Calls to workers that ended in an error.",
}


def job_id(job_key: str) -> str:
    """Return the short id that the log and `batchwell status` show for a job."""
    return job_key[:8]


class JobCounters:
    """Counters for the latest `MAX_JOBS` jobs only, since a replica that runs for months sees any number."""

    def __init__(self) -> None:
        # Keyed by job (least recently used first), then by source (None for the whole job), then by metric.
        self._jobs: OrderedDict[str, dict[str | None, dict[str, float]]] = OrderedDict()

    def add(self, name: str, job_key: str, amount: float, source: str | None = None) -> None:
        sources = self._jobs.setdefault(job_id(job_key), {None: {}})
        self._jobs.move_to_end(job_id(job_key))
        if len(self._jobs) > MAX_JOBS:
            self._jobs.popitem(last=False)
        has_label = source in sources or len(sources) <= MAX_SOURCES
        counts = sources.setdefault(source if has_label else OTHER, {})
        counts[name] = counts.get(name, 0) + amount

    def families(self) -> Iterator[Metric]:
        for name, text in (_BY_JOB | _BY_SOURCE).items():
            labels = ["job_id"] if name in _BY_JOB else ["job_id", "source"]
            family = CounterMetricFamily(f"batchwell_{name}", text, labels=labels)
            for job, sources in self._jobs.items():
                for source, counts in sources.items():
                    if (source is None) == (name in _BY_JOB):
                        family.add_metric([job] if source is None else [job, source], counts.get(name, 0))
            yield family


BY_JOB = JobCounters()

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def timed(stage: str, function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Wrap the function, so that its running time is added to the stage's total."""

    def run(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        started = time.perf_counter()
        try:
            return function(*args, **kwargs)
        finally:
            STAGE_SECONDS.labels(stage).inc(time.perf_counter() - started)

    return run
