"""`preference`: a chosen and a rejected answer to one prompt, as TRL's DPO trainer tokenizes them."""

from dataclasses import replace

import numpy as np

from batchwell.v1.run_pb2 import Tensor
from batchwell_server.core.arrays import Bools, Ints, restart_positions
from batchwell_server.core.counts import Counts
from batchwell_server.core.examples import Examples
from batchwell_server.core.tokens import concatenate, shared_start
from batchwell_server.sources.chunk import Chunk, Shape
from batchwell_server.tasks import overlong
from batchwell_server.tasks.completions import CompletionOptions, Completions, train_after
from batchwell_server.tasks.conversations import CONTEXT_ROLES, TEMPLATE_ROLES
from batchwell_server.tasks.numbers import number_tensor, read_numbers
from batchwell_server.tensors.frame import Frame
from batchwell_server.tokenizer.tokenizer import Tokenizer

# Numbers that a record may have for the loss: a reward model's margin, and DPO's reference log-probabilities.
_NUMBERS = ("margin", "ref_chosen_logps", "ref_rejected_logps")


class Preference(Completions[CompletionOptions]):
    """An example has two parts: the prompt with the chosen answer, and the prompt with the rejected one.

    In both, the completion starts at the first token where either part differs from the prompt's own tokens.
    """

    overlong_choices = ("truncate", "truncate_left", "drop")
    why_not_packed = "trainers find a pair's two answers by their rows"

    def configure(self) -> None:
        super().configure()
        # The first release's clients, which all get the legacy order, can't read a tensor of floats.
        extras = (*TEMPLATE_ROLES, *(() if self.spec.is_legacy else _NUMBERS))
        self.shapes = (
            Shape(("prompt", "chosen", "rejected"), CONTEXT_ROLES, extras),
            Shape(("chosen", "rejected"), CONTEXT_ROLES, extras),
        )

    def encode(self, chunk: Chunk, tokenizer: Tokenizer) -> Examples:
        kept, prompts, answers = self.encode_answers(chunk, tokenizer, ("chosen", "rejected"))
        shared = np.minimum(*(shared_start(prompts, answer) for answer in answers))
        parts = tuple(train_after(answer, shared) for answer in answers)
        values = {name: one for role in _NUMBERS for name, one in read_numbers(chunk, role, kept).items()}
        return Examples(parts, chunk.records[kept], values=values)

    def fit(self, examples: Examples, counts: Counts) -> Examples:
        fitted = super().fit(examples, counts)
        if fitted is examples or self.overlong == "drop":
            return fitted
        if self.overlong == "truncate":
            overlong.count_lost_stops(examples, fitted, counts)
        # A pair with no label left is dropped later, so it isn't counted here.
        alike = np.flatnonzero(_are_alike(fitted) & (self.count_labels(fitted) > 0))
        counts.add("noted.pair_identical", fitted, alike[~_are_alike(examples.take(alike))])
        return fitted

    def count_labels(self, examples: Examples, leading: Bools | bool = True) -> Ints:
        chosen, rejected = (part.count_labels(skip=1) for part in examples.parts)
        return chosen + rejected

    def slot_lengths(self, examples: Examples) -> list[Ints]:
        return [np.maximum(*(part.lengths for part in examples.parts))] * 2

    def tensors(self, frame: Frame) -> dict[str, Tensor]:
        numbers: dict[str, Tensor] = {}
        for name in _NUMBERS:
            numbers |= number_tensor(frame, name, zero_is_none=name == "margin")
        batches = np.repeat(np.arange(len(frame.batch_rows)), frame.batch_rows)
        order = np.argsort(np.tile(batches, 2), kind="stable")
        rows = concatenate(frame.examples.parts).take(order)
        if frame.padding.left:
            # A row's first token would be predicted from a pad.
            rows = rows.with_columns(trained=rows.flat("trained") & (restart_positions(rows.lengths) > 0))
        examples = Examples((rows,), np.tile(frame.examples.records, 2)[order])
        frame = replace(frame, examples=examples, batch_rows=2 * frame.batch_rows)
        tensors = super().tensors(frame)
        del tensors["labels"]
        return tensors | {"completion_mask": frame.grid().trained_mask()} | numbers


def _are_alike(pairs: Examples) -> Bools:
    chosen, rejected = pairs.parts
    alike: Bools = chosen.lengths == rejected.lengths
    alike[alike] = shared_start(chosen.take(alike), rejected.take(alike)) == chosen.lengths[alike]
    return alike
