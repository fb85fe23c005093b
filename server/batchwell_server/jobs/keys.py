"""The names under which values are cached. A name changes when its value could, and only then.

Code is no part of a name, so that an upgrade keeps the tokens. Instead, raise a version below with any change
that could alter a value for any input. `tests/stored/test_cache_formats.py` notices most such changes.
"""

from dataclasses import replace
from functools import cache
from importlib.metadata import version
from typing import Any

from batchwell_server.core.digests import digest
from batchwell_server.core.spec import Source
from batchwell_server.sources.chunk import Reading
from batchwell_server.sources.extents import Extent, File, Listing
from batchwell_server.sources.pin import EarlierPass
from batchwell_server.sources.sniff import guess
from batchwell_server.tasks.task import Task

# Of tokenized chunks: how files are read, what tasks encode, and the stored form.
TOKENS_VERSION = 8
# Of all that is made from them: orders, windows, packets and surveys.
BATCHES_VERSION = 9
# Of decoded images.
PIXELS_VERSION = 2


def tokens_key(task: Task[Any]) -> str:
    """All that decides what a record becomes. The tokenizer's digest has the version of `transformers`."""
    settings = (task.spec.task, task.token_settings(), task.fingerprint())
    return digest(TOKENS_VERSION, _library_versions(), task.vocabulary.content_digest, *settings)


def reading_key(task: Task[Any], reading: Reading) -> str:
    return digest(tokens_key(task), reading)


def extent_key(reading_key: str, extent: Extent) -> str:
    """With an index, this names a tokenized chunk."""
    return digest(reading_key, _identity(extent.file), extent.start, extent.stop)


def windows_key(task: Task[Any], source: Source, listing: Listing, earlier: EarlierPass | None) -> str:
    """With a cursor's salt, halvings and `WindowId`, this names a window.

    Unlike a fingerprint, it holds every value whole, and the versions of the files.
    """
    spec = replace(task.spec, sources=(replace(source, name="", weight=1),), batch_size=0)
    spec = replace(spec, weight_by="rows", stages=(), max_tokens=0)
    files = [(file.name, file.extent_bytes, file.expansion, *_identity(file)) for file in listing.files]
    settings = (task.position_offset, task.source_settings(source.name))
    return digest(BATCHES_VERSION, tokens_key(task), spec, settings, files, earlier)


def _identity(file: File) -> tuple[object, ...]:
    """The path is in it, since files that were written together can have the same size and times."""
    index = _identity(file.index) if file.index else ()
    return file.url, file.size, file.version, guess(file.name), file.single_chunk, *index


@cache
def _library_versions() -> list[str]:
    return [version(name) for name in ("fastokens", "tokenizers", "jinja2")]
