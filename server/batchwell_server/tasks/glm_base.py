"""What the two GLM tasks share: their tokens, their two rows of positions and their mask.

An example is a context with bidirectional attention, followed by spans. Each span starts with sop and fills
one blank of the context. The column `blanks` is 0 except at a sop, where it holds the index of the blank's
mask token plus 1.
"""

from dataclasses import dataclass

import numpy as np

from batchwell.errors import SpecError
from batchwell.v1.run_pb2 import Tensor
from batchwell_server.core.arrays import Array, Bools, Ints, starts_of
from batchwell_server.core.tokens import Tokens, constant, id_type
from batchwell_server.tasks.task import Options, OptionsT, Task
from batchwell_server.tensors.encodings import ramps, tensor
from batchwell_server.tensors.frame import Frame
from batchwell_server.tensors.grid import Grid


class GlmBaseOptions(Options, frozen=True):
    gmask_token: str = "[gMASK]"
    sop_token: str = "<sop>"
    eop_token: str = "<eop>"


class GlmBase(Task[OptionsT]):
    why_not_cut = "a span must share a row with the context that it fills"
    weighs_labels = True

    def configure(self) -> None:
        for keyword, given, reason in (
            ("dense_mask", self.spec.dense_mask, "GLM takes a bool mask, in which True blocks"),
            ("position_offset", self.spec.position_offset, "GLM's positions start at 0"),
            ("isolate=False", not self.spec.isolate, "its mask always keeps examples apart"),
        ):
            if given:
                raise SpecError(f"The task {self.spec.task} can't honour {keyword}: {reason}. Leave it out.")
        self.sop, self.eop = self.require_token("sop_token"), self.require_token("eop_token")

    def require_token(self, option: str) -> int:
        """The id of the token that this option names."""
        token = getattr(self.options, option)
        if token not in self.vocabulary.ids:
            raise SpecError(
                f'The task {self.spec.task} needs the token "{token}", and {self.vocabulary.name} has none. '
                f'Name its own with the option {option}, or add one with added_tokens=["{token}"]. '
                'ChatGLM2 and later are causal models: they use task="sft".'
            )
        return self.vocabulary.ids[token]

    def sops(self, blanks: Ints, **flags: bool) -> Tokens:
        """Return one sop token per blank. `blanks` holds the index of each blank's mask token."""
        marks = (blanks + 1).astype(id_type(self.spec.max_length + 1))
        return constant([self.sop], len(blanks), **flags).with_columns(blanks=marks)

    def tensors(self, frame: Frame) -> dict[str, Tensor]:
        grid = frame.grid()
        blocks = _find_blocks(grid)
        tensors = {
            "input_ids": grid.ids(),
            "attention_mask": _mask(grid, blocks),
            "position_ids": _positions(grid, blocks),
        }
        return tensors if self.generate else tensors | {"labels": grid.labels(skip_first=False)}


@dataclass(frozen=True, kw_only=True)
class _Blocks:
    """The contexts, spans and left paddings of a grid, in order. Right pads join the block before them."""

    lengths: Ints
    rows: Ints
    columns: Ints
    blanks: Ints
    contexts: Bools
    spans: Bools


def _find_blocks(grid: Grid) -> _Blocks:
    stretches, real = grid.stretches
    row_starts, context_starts = starts_of(grid.row_widths), starts_of(stretches)[real]
    blanks = grid.tokens.flat("blanks")
    sops, token_starts = np.flatnonzero(blanks), starts_of(grid.tokens.lengths)
    span_starts = sops + (context_starts - token_starts)[np.searchsorted(token_starts, sops, "right") - 1]

    starts = np.unique(np.concatenate([row_starts, context_starts, span_starts]))
    rows = np.searchsorted(row_starts, starts, "right") - 1
    marks = np.zeros_like(starts)
    marks[np.searchsorted(starts, span_starts)] = blanks[sops]
    return _Blocks(
        lengths=np.diff(starts, append=grid.size),
        rows=rows,
        columns=starts - row_starts[rows],
        blanks=np.maximum(marks - 1, 0),
        contexts=np.isin(starts, context_starts),
        spans=marks > 0,
    )


def _mask(grid: Grid, blocks: _Blocks) -> Tensor:
    """The attention mask.

    A context token sees the whole context, a span's token sees its example up to itself, and a left pad sees
    nothing.
    """
    real = blocks.contexts | blocks.spans
    latest_context = np.maximum.accumulate(blocks.contexts * np.arange(len(real)))
    firsts = blocks.columns[latest_context] * real
    stops = (blocks.columns + np.where(blocks.spans, 1, blocks.lengths)) * real
    return grid.intervals(
        "bool", ramps(blocks.lengths, firsts, np.zeros_like(real)), ramps(blocks.lengths, stops, blocks.spans)
    )


def _positions(grid: Grid, blocks: _Blocks) -> Tensor:
    """The two rows of positions.

    Row 0 counts up in a context, and holds the blank's position in a span. Row 1 is 0 in a context, and
    counts from 1 in a span.
    """
    order = np.argsort(np.tile(blocks.rows, 2), kind="stable")

    def both(first_row: Array, second_row: Array) -> Array:
        return np.concatenate([first_row, second_row])[order]

    values = ramps(
        both(blocks.lengths, blocks.lengths),
        both(blocks.blanks, blocks.spans),
        both(blocks.contexts, blocks.spans),
    )
    return tensor("int64", grid.batch_rows, np.full_like(grid.batch_rows, 2), grid.batch_widths, ramps=values)
