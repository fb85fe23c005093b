"""The batch of Megatron's `GPTDataset`, from rows whose labels are already shifted."""

from dataclasses import replace

import numpy as np

from batchwell.v1.run_pb2 import Tensor
from batchwell_server.core.arrays import Ints, indices_of, starts_of, sum_each
from batchwell_server.tensors.encodings import integers, ramps, tensor
from batchwell_server.tensors.frame import Frame
from batchwell_server.tensors.grid import Grid


def megatron_tensors(frame: Frame, *, with_mask: bool, position_offset: int) -> dict[str, Tensor]:
    """Pads have the id 0 and the label 0. Only `loss_mask` says which labels count."""
    grid = replace(frame, padding=replace(frame.padding, pad_id=0)).grid()
    separates = frame.packed and (frame.isolate or frame.padding.flat)
    lengths, row_segments = _segments(grid, pads_apart=separates and (with_mask or frame.padding.flat))
    ones = np.ones_like(lengths)
    loss_mask = grid.trained_mask()
    loss_mask.dtype = "float32"
    tensors = {
        "tokens": grid.ids(),
        "labels": grid.column("targets", fill=0),
        "loss_mask": loss_mask,
        "position_ids": grid.tensor(ramps=ramps(lengths, ones * position_offset, ones)),
    }
    if with_mask:
        columns = starts_of(lengths) - starts_of(grid.row_widths).repeat(row_segments)
        firsts, stops = ramps(lengths, columns, 0 * ones), ramps(lengths, columns + 1, ones)
        return tensors | {"attention_mask": grid.intervals("bool", firsts, stops)}
    if not separates:
        return tensors
    longest = np.maximum.reduceat(lengths, starts_of(row_segments))
    tensors["max_seqlen"] = tensor("int32", grid.batch_rows, integers=integers(longest))
    if not frame.padding.flat:
        return tensors | {"cu_seqlens": _filled_borders(grid, lengths, row_segments)}
    slots, is_example = grid.stretches
    unaligned = slots.copy()
    unaligned[is_example] = grid.unaligned_lengths
    return tensors | {
        "cu_seqlens": _borders(unaligned[slots > 0], row_segments),
        "cu_seqlens_padded": _borders(lengths, row_segments),
    }


def _segments(grid: Grid, *, pads_apart: bool) -> tuple[Ints, Ints]:
    """The segments' lengths, and how many each row has.

    With `pads_apart`, a row's padding is a segment of its own. Otherwise it is part of the row's last
    segment.
    """
    if pads_apart:
        lengths, _ = grid.stretches
        return lengths[lengths > 0], grid.row_segments + (grid.row_pads > 0)
    lengths = grid.tokens.lengths.copy()
    lengths[grid.row_segments.cumsum() - 1] += grid.row_pads
    return lengths, grid.row_segments


def _ends(lengths: Ints, row_segments: Ints) -> Ints:
    """A 0 for each row, and then where each of its segments ends.

    >>> _ends(np.array([3, 2, 4]), np.array([2, 1]))
    array([0, 3, 5, 0, 4])
    """
    ends = np.zeros(len(lengths) + len(row_segments), np.int64)
    row_starts = starts_of(sum_each(lengths, row_segments)).repeat(row_segments)
    ends[indices_of(starts_of(row_segments + 1) + 1, row_segments)] = lengths.cumsum() - row_starts
    return ends


def _borders(lengths: Ints, row_segments: Ints) -> Tensor:
    """`[1, segments + 1]`, for batches of one row."""
    shape = np.ones_like(row_segments), row_segments + 1
    return tensor("int32", *shape, integers=integers(_ends(lengths, row_segments)))


def _filled_borders(grid: Grid, lengths: Ints, row_segments: Ints) -> Tensor:
    """Return the borders as `[B, L + 1]`. The last border is repeated, so that all rows have one shape."""
    ends = _ends(lengths, row_segments)
    repeats = np.ones_like(ends)
    repeats[(row_segments + 1).cumsum() - 1] += grid.row_widths - row_segments
    return tensor("int32", grid.batch_rows, grid.batch_widths + 1, ramps=ramps(repeats, ends, 0 * ends))
