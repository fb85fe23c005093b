"""Describe a replica's state: for a waiting trainer, for `batchwell status` and for probes."""

from batchwell.v1.service_pb2 import JobStatus, RankStatus, StatusResponse
from batchwell_server.cache.cache import Cache
from batchwell_server.jobs.metrics import job_id
from batchwell_server.service.calls import Calls
from batchwell_server.service.streams import OpenStream, Streams
from batchwell_server.workers.pool import WorkerPool

# A shorter wait is just the normal gap between two messages.
_NOTABLE_WAIT_SECONDS = 1
_TIERS = {"redis": "Redis", "store": "the store"}


class Condition:
    def __init__(self, calls: Calls, cache: Cache, loader: WorkerPool, workers: WorkerPool) -> None:
        self.cache, self.loader, self.workers = cache, loader, workers
        self.streams = Streams(self._waiting_for)
        self._calls = calls

    @property
    def is_ready(self) -> bool:
        """Whether the replica is not draining, and its workers make progress.

        Slow data and a dead Redis don't count: they affect all replicas, so none would be ready. The
        tokenizer loader doesn't count either, since it stalls whenever the hub is slow.
        """
        return not (self._calls.draining or self.workers.is_stuck)

    def status(self) -> StatusResponse:
        jobs: dict[tuple[str, int], JobStatus] = {}
        for stream in self.streams.open:
            key = (stream.job.key if stream.job else "", stream.world_size)
            if key not in jobs:
                jobs[key] = _describe(stream)
            seconds = stream.waiting_seconds
            waiting_for = self._waiting_for(stream) if seconds >= _NOTABLE_WAIT_SECONDS else ""
            jobs[key].ranks.append(
                RankStatus(
                    rank=stream.rank, step=stream.step, waiting_seconds=seconds, waiting_for=waiting_for
                )
            )
        return StatusResponse(
            ready=self.is_ready,
            workers=self.workers.size,
            queued_calls=self.workers.calls()[1].total(),
            problems=[*self._frozen_workers(), *self._cache_problems()],
            jobs=jobs.values(),
        )

    def _waiting_for(self, stream: OpenStream) -> str:
        problems = self._cache_problems()
        return self._cause(stream) + (f" ({'; '.join(problems)})" if problems else "")

    def _cause(self, stream: OpenStream) -> str:
        if stream.job and (reads := self.workers.open_reads(stream.job.key)):
            read = max(reads, key=lambda read: read.seconds)
            return f"a read of {read.file}, which has taken {read.seconds:.0f} s so far"
        if frozen := self._frozen_workers():
            return f"the workers: {frozen[0]}"
        if not stream.job:
            loads = any(self.loader.calls())
            return "the server to list the job's files" + " and load its tokenizer" * loads
        taken, queued = self.workers.calls()
        if own := (calls := taken + queued)[stream.job.key]:
            return f"the workers, which have {own} calls of this job and {calls.total() - own} of others"
        return "its next window to be built" + ", here or on another replica" * bool(self.cache.shared)

    def _cache_problems(self) -> list[str]:
        return [
            f"{_TIERS[tier]} {'stores nothing new' if health.readable else 'is away'}"
            for tier, health in self.cache.health().items()
            if not health.writable
        ]

    def _frozen_workers(self) -> list[str]:
        pools = (self.loader, self.workers)
        return [
            f"the {pool.name} worker {pid} makes no progress" for pool in pools for pid in pool.frozen_pids
        ]


def _describe(stream: OpenStream) -> JobStatus:
    if not (job := stream.job):
        return JobStatus(world_size=stream.world_size)
    return JobStatus(
        id=job_id(job.key),
        task=job.spec.task,
        sources=[
            named.name or source.listing.files[0].name
            for named, source in zip(job.spec.sources, job.sources, strict=True)
        ],
        files=job.resolution.files,
        world_size=stream.world_size,
    )
