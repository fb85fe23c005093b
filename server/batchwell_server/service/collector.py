"""The metrics that are read from a replica's components at each scrape. `jobs/metrics.py` has the rest."""

import asyncio
from collections import defaultdict
from collections.abc import Iterator

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from batchwell_server.jobs import metrics
from batchwell_server.service.condition import Condition
from batchwell_server.workers.worker import REASONS

_ANSWER_SECONDS = 5


class ReplicaCollector(Collector):
    """Create it in the event loop. The components aren't thread-safe, so each scrape reads them there."""

    def __init__(self, condition: Condition) -> None:
        self._condition = condition
        self._loop = asyncio.get_running_loop()

    def describe(self) -> list[Metric]:
        """Without this method, registering would call `collect` from the event loop, and deadlock."""
        return []

    def collect(self) -> list[Metric]:
        async def read() -> list[Metric]:
            ready = _gauge("ready", "Whether /readyz answers 200.", self._condition.is_ready)
            return [ready, *self._workers(), *self._cache(), *self._jobs(), *metrics.BY_JOB.families()]

        reading = asyncio.run_coroutine_threadsafe(read(), self._loop)
        try:
            return reading.result(_ANSWER_SECONDS)
        except TimeoutError:
            reading.cancel()
            return [_gauge("ready", "Whether /readyz answers 200.", False)]

    def _workers(self) -> Iterator[Metric]:
        loader, workers = self._condition.loader, self._condition.workers
        yield _gauge("queued_calls", "Calls that wait for a worker.", workers.calls()[1].total())
        yield _gauge(
            "worker_stall_seconds",
            "The longest that a worker with a call has now been without progress.",
            max(loader.stalled_seconds, workers.stalled_seconds),
        )
        yield _gauge(
            "read_wait_seconds",
            "The longest that a read of a data file has now been open.",
            max((read.seconds for read in workers.open_reads()), default=0),
        )
        replaced = CounterMetricFamily(
            "batchwell_worker_replacements", "Workers replaced.", labels=["reason"]
        )
        for reason in REASONS:
            replaced.add_metric([reason], loader.replacements[reason] + workers.replacements[reason])
        yield replaced

    def _cache(self) -> Iterator[Metric]:
        up = GaugeMetricFamily("batchwell_cache_up", "Whether it can be used.", labels=["tier", "access"])
        damaged = CounterMetricFamily(
            "batchwell_damaged_values", "Values with a wrong checksum.", labels=["tier"]
        )
        for tier, health in self._condition.cache.health().items():
            up.add_metric([tier, "read"], health.readable)
            up.add_metric([tier, "write"], health.writable)
            damaged.add_metric([tier], health.damaged_values)
        yield from (up, damaged)

    def _jobs(self) -> Iterator[Metric]:
        waits: defaultdict[str, list[float]] = defaultdict(list)
        for stream in self._condition.streams.open:
            label = metrics.job_id(stream.job.key) if stream.job else "starting"
            label = label if label in waits or len(waits) < metrics.MAX_JOBS else metrics.OTHER
            waits[label].append(stream.waiting_seconds)
        streams = GaugeMetricFamily("batchwell_job_streams", "Open streams of batches.", labels=["job_id"])
        waiting = GaugeMetricFamily(
            "batchwell_job_wait_seconds",
            "The longest that a stream has now waited for batches.",
            labels=["job_id"],
        )
        for label, seconds in waits.items():
            streams.add_metric([label], len(seconds))
            waiting.add_metric([label], max(seconds))
        yield from (streams, waiting)


def _gauge(name: str, text: str, value: float) -> Metric:
    return GaugeMetricFamily(f"batchwell_{name}", text, value)
