"""Scans the data before the first batch, for tasks that need to find something such as all label names."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby, islice
from typing import Any

import msgspec
import numpy as np

from batchwell.errors import DataError
from batchwell_server.cache.cache import Cache
from batchwell_server.core.digests import digest
from batchwell_server.core.spec import Spec
from batchwell_server.jobs.concurrency import gather
from batchwell_server.jobs.encoding import locate_first, observe_chunks
from batchwell_server.jobs.job import Job, JobSource
from batchwell_server.sources.extents import Extent
from batchwell_server.tasks.task import Observation
from batchwell_server.workers.pool import WorkerPool

# These are the same on every server, so all replicas have read the same data when the task ends the scan.
_CALLS_AT_ONCE = 8
_CHUNKS_PER_CALL = 16

_decoder = msgspec.msgpack.Decoder(tuple[list[Observation], bool])


@dataclass(frozen=True)
class _Call:
    """One call to a worker. It reads several extents of one chunk each, or the next chunks of a long one."""

    extents: Sequence[Extent]
    chunks: range
    worker: int


def spec_to_scan(spec: Spec) -> Spec:
    """Return the spec to scan the data with.

    It has no split, since both sides of a split must get the same options. It skips bad records, which are
    left for the stream to report.
    """
    sources = tuple(replace(one, split="", validation_share=0.0, keep=()) for one in spec.sources)
    return replace(spec, sources=sources, on_error="skip")


class Scanner:
    """What each call finds is cached, so other replicas and a resumed run don't read the files again."""

    def __init__(self, cache: Cache, workers: WorkerPool) -> None:
        self._cache = cache
        self._workers = workers

    async def find_options(self, job: Job) -> dict[str, Any]:
        """Return the task options that follow from the data. Each source's first chunk may be enough."""
        seen: dict[str, set[Observation]] = defaultdict(set)
        sources = {named.name: source for named, source in zip(job.spec.sources, job.sources, strict=True)}
        for name, source in sources.items():
            first = [extent for _, extent in source.listing.extents(np.arange(min(_count(source), 1)))]
            seen[name].update((await self._run(job, source, _Call(first, range(1), 0)))[0] if first else ())
        for name, source in sources.items():
            waiting, calls = _calls(source), list[_Call]()
            while calls := [*calls, *islice(waiting, _CALLS_AT_ONCE - len(calls))]:
                if (options := job.task.settle(seen, complete=False)) is not None:
                    return options
                results = await gather(self._run(job, source, call) for call in calls)
                seen[name].update(*(found for found, _ in results))
                calls = [
                    replace(call, chunks=range(call.chunks.stop, call.chunks.stop + _CHUNKS_PER_CALL))
                    for call, (_, ended) in zip(calls, results, strict=True)
                    if not ended
                ]
        return job.task.settle(seen, complete=True) or {}

    async def with_first_record(self, error: DataError, job: Job) -> DataError:
        """Return the error with the location of the first record added.

        The scan skips bad records. This reads with the job's own settings, so it may raise the real cause.
        """
        for source in job.sources:
            for _, extent in source.listing.extents(np.arange(min(_count(source), 1))):
                if first := await self._workers.run(locate_first, source.reading, extent, job=job.key):
                    return DataError(f"{error} The first record is {first}.")
        return DataError(str(error))

    async def _run(self, job: Job, source: JobSource, call: _Call) -> tuple[list[Observation], bool]:
        async def observe() -> list[bytes]:
            wanted = [(extent, index) for extent in call.extents for index in call.chunks]
            affinity = call.worker if len(call.chunks) > 1 else None
            found = await self._workers.run(
                observe_chunks, job.recipe, source.reading, wanted, job=job.key, affinity=affinity
            )
            return [msgspec.msgpack.encode(found)]

        key = (
            f"seen:{digest(list(map(source.extent_key, call.extents)), call.chunks.start, call.chunks.stop)}"
        )
        if (stored := (await self._cache.get_each([key]))[0]) is not None:
            return _decoder.decode(stored)
        values = await self._cache.get_or_compute([key], observe)
        assert values
        return _decoder.decode(values[0])


def _count(source: JobSource) -> int:
    return int(source.listing.first_extents[-1])


def _calls(source: JobSource) -> Iterator[_Call]:
    for start in range(0, _count(source), _CHUNKS_PER_CALL):
        some = source.listing.extents(np.arange(start, min(start + _CHUNKS_PER_CALL, _count(source))))
        for small, group in groupby((extent for _, extent in some), lambda extent: extent.file.single_chunk):
            if small:
                yield _Call(list(group), range(1), 0)
            else:
                yield from (_Call([one], range(_CHUNKS_PER_CALL), start + at) for at, one in enumerate(group))
