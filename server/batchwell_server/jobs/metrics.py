"""What a replica counts, for Prometheus."""

import time
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from prometheus_client import Counter, Gauge

TOKENIZED_TOKENS = Counter("batchwell_tokenized_tokens", "Tokens that this replica's workers made from text.")
SERVED_TOKENS = Counter("batchwell_served_tokens", "Real tokens in the batches that were sent.")
SERVED_PADDING = Counter("batchwell_served_padding", "Pad tokens in the batches that were sent.")
SERVED_BYTES = Counter("batchwell_served_bytes", "Bytes of the batches that were sent.")
CACHE_REQUESTS = Counter("batchwell_cache_requests", "Look-ups in the cache.", ["layer", "result"])
OPEN_STREAMS = Gauge("batchwell_open_streams", "Streams of batches, and surveys, that are open.")
STAGE_SECONDS = Counter("batchwell_stage_seconds", "Time spent in each stage.", ["stage"])
ERRORS = Counter("batchwell_errors", "Calls that ended in an error.", ["status"])

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def timed(stage: str, function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """The function, adding its time to the stage's."""

    def run(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        started = time.perf_counter()
        try:
            return function(*args, **kwargs)
        finally:
            STAGE_SECONDS.labels(stage).inc(time.perf_counter() - started)

    return run
