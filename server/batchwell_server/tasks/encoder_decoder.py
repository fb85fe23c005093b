"""What `seq2seq` and `span_corruption` share: an input for the encoder, and labels for the decoder."""

import numpy as np

from batchwell.errors import SpecError
from batchwell.v1.run_pb2 import Tensor
from batchwell_server.core.arrays import Bools, Ints
from batchwell_server.core.examples import Examples
from batchwell_server.core.tokens import Tokens
from batchwell_server.tasks.special_tokens import enclose
from batchwell_server.tasks.task import OptionsT, Task
from batchwell_server.tensors.frame import Frame


class EncoderDecoder(Task[OptionsT]):
    """`input_ids` and `attention_mask` are `[B,S]`, and `labels` is `[B,T]`. The two are padded separately.

    `max_length` limits both S and T. The model makes the decoder's input from the labels.
    """

    why_not_packed = "an encoder-decoder has no way to keep the examples of a row apart"
    shifts = False
    decoder = False
    weighs_labels = True
    labelled_part = 1

    def configure(self) -> None:
        for keyword, given in (
            ('padding_side="left"', self.spec.padding_side == "left"),
            ("position_offset", self.spec.position_offset is not None),
            ("dense_mask", self.spec.dense_mask),
        ):
            if given:
                raise SpecError(
                    f"The task {self.spec.task} can't honour {keyword}: encoder-decoders take a 2D mask, "
                    "and count positions from the left edge by themselves. Leave it out."
                )
        self.prefix = self.vocabulary.prefix
        self.suffix = self.vocabulary.suffix or (self.require_special("eos"),)

    def enclose(self, tokens: Tokens) -> Tokens:
        return enclose(self.prefix, tokens, self.suffix)

    def as_target(self, tokens: Tokens) -> Tokens:
        """Add the special tokens, and a `trained` column, without which filler rows would have a label."""
        target = self.enclose(tokens)
        return target.with_columns(trained=np.ones(target.lengths.sum(), bool))

    def count_labels(self, examples: Examples, leading: Bools | bool = True) -> Ints:
        return np.zeros(len(examples), np.int64) if self.generate else examples.parts[1].count_labels()

    def tensors(self, frame: Frame) -> dict[str, Tensor]:
        grid = frame.grid()
        tensors = {"input_ids": grid.ids(), "attention_mask": grid.attention_mask()}
        if not self.generate:
            tensors["labels"] = frame.grid(1).labels(skip_first=False, ids_name=None)
        return tensors
