"""What a window is made of: the examples of its chunks, as they were read."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from batchwell_server.core.arrays import Ints
from batchwell_server.core.counts import origin_number
from batchwell_server.core.examples import Examples, concatenate
from batchwell_server.orders.order import Pick, Reached
from batchwell_server.windows.tokenized import NO_EXAMPLES, TokenizedChunk


@dataclass(frozen=True, kw_only=True, eq=False)
class Content:
    examples: Examples
    # As `Step.counters`.
    counts: Counter[str]
    # As `Counts.origins`.
    counted: Mapping[str, Ints] = field(default_factory=dict)
    # One for each pick.
    reached: Sequence[Reached]
    # What the chunks take in the cache.
    stored_bytes: int


def join_chunks(picked: Sequence[tuple[Pick, Sequence[TokenizedChunk]]], stored_bytes: int) -> Content:
    chunks = [(pick.file_index, chunk) for pick, some in picked if not pick.only_measured for chunk in some]
    counts: Counter[str] = Counter()
    origins: dict[str, list[int]] = defaultdict(list)
    for file, chunk in chunks:
        counts.update(chunk.counts)
        for key, records in chunk.counted.items():
            origins[key] += (origin_number(file, record) for record in records)
    counted = {key: np.array(numbers, np.int64) for key, numbers in origins.items()}
    groups = [chunk.examples for _, chunk in chunks]
    files = np.repeat(np.array([file for file, _ in chunks], np.int64), list(map(len, groups)))
    examples = replace(concatenate(groups or [NO_EXAMPLES]), files=files)
    for part in examples.parts:
        for column in part.columns.values():
            column.setflags(write=False)  # Several windows may be made of it.
    reached = [Reached(some[-1].progress, some[-1].last) for _, some in picked]
    return Content(
        examples=examples, counts=counts, counted=counted, reached=reached, stored_bytes=stored_bytes
    )
