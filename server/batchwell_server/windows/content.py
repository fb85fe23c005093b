"""What a window is made of: the examples of its chunks, as they were read."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from batchwell_server.core.examples import Examples, concatenate
from batchwell_server.orders.order import Pick, Reached
from batchwell_server.windows.tokenized import NO_EXAMPLES, TokenizedChunk


@dataclass(frozen=True, kw_only=True, eq=False)
class Content:
    examples: Examples
    # As `Step.counters`.
    counts: Counter[str]
    # One for each pick.
    reached: Sequence[Reached]
    # What the chunks take in the cache.
    stored_bytes: int


def join_chunks(picked: Sequence[tuple[Pick, Sequence[TokenizedChunk]]], stored_bytes: int) -> Content:
    chunks = [(pick.file_index, chunk) for pick, some in picked if not pick.only_measured for chunk in some]
    counts: Counter[str] = Counter()
    for _, chunk in chunks:
        counts.update(chunk.counts)
    groups = [chunk.examples for _, chunk in chunks]
    files = np.repeat(np.array([file for file, _ in chunks], np.int64), list(map(len, groups)))
    examples = replace(concatenate(groups or [NO_EXAMPLES]), files=files)
    for part in examples.parts:
        for column in part.columns.values():
            column.setflags(write=False)  # Several windows may be made of it.
    reached = [Reached(some[-1].progress, some[-1].last) for _, some in picked]
    return Content(examples=examples, counts=counts, reached=reached, stored_bytes=stored_bytes)
