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

# The version of tokenized chunks. It covers how files are read, what tasks encode, and the stored form.
TOKENS_VERSION = 9
# The version of everything that is made from the chunks: orders, windows, packets and surveys.
BATCHES_VERSION = 10
# The version of decoded images.
PIXELS_VERSION = 2


def tokens_key(task: Task[Any]) -> str:
    """Hash all that decides a record's examples. The tokenizer's digest covers the `transformers` version."""
    settings = (task.spec.task, task.token_settings(), task.fingerprint())
    return digest(TOKENS_VERSION, _library_versions(), task.vocabulary.content_digest, *settings)


def reading_key(task: Task[Any], reading: Reading) -> str:
    return digest(tokens_key(task), reading)


def extent_key(reading_key: str, extent: Extent) -> str:
    """With an index, this names a tokenized chunk."""
    return digest(reading_key, _identity(extent.file), extent.start, extent.stop)


def windows_key(task: Task[Any], source: Source, listing: Listing, earlier: EarlierPass | None) -> str:
    """Return the key that names a window, together with a cursor's salt, halvings and `WindowId`.

    Unlike a fingerprint, it covers every value in full, and the versions of the files.
    """
    spec = replace(task.spec, sources=(replace(source, name="", weight=1),), batch_size=0)
    spec = replace(spec, weight_by="rows", stages=(), max_tokens=0)
    files = [(file.name, file.extent_bytes, file.expansion, *_identity(file)) for file in listing.files]
    settings = (task.position_offset, task.source_settings(source.name))
    return digest(BATCHES_VERSION, tokens_key(task), spec, settings, files, earlier)


def _identity(file: File) -> tuple[object, ...]:
    """Identify a file. The path is included, as files written together can share their size and times."""
    index = _identity(file.index) if file.index else ()
    return file.url, file.size, file.version, guess(file.name), file.single_chunk, *index


@cache
def _library_versions() -> list[str]:
    return [version(name) for name in ("fastokens", "tokenizers", "jinja2")]
