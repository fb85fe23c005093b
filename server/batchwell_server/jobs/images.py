"""The pixels of a rank's rows: from the cache or the store, or else from the workers."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass

from batchwell.errors import SpecError
from batchwell_server.batches.images import Decoded
from batchwell_server.cache.cache import Cache
from batchwell_server.core.counts import origins_of
from batchwell_server.core.digests import digest
from batchwell_server.core.images import IMAGES, ImagePlan, Processor, StoredImage, load_images
from batchwell_server.jobs import metrics
from batchwell_server.jobs.concurrency import gather
from batchwell_server.jobs.job import Job
from batchwell_server.jobs.keys import PIXELS_VERSION
from batchwell_server.layouts.layout import Rows
from batchwell_server.processors.pixels import decode_image
from batchwell_server.sources.chunk import record_error
from batchwell_server.sources.extents import File
from batchwell_server.sources.faults import Fault
from batchwell_server.sources.images.files import ImageRoots, find_image
from batchwell_server.sources.limits import MAX_BATCH_PIXEL_BYTES
from batchwell_server.workers.pool import WorkerPool


@dataclass(frozen=True)
class WantedImage:
    image: StoredImage
    plan: ImagePlan
    # A readable name for the image's record.
    record: str


def wanted_images(job: Job, groups: Sequence[tuple[int, Rows]]) -> tuple[list[WantedImage], int]:
    """Return the images of these rows, and the bytes that their pixels take in a message.

    Each group is the index of a source, and rows from that source.
    """
    assert job.task.images
    wanted = []
    for source, rows in groups:
        name, listing = job.spec.sources[source].name, job.sources[source].listing
        for origin, stored in zip(
            origins_of(rows.examples).tolist(), rows.examples.values[IMAGES], strict=True
        ):
            wanted += [WantedImage(*one, listing.name_record(name, origin)) for one in load_images(stored)]
    copies = len(groups[0][1].examples.parts) if groups else 1
    size = copies * sum(one.plan.units for one in wanted) * job.task.images.family.unit_bytes
    if size > MAX_BATCH_PIXEL_BYTES:
        raise SpecError(
            f"A batch has {size:,} bytes of pixels, and the limit is {MAX_BATCH_PIXEL_BYTES:,}. Lower "
            "batch_size or max_length, or the size of the images in processor."
        )
    return wanted, size


class ImageDecoder:
    def __init__(self, cache: Cache, workers: WorkerPool) -> None:
        self._cache = cache
        self._workers = workers

    async def decode(self, job: Job, wanted: Sequence[WantedImage]) -> Decoded:
        distinct = {one.image.identity: one for one in wanted}
        results = dict(zip(distinct, await self._get_each(job, list(distinct.values())), strict=True))
        causes = {
            one.record: cause for one in wanted if isinstance(cause := results[one.image.identity], str)
        }
        if causes and job.spec.on_error == "raise":
            raise record_error(*next(iter(causes.items())))
        return Decoded({key: one for key, one in results.items() if not isinstance(one, str)}, list(causes))

    async def _get_each(self, job: Job, wanted: list[WantedImage]) -> list[bytes | memoryview | str]:
        """For each image: its pixels, or a string that says why it can't be decoded."""
        processor, roots = job.task.vocabulary.processor, job.sources[0].reading.images
        assert processor and roots
        files = await gather(_find_file(one.image, roots) for one in wanted)
        keys = [_key(processor, one.image, file) for one, file in zip(wanted, files, strict=True)]
        cached = await self._cache.get_each_large(keys)

        async def get(
            one: WantedImage, file: File | Fault | None, key: str, found: memoryview | None
        ) -> bytes | memoryview | str:
            if isinstance(file, Fault):
                return file.cause
            metrics.CACHE_REQUESTS.labels("images", "miss" if found is None else "hit").inc()
            if found is not None:
                return found
            result = await self._workers.run(decode_image, processor, one.image, one.plan, file, job=job.key)
            if isinstance(result, bytes):
                await self._cache.put_large(key, result)
            return result

        return await gather(map(get, wanted, files, keys, cached))


async def _find_file(image: StoredImage, roots: ImageRoots) -> File | Fault | None:
    """Look the file up again: it may have changed, and another replica may have cached its record."""
    try:
        return await asyncio.to_thread(find_image, image.location, roots) if image.location else None
    except Fault as fault:
        return fault


def _key(processor: Processor, image: StoredImage, file: File | Fault | None) -> str:
    identity = (file.url, file.size, file.version) if isinstance(file, File) else image.name
    return f"pixels:{digest(PIXELS_VERSION, processor.content_digest, identity, image.width, image.height)}"
