"""From a spec to a job."""

import asyncio
from collections.abc import Hashable, Mapping
from dataclasses import replace
from functools import lru_cache

from batchwell.errors import DataError
from batchwell.v1 import spec_pb2
from batchwell_server.cache.cache import Cache
from batchwell_server.cache.memo import Memo
from batchwell_server.core.spec import Source, Spec, check_choice, read_spec
from batchwell_server.jobs.concurrency import gather
from batchwell_server.jobs.encoding import check_recipe
from batchwell_server.jobs.job import Job, JobSource, make_job
from batchwell_server.jobs.metrics import timed
from batchwell_server.jobs.scanning import Scanner, spec_to_scan
from batchwell_server.jobs.tokenizers import LoadedTokenizer, Tokenizers
from batchwell_server.orders.order import chunk_bytes_for
from batchwell_server.sources.computed.catalog import Catalog
from batchwell_server.sources.computed.checking import check_reading, files_to_search, has_anything_to_check
from batchwell_server.sources.differences import some_of
from batchwell_server.sources.division import fit_to_row_groups, sample_of
from batchwell_server.sources.extents import Listing
from batchwell_server.sources.formats.parquet import row_group_bytes
from batchwell_server.sources.images.files import ImageRoots
from batchwell_server.sources.listing import empty_files, list_pinned, list_source
from batchwell_server.sources.pin import Pin, load_pin
from batchwell_server.sources.roots import DataRoots
from batchwell_server.tasks import TASKS
from batchwell_server.tasks.images import check_keywords
from batchwell_server.tasks.labels import TooFewLabelsError
from batchwell_server.workers.pool import WorkerPool

_KEPT_CHECKS = 1024
_KEPT_FILES = 1 << 16
_FILES_A_JOB_WEIGHS = 1 << 12


class Resolver:
    """Every call lists the files anew, so that a change is seen. Ranks that ask at once share the work."""

    def __init__(
        self, roots: DataRoots, tokenizers: Tokenizers, workers: WorkerPool, transforms: Catalog, cache: Cache
    ) -> None:
        self._transforms = transforms
        self._roots = roots
        self._tokenizers = tokenizers
        self._workers = workers
        self._scanner = Scanner(cache, workers)
        self._resolving: Memo[Job] = Memo(0)
        self._jobs: Memo[Job] = Memo(_KEPT_FILES, lambda job: job.resolution.files + _FILES_A_JOB_WEIGHS)
        self._checked: Memo[None] = Memo(_KEPT_CHECKS)

    async def resolve(self, message: spec_pb2.Spec, pins: Mapping[str, str] | None = None) -> Job:
        """With the `pins` of a job under way, by source, it has those files and no others."""
        key = (message.SerializeToString(deterministic=True), *sorted((pins or {}).items()))
        return await self._resolving.get(key, lambda: self._resolve(key, message, pins or {}))

    async def _resolve(self, asked: Hashable, message: spec_pb2.Spec, texts: Mapping[str, str]) -> Job:
        spec = read_spec(message)
        check_choice("task", spec.task, TASKS)
        check_keywords(spec)
        if any(source.transform for source in spec.sources):
            spec = await asyncio.to_thread(self._with_code, spec)
        chunk_bytes, names = chunk_bytes_for(spec.shuffle_window), [source.name for source in spec.sources]
        is_pinned = not spec.is_legacy and sorted(texts) == names

        def find_files(source: Source) -> tuple[Listing, Pin | None]:
            if is_pinned:
                pin = load_pin(texts[source.name])
                return list_pinned(source, self._roots, chunk_bytes, pin), pin
            return _checked_for_empty_files(list_source(source, self._roots, chunk_bytes), spec), None

        found = await gather(asyncio.to_thread(timed("list", find_files), source) for source in spec.sources)
        listings, pins = [listing for listing, _ in found], [pin for _, pin in found if pin] or None
        tokenizer = await self._tokenizers.get(spec)
        key = (asked, tokenizer.candidates_path, *listings, *(source.transform for source in spec.sources))
        return await self._jobs.get(key, lambda: self._make(spec, tokenizer, listings, pins))

    async def _make(
        self, spec: Spec, tokenizer: LoadedTokenizer, listings: list[Listing], pins: list[Pin] | None
    ) -> Job:
        if not (spec.is_legacy or pins):
            listings = await gather(map(self._fit_extents, listings))
        images = ImageRoots(self._roots.roots, self._roots.unrestricted) if spec.processor else None
        job = await asyncio.to_thread(make_job, spec, tokenizer, listings, pins, images)
        await gather(self._check_source(source, job.key) for source in job.sources)
        if job.task.scans:
            scan = await asyncio.to_thread(make_job, spec_to_scan(spec), tokenizer, listings, None)
            try:
                options = dict(sorted({**spec.options, **await self._scanner.find_options(scan)}.items()))
            except TooFewLabelsError as error:
                raise await self._scanner.with_first_record(error, job) from None
            job = await asyncio.to_thread(make_job, replace(spec, options=options), tokenizer, listings, pins)
        await self._checked.get(job.recipe, lambda: self._workers.run(check_recipe, job.recipe, job=job.key))
        self._tokenizers.prepare_workers(tokenizer, job.key)
        return job

    def _with_code(self, spec: Spec) -> Spec:
        look_up = lru_cache(None)(self._transforms.look_up)
        sources = (replace(one, transform=one.transform and look_up(one.transform)) for one in spec.sources)
        return replace(spec, sources=tuple(sources))

    async def _check_source(self, source: JobSource, job_key: str) -> None:
        if has_anything_to_check(source.reading):
            files = files_to_search(source.listing)
            are_all = len(files) == len(source.listing.files)
            await self._workers.run(check_reading, source.reading, files, are_all, job=job_key)

    async def _fit_extents(self, listing: Listing) -> Listing:
        if (sample := await asyncio.to_thread(sample_of, listing)) is None:
            return listing
        size = await self._workers.run(row_group_bytes, sample, job=sample.url)
        return await asyncio.to_thread(fit_to_row_groups, listing, size)


def _checked_for_empty_files(listing: Listing, spec: Spec) -> Listing:
    """Refuse empty files. The legacy order only warns, so that the first release's runs still resume."""
    if (empty := empty_files(listing)) and spec.on_error == "raise" and not spec.is_legacy:
        raise DataError(
            f"No bytes are in {some_of(empty)}, as after a failed download. Download or remove such "
            'files, name them in exclude, or pass on_error="skip".'
        )
    return listing
