"""What a window is made of: the examples of its chunks, as they were read."""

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
    # In the cache.
    key: str


@dataclass(frozen=True, kw_only=True, eq=False)
class Content:
    examples: Examples
    # As `Step.counters`.
    counts: Counter[str]
    # As `Counts.origins`.
    counted: Mapping[str, Ints] = field(default_factory=dict)
    # Its chunks, and how many of the examples each gave.
    chunks: Sequence[ChunkName] = ()
    chunk_examples: Sequence[int] = ()
    # One for each pick.
    reached: Sequence[Reached]
    # What the chunks take in the cache.
    stored_bytes: int

    def file_names(self) -> Array:
        """One for each example."""
        return np.repeat(np.array([chunk.file_name for chunk in self.chunks], object), self.chunk_examples)


def _join_counted(chunks: Sequence[tuple[int, TokenizedChunk]]) -> dict[str, Ints]:
    """Every record may have a note, so nothing here loops over records."""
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
            column.setflags(write=False)  # Several windows may be made of it.
    return Content(
        examples=examples,
        counts=counts,
        counted=counted,
        chunks=names,
        chunk_examples=sizes,
        reached=reached,
        stored_bytes=stored_bytes,
    )
