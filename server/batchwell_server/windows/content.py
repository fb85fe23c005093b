"""The content of a window: the examples of its chunks, before they are cut or shuffled."""

from array import array
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from batchwell_server.core.arrays import Array, Ints
from batchwell_server.core.counts import origin_number
from batchwell_server.core.examples import Examples, concatenate
from batchwell_server.orders.order import Reached
from batchwell_server.windows.tokenized import NO_EXAMPLES, TokenizedChunk


class ChunkName(NamedTuple):
    file_index: int
    file_name: str
    # The chunk's key in the cache.
    key: str


@dataclass(frozen=True, kw_only=True, eq=False)
class Content:
    examples: Examples
    # The counters, with the same keys as `Step.counters`.
    counts: Counter[str]
    # The records behind each counter, in the same form as `Counts.origins`.
    counted: Mapping[str, Ints] = field(default_factory=dict)
    # The window's chunks, and how many of the examples came from each.
    chunks: Sequence[ChunkName] = ()
    chunk_examples: Sequence[int] = ()
    # What reading revealed about each extent, with one entry per `Pick`.
    reached: Sequence[Reached]
    # The total size of the chunks in the cache.
    stored_bytes: int

    def file_names(self) -> Array:
        """Return the name of each example's file."""
        return np.repeat(np.array([chunk.file_name for chunk in self.chunks], object), self.chunk_examples)


def _join_counted(chunks: Sequence[tuple[int, TokenizedChunk]]) -> dict[str, Ints]:
    """Merge the chunks' counted records into one array of origin numbers per counter.

    Every record may have a note, so nothing here loops over records.
    """
    by_key: dict[str, list[tuple[int, array[int]]]] = defaultdict(list)
    for file, chunk in chunks:
        start = origin_number(file, 0)
        for key, records in chunk.counted.items():
            by_key[key].append((start, records))
    counted = {}
    for key, pairs in by_key.items():
        starts, parts = zip(*pairs, strict=True)
        counted[key] = np.repeat(starts, list(map(len, parts))) + np.frombuffer(b"".join(parts), np.int64)
    return counted


def join_chunks(
    names: Sequence[ChunkName],
    loaded: Sequence[TokenizedChunk],
    reached: Sequence[Reached],
    stored_bytes: int,
) -> Content:
    chunks = [(name.file_index, chunk) for name, chunk in zip(names, loaded, strict=True)]
    counts: Counter[str] = Counter()
    for _, chunk in chunks:
        counts.update(chunk.counts)
    counted = _join_counted(chunks)
    groups = [chunk.examples for _, chunk in chunks]
    sizes = list(map(len, groups))
    files = np.repeat(np.array([file for file, _ in chunks], np.int64), sizes)
    examples = replace(concatenate(groups or [NO_EXAMPLES]), files=files)
    for part in examples.parts:
        for column in part.columns.values():
            column.setflags(write=False)  # Several windows may be built from the same content.
    return Content(
        examples=examples,
        counts=counts,
        counted=counted,
        chunks=names,
        chunk_examples=sizes,
        reached=reached,
        stored_bytes=stored_bytes,
    )
