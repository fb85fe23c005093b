"""A job: a spec, resolved against its files and its tokenizer as they are now."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import batchwell_server
from batchwell.v1.service_pb2 import Resolution
from batchwell_server.core.digests import digest
from batchwell_server.core.spec import Source, Spec
from batchwell_server.jobs.encoding import Recipe
from batchwell_server.jobs.fingerprint import take_fingerprint
from batchwell_server.jobs.tokenizers import LoadedTokenizer
from batchwell_server.layouts import choose_layout
from batchwell_server.layouts.layout import Layout
from batchwell_server.sources.chunk import Reading
from batchwell_server.sources.extents import ChunkSizes, Listing
from batchwell_server.tasks import make_task
from batchwell_server.tasks.task import Task
from batchwell_server.windows.order import Order


def _digest_code() -> str:
    modules = sorted(Path(batchwell_server.__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(module.read_bytes() for module in modules)).hexdigest()


# It is in every cache key, so that what another release stored is a miss, whatever changed between them.
_CODE_DIGEST = _digest_code()


@dataclass(frozen=True, kw_only=True)
class JobSource:
    order: Order
    reading: Reading
    # With a file's version and a range of it, this names a tokenized chunk.
    chunks_key: str
    # With a `WindowId`, this names a window.
    windows_key: str


@dataclass(frozen=True, kw_only=True)
class Job:
    task: Task[Any]
    layout: Layout
    recipe: Recipe
    # Held so that the recipe's file stays.
    tokenizer: LoadedTokenizer
    sources: Sequence[JobSource]
    resolution: Resolution
    # With a position, a world size and a rank, this names a run.
    key: str

    @property
    def spec(self) -> Spec:
        return self.task.spec


def make_job(spec: Spec, tokenizer: LoadedTokenizer, listings: Sequence[Listing]) -> Job:
    vocabulary = tokenizer.vocabulary
    task = make_task(spec, vocabulary)
    layout = choose_layout(task)
    tokens_key = digest(
        _CODE_DIGEST, vocabulary.content_digest, spec.task, task.token_settings(), task.fingerprint()
    )
    fingerprint = take_fingerprint(task, listings)
    # Unlike the fingerprint, the keys hold every value whole, and the versions of the files.
    rows_key = digest(tokens_key, replace(spec, batch_size=0), task.position_offset)
    sources = [
        _open_source(source, listing, task, tokens_key, rows_key)
        for source, listing in zip(spec.sources, listings, strict=True)
    ]
    files = [file for listing in listings for file in listing.files]
    return Job(
        task=task,
        layout=layout,
        recipe=Recipe(digest(tokens_key, spec.options), replace(spec, sources=()), tokenizer.candidates_path),
        tokenizer=tokenizer,
        sources=sources,
        resolution=Resolution(
            fingerprint=fingerprint,
            vocab_size=vocabulary.size,
            files=len(files),
            bytes=sum(file.size for file in files),
        ),
        key=digest(spec.batch_size, [source.windows_key for source in sources]),
    )


def _open_source(
    source: Source, listing: Listing, task: Task[Any], tokens_key: str, rows_key: str
) -> JobSource:
    reading = Reading(
        shapes=task.shapes,
        columns=source.columns,
        format=source.format,
        encoding=source.encoding,
        split=source.split,
        validation_share=source.validation_share,
        on_error=task.spec.on_error,
        sizes=ChunkSizes(listing.chunk_bytes),
    )
    return JobSource(
        order=Order(listing, task.spec),
        reading=reading,
        chunks_key=digest(tokens_key, reading),
        windows_key=digest(rows_key, source.name, listing.files),
    )
