"""Where the tokens of a packet's rows lie among their padding, and the tensors that follow from that."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from batchwell.errors import SpecError
from batchwell.v1.run_pb2 import Intervals, Ramps, Scatter, Selection, Tensor
from batchwell_server.core.arrays import (
    Array,
    Bools,
    Ints,
    gather,
    indices_of,
    round_up,
    starts_of,
    sum_each,
    true_ranges,
    weave,
)
from batchwell_server.core.spec import MAX_MASK_BYTES
from batchwell_server.core.tokens import Tokens, join
from batchwell_server.tensors.encodings import alternate, integers, ramps, tensor

IGNORED_LABEL = -100
_MASK_ENTRY_BYTES = {"bool": 1, "bfloat16": 2, "float16": 2, "float32": 4, "float64": 8}


@dataclass(frozen=True, kw_only=True)
class Padding:
    pad_id: int
    left: bool = False
    multiple: int = 1
    # The width of every batch. If None, each batch is as wide as its longest row.
    width: int | None = None
    # Each segment is padded to a multiple of this.
    alignment: int = 1
    # Whether the rows of a batch are joined into one, which is padded only at its end.
    flat: bool = False

    def slots(self, row_lengths: Ints, batch_rows: Ints) -> int:
        """Return the total number of tokens and pads in all batches."""
        return int((self.widths(row_lengths, batch_rows) * (1 if self.flat else batch_rows)).sum())

    def widths(self, row_lengths: Ints, batch_rows: Ints) -> Ints:
        """The width of each batch. The rows are the last axis, and any others are kept."""
        if self.flat:
            totals = np.add.reduceat(row_lengths, starts_of(batch_rows), axis=-1)
            return round_up(totals, math.lcm(self.multiple, self.alignment))
        longest: Ints = np.maximum.reduceat(row_lengths, starts_of(batch_rows), axis=-1)
        if self.width:
            return np.full_like(longest, self.width)
        return round_up(longest, self.multiple)


class Grid:
    """The `[B,L]` slots of several batches, end to end.

    A segment is a stretch of a row whose tokens attend to each other. Unless `row_segments` says otherwise,
    each sequence of `tokens` is a row of one segment.
    """

    def __init__(
        self, tokens: Tokens, batch_rows: Ints, padding: Padding, row_segments: Ints | None = None
    ) -> None:
        self.unaligned_lengths = tokens.lengths
        if padding.alignment > 1:
            tokens = _aligned(tokens, padding)
        if row_segments is None:
            row_segments = np.ones(len(tokens), np.int64)
        if padding.flat:
            row_segments, batch_rows = sum_each(row_segments, batch_rows), np.ones_like(batch_rows)
        self.tokens = tokens
        self.padding = padding
        self.batch_rows = batch_rows
        self.row_segments = row_segments
        row_lengths = sum_each(tokens.lengths, self.row_segments)
        self.batch_widths = padding.widths(row_lengths, batch_rows)
        self.row_widths = self.batch_widths.repeat(batch_rows)
        self.size = int(self.row_widths.sum())
        self.row_pads = self.row_widths - row_lengths

        self._shapes = integers(weave(batch_rows, self.batch_widths))
        # For each segment: the index of its first token, among the tokens and among the slots.
        self._token_starts = starts_of(tokens.lengths)
        pads_before = starts_of(self.row_pads) + self.row_pads * padding.left
        self._slot_starts = self._token_starts + pads_before.repeat(self.row_segments)

    def tensor(self, dtype: str = "int64", **encoding: Any) -> Tensor:
        """A `[B,L]` tensor."""
        return Tensor(dtype=dtype, dimensions=2, shapes=self._shapes, **encoding)

    def ids(self) -> Tensor:
        return self.column("ids", fill=self.padding.pad_id)

    def column(self, name: str, fill: int) -> Tensor:
        lengths = alternate(self._slot_starts, self._slot_starts + self.tokens.lengths, self.size)
        return self._scatter(lengths, self.tokens.flat(name), fill)

    def token_types(self) -> Tensor:
        """The column `types`, or zeros where the tokens lack it."""
        if "types" in self.tokens.columns:
            return self.column("types", fill=0)
        return self.tensor(ramps=ramps(np.array([self.size]), *np.zeros((2, 1), np.int64)))

    def labels(self, *, skip_first: bool, ids_name: str | None = "input_ids") -> Tensor:
        """Return the targets of the trained tokens.

        If the targets are the ids themselves, the result refers to the tensor `ids_name` and doesn't repeat
        them.
        """
        starts, lengths, slots = self._trained_ranges(skip_first)
        selected = alternate(slots, slots + lengths, self.size)
        if ids_name is None or "targets" in self.tokens.columns:
            return self._scatter(
                selected, gather(self.tokens.flat("targets"), starts, lengths), IGNORED_LABEL
            )
        return self.tensor(
            selection=Selection(lengths=integers(selected), tensor=ids_name, fill=IGNORED_LABEL)
        )

    def shifted_labels(self) -> Tensor:
        """Return each label one slot earlier, at the output that predicts it. No label leaves its segment."""
        starts, lengths, slots = self._trained_ranges(skip_first=True)
        selected = alternate(slots - 1, slots - 1 + lengths, self.size)
        return self._scatter(selected, gather(self.tokens.flat("targets"), starts, lengths), IGNORED_LABEL)

    def label_weights(self, *, skip_first: bool) -> Array:
        """For every slot, the loss weight of its label, or 0."""
        starts, lengths, slots = self._trained_ranges(skip_first)
        weights = np.zeros(self.size, np.float32)
        weights[indices_of(slots, lengths)] = gather(self.tokens.flat("weights"), starts, lengths)
        return weights

    def trained_mask(self) -> Tensor:
        """1 on the tokens that have a label."""
        _, lengths, slots = self._trained_ranges(skip_first=False)
        stretches = alternate(slots, slots + lengths, self.size)
        return self.tensor(ramps=ramps(stretches, np.arange(len(stretches)) % 2, np.zeros_like(stretches)))

    def attention_mask(self) -> Tensor:
        """1 on real tokens."""
        lengths, real = self.stretches
        return self.tensor(ramps=ramps(lengths, real, np.zeros_like(lengths)))

    def positions(self, offset: int) -> Tensor:
        """Count from `offset` in each segment. Left padding is 0, and right padding counts like a segment."""
        lengths, real = self.stretches
        counted = real | (not self.padding.left)
        return self.tensor(ramps=ramps(lengths, counted * offset, counted))

    def dense_mask(self, dtype: str, *, prefixes: Ints | int = 0, reverse: bool = False) -> Tensor:
        """An additive `[B,1,L,L]` mask that keeps segments apart, and lets a pad see only itself.

        A token sees itself, those before it (`reverse`: those after it), and its segment's first `prefixes`.
        """
        lengths, real = self.stretches
        columns = starts_of(lengths) - np.repeat(starts_of(self.row_widths), self.row_segments + 1)
        heads = np.zeros_like(lengths)
        heads[real] = lengths[real] if reverse else prefixes
        # Split each stretch in two: a head whose queries all see the same keys, and a causal rest.
        halves = weave(heads, lengths - heads)
        never = np.zeros_like(real)
        firsts = ramps(halves, weave(columns, columns), weave(never | reverse, ~real))
        stops = ramps(halves, weave(columns + heads, columns + heads + 1), weave(never, ~never))
        return self.intervals(dtype, firsts, stops)

    def intervals(self, dtype: str, firsts: Ramps, stops: Ramps) -> Tensor:
        """A `[B,1,L,L]` mask in which the query of each slot sees the columns from `firsts` up to `stops`."""
        for rows, width in set(zip(self.batch_rows.tolist(), self.batch_widths.tolist(), strict=True)):
            check_mask_size(rows, width, dtype)
        shape = (self.batch_rows, np.ones_like(self.batch_rows), self.batch_widths, self.batch_widths)
        return tensor(dtype, *shape, intervals=Intervals(firsts=firsts, stops=stops))

    @cached_property
    def stretches(self) -> tuple[Ints, Bools]:
        """The lengths of the segments and of each row's padding (even if 0), and which are segments."""
        counts = self.row_segments + 1
        pads = starts_of(counts) if self.padding.left else counts.cumsum() - 1
        real = np.ones(len(self.tokens) + len(pads), bool)
        real[pads] = False
        lengths = np.empty(len(real), np.int64)
        lengths[real], lengths[pads] = self.tokens.lengths, self.row_pads
        return lengths, real

    def _scatter(self, lengths: Ints, values: Array, fill: int) -> Tensor:
        scattered = self.tensor(scatter=Scatter(lengths=integers(lengths), fill=fill))
        integers(values, into=scattered.scatter.values)
        return scattered

    def _trained_ranges(self, skip_first: bool) -> tuple[Ints, Ints, Ints]:
        """The first token, length and first slot of each stretch of labels. No stretch spans two segments."""
        filled = self.tokens.lengths > 0
        firsts = self._token_starts[filled]
        if "trained" not in self.tokens.columns:
            lengths = self.tokens.lengths[filled]
            return firsts + skip_first, lengths - skip_first, self._slot_starts[filled] + skip_first
        trained = self.tokens.flat("trained").copy()
        trained[firsts] &= not skip_first
        starts, stops = true_ranges(trained)
        crossed = firsts[1:][trained[firsts[1:]] & trained[firsts[1:] - 1]]
        starts, stops = np.sort(np.append(starts, crossed)), np.sort(np.append(stops, crossed))
        segments = np.searchsorted(self._token_starts, starts, side="right") - 1
        return starts, stops - starts, starts + (self._slot_starts - self._token_starts)[segments]


def check_mask_size(rows: int, width: int, dtype: str) -> None:
    """Refuse an oversized mask. It is sent as two numbers per token, so only the trainer would fail."""
    size = rows * width**2 * _MASK_ENTRY_BYTES[dtype]
    if size >= MAX_MASK_BYTES:
        raise SpecError(
            f"A batch's attention mask of {rows} x {width:,} x {width:,} {dtype} values takes "
            f"{size / (1 << 30):,.0f} GiB, and must stay under {MAX_MASK_BYTES >> 30} GiB. Lower "
            "max_length or batch_size. Or leave out dense_mask, if you passed it: packed examples are then "
            "kept apart by position_ids."
        )


def _aligned(tokens: Tokens, padding: Padding) -> Tokens:
    """Each sequence with pads at its end. They are part of its segment, and have no label."""
    missing = -tokens.lengths % padding.alignment
    count = int(missing.sum())
    pads = Tokens.of(missing, ids=np.full(count, padding.pad_id, np.uint32), trained=np.zeros(count, bool))
    return join(tokens, pads)
