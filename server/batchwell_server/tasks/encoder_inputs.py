"""What the classifiers and `embedding` share: adding special tokens and token types to texts."""

import numpy as np

from batchwell.errors import SpecError
from batchwell.v1.run_pb2 import Tensor
from batchwell_server.core.arrays import indices_of, starts_of
from batchwell_server.core.tokens import Tokens, id_type
from batchwell_server.tasks.task import OptionsT, Task
from batchwell_server.tensors.frame import Frame
from batchwell_server.tokenizer.vocabulary import TEXT, Pattern


class EncoderInputs(Task[OptionsT]):
    """Texts are cached without special tokens, and get them after they are cut to length."""

    shifts = False
    decoder = False

    def refuse_dense_mask(self) -> None:
        if self.spec.dense_mask:
            raise SpecError(f"The task {self.spec.task} pools by a 2D attention_mask. Leave out dense_mask.")

    def room_in(self, pattern: Pattern) -> int:
        """How many tokens of text fit."""
        texts = sum(token == TEXT for token, _ in pattern)
        if self.spec.max_length < len(pattern):
            raise SpecError(
                f"max_length={self.spec.max_length} leaves no room for text beside the tokenizer's special "
                f"tokens. Pass at least {len(pattern)}."
            )
        return self.spec.max_length - len(pattern) + texts

    def fill(self, pattern: Pattern, *texts: Tokens) -> Tokens:
        """Put the texts into the pattern of special tokens.

        The special tokens are 0 in all other columns. The column `types` is left out if it would be all 0.
        """
        lengths = sum(text.lengths for text in texts) + np.full(len(texts[0]), len(pattern) - len(texts))
        size, at, upcoming = int(lengths.sum()), starts_of(lengths), iter(texts)
        columns = {name: np.zeros(size, column.dtype) for name, column in texts[0].columns.items()}
        columns["ids"] = np.zeros(size, id_type(self.vocabulary.size))
        types = np.zeros(size, np.uint8)
        for token, kind in pattern:
            if token == TEXT:
                text = next(upcoming)
                places, at = indices_of(at, text.lengths), at + text.lengths
                for name, column in columns.items():
                    column[places] = text.flat(name)
            else:
                places, at = at, at + 1
                columns["ids"][places] = token
            if kind:
                types[places] = kind
        if self.vocabulary.has_token_types and any(kind for _, kind in pattern):
            columns["types"] = types
        return Tokens.of(lengths, **columns)

    def inputs(self, frame: Frame, part: int = 0) -> dict[str, Tensor]:
        """Return the tensors that the tokenizer itself would return for padded rows."""
        grid = frame.grid(part)
        tensors = {"input_ids": grid.ids()}
        if self.vocabulary.has_token_types:
            tensors["token_type_ids"] = grid.token_types()
        tensors["attention_mask"] = grid.attention_mask()
        if frame.padding.left or self.spec.position_offset is not None:
            tensors["position_ids"] = grid.positions(self.position_offset)
        return tensors
