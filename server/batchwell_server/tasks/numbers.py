"""Numbers in a record that the loss uses: a pair's margin, or the reference model's log-probabilities."""

from collections.abc import Sequence

import numpy as np

from batchwell.v1.run_pb2 import Tensor
from batchwell_server.core.arrays import Array, sum_each
from batchwell_server.sources.chunk import Chunk
from batchwell_server.tensors.frame import Frame
from batchwell_server.tensors.per_row import numbers, only_in


def read_numbers(chunk: Chunk, role: str, kept: Sequence[int]) -> dict[str, Array]:
    """Read a role for `Examples.values`, as (number, 1) per record that has it, and (0, 0) for the others."""
    if role not in chunk.columns:
        return {}
    given = np.array([chunk.columns[role][index] for index in kept], np.float32)
    return {role: np.stack([np.nan_to_num(given), ~np.isnan(given)], axis=1)}


def number_tensor(frame: Frame, name: str, *, zero_is_none: bool = False) -> dict[str, Tensor]:
    """Return the tensor for the batches in which every example has the number.

    With `zero_is_none`, a missing number counts as 0, so one example that has it is enough.
    """
    if name not in frame.examples.values:
        return {}
    values, given = frame.examples.values[name].T
    has = sum_each(given > 0, frame.batch_rows) > 0
    if not zero_is_none:
        has = sum_each((given == 0) & ~frame.filler, frame.batch_rows) == 0
        has &= sum_each(~frame.filler, frame.batch_rows) > 0
    return only_in(has, {name: numbers(values, frame.batch_rows)})
