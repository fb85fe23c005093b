"""A job: a spec, resolved against its files and its tokenizer as they are now."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import zip_longest
from typing import Any

from batchwell.v1.service_pb2 import Resolution
from batchwell_server.cache.memo import Memo
from batchwell_server.core.digests import digest
from batchwell_server.core.spec import Source, Spec
from batchwell_server.jobs import keys
from batchwell_server.jobs.encoding import Recipe
from batchwell_server.jobs.fingerprint import PIN, entry_of, take_fingerprint
from batchwell_server.jobs.tokenizers import LoadedTokenizer
from batchwell_server.layouts import choose_layout
from batchwell_server.layouts.layout import Layout
from batchwell_server.orders import chunk_sizes
from batchwell_server.orders.order import Order
from batchwell_server.sources.chunk import Reading
from batchwell_server.sources.extents import ChunkSizes, Extent, Listing
from batchwell_server.sources.images.files import ImageRoots
from batchwell_server.sources.listing import empty_files
from batchwell_server.sources.pin import Pin, pin_files
from batchwell_server.tasks import make_task
from batchwell_server.tasks.task import Task

_KEPT_ORDERS = 2
_NAMED_FILES = 10_000


@dataclass(frozen=True, kw_only=True, eq=False)
class JobSource:
    listing: Listing
    reading: Reading
    # The cache keys of the reading settings, by `File.single_chunk`. Chunk sizes don't affect a file of one
    # chunk, so all orders share the key for such files.
    reading_keys: dict[bool, str]
    windows_key: str
    epochs: float | None
    # None under the legacy order, or if the job has too many files.
    pin: Pin | None
    # The pin's `content_key`, or "" if there is no pin.
    files_key: str
    # The orders by a cursor's salt and halvings. Each comes with its `OrderedSource.sizes_key`.
    orders: Memo[tuple[Order, str]] = field(default_factory=lambda: Memo(_KEPT_ORDERS))

    def extent_key(self, extent: Extent) -> str:
        key = keys.extent_key(self.reading_keys[extent.file.single_chunk], extent)
        # Two links to one data file, as in the hub's cache, may have different images beside them.
        return digest(key, extent.file.name) if self.reading.images else key


@dataclass(frozen=True, kw_only=True)
class Job:
    task: Task[Any]
    layout: Layout
    recipe: Recipe
    # This reference keeps the file at `recipe.candidates_path` from being deleted.
    tokenizer: LoadedTokenizer
    sources: Sequence[JobSource]
    resolution: Resolution
    # With a position, a world size and a rank, this names a packet.
    key: str

    @property
    def spec(self) -> Spec:
        return self.task.spec


@dataclass(frozen=True)
class OrderedSource:
    """A source of a job, together with the order that its cursor selects."""

    job: Job
    source: JobSource
    order: Order
    # With a `WindowId`, this names a window.
    key: str
    # Under "global": the cache key of the extent sizes that the order uses.
    sizes_key: str = ""


def make_job(
    spec: Spec,
    tokenizer: LoadedTokenizer,
    listings: Sequence[Listing],
    pins: Sequence[Pin] | None,
    images: ImageRoots | None = None,
) -> Job:
    """Build the job. Pass `pins` for a job that has already started, or None to pin the listed files."""
    vocabulary = tokenizer.vocabulary
    task = make_task(spec, vocabulary)
    layout = choose_layout(task)
    files = [file for listing in listings for file in listing.files]
    pins = pins or (() if spec.is_legacy else pin_files(listings))
    sources = [_open_source(*source, task, images) for source in zip_longest(spec.sources, listings, pins)]
    pinned = {entry_of(PIN, one.name): pin.dump() for one, pin in zip(spec.sources, pins, strict=False)}
    recipe_name = digest(keys.tokens_key(task), spec.options)
    return Job(
        task=task,
        layout=layout,
        recipe=Recipe(recipe_name, replace(spec, sources=(), stages=()), tokenizer.candidates_path),
        tokenizer=tokenizer,
        sources=sources,
        resolution=Resolution(
            fingerprint=take_fingerprint(task, listings) | pinned,
            vocab_size=vocabulary.size,
            sources=[source.name for source in spec.sources],
            label_names=task.label_names,
            problem_type=task.problem_type,
            skipped_files=sorted({name for source in sources for name in _skipped(source)})[:_NAMED_FILES],
            files=len(files),
            bytes=sum(file.size for file in files),
        ),
        key=digest(spec, [source.windows_key for source in sources]),
    )


def _skipped(source: JobSource) -> set[str]:
    earlier = source.pin.earlier.outline.names if source.pin and source.pin.earlier else ()
    removed = set(earlier).difference(file.name for file in source.listing.files) if earlier else ()
    return {*source.listing.excluded, *empty_files(source.listing), *removed}


def _open_source(
    source: Source, listing: Listing, pin: Pin | None, task: Task[Any], images: ImageRoots | None
) -> JobSource:
    reading = Reading(
        shapes=task.shapes,
        settings=task.source_settings(source.name),
        columns=source.columns,
        format=source.format,
        encoding=source.encoding,
        split=source.split,
        validation_share=source.validation_share,
        ignore=source.ignore,
        keep=source.keep,
        transform=source.transform,
        where=source.where,
        loss_weight=source.loss_weight,
        on_error=task.spec.on_error,
        takes_weights=task.weighs_labels or task.generate,
        images=images,
        sizes=chunk_sizes(task.spec, listing),
    )
    windows_key = keys.windows_key(task, source, listing, pin.earlier if pin else None)
    unsized = replace(reading, sizes=ChunkSizes(0))
    return JobSource(
        listing=listing,
        reading=reading,
        reading_keys={False: keys.reading_key(task, reading), True: keys.reading_key(task, unsized)},
        windows_key=digest(windows_key, images) if images else windows_key,
        epochs=source.epochs,
        pin=pin,
        files_key=pin.content_key if pin else "",
    )
