"""The tensors that tell a model where the segments of packed rows end, when there is no mask."""

import numpy as np

from batchwell.v1.run_pb2 import Tensor
from batchwell_server.core.arrays import indices_of, restart_positions, starts_of, sum_each
from batchwell_server.tensors.encodings import integers, ramps, tensor
from batchwell_server.tensors.grid import Grid


def segment_borders(grid: Grid) -> dict[str, Tensor]:
    """Segments are numbered across the batch, and the padding at a row's end counts as one.

    `transformers` finds the borders in `position_ids` only while it has no cache, flash attention needs
    `cu_seq_lens` for more than one row, and recurrent layers need `seq_idx`.
    """
    stretches, _ = grid.stretches
    lengths = stretches[stretches > 0]
    counts = sum_each(grid.row_segments + (grid.row_pads > 0), grid.batch_rows)
    firsts = starts_of(counts)
    # Each batch's borders start with a 0.
    ends = np.zeros(len(lengths) + len(counts), np.int64)
    places = indices_of(starts_of(counts + 1) + 1, counts)
    ends[places] = lengths.cumsum() - starts_of(grid.batch_rows * grid.batch_widths).repeat(counts)

    borders = tensor("int32", counts + 1, integers=integers(ends))
    longest = tensor("python_int", integers=integers(np.maximum.reduceat(lengths, firsts)))
    return {
        "use_cache": tensor("python_bool", integers=integers(np.zeros_like(counts))),
        "cu_seq_lens_q": borders,
        "cu_seq_lens_k": Tensor(same_as="cu_seq_lens_q"),
        "max_length_q": longest,
        "max_length_k": Tensor(same_as="max_length_q"),
        "seq_idx": grid.tensor(
            "int32", ramps=ramps(lengths, restart_positions(counts), np.zeros_like(lengths))
        ),
    }
