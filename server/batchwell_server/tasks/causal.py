"""`causal`: plain text for a decoder, with loss on every token."""

from batchwell_server.core.examples import Examples
from batchwell_server.core.tokens import constant, join, strip_end
from batchwell_server.sources.chunk import Chunk, Shape
from batchwell_server.tasks.pretokenized import PRETOKENIZED, pass_through
from batchwell_server.tasks.task import Options, Task
from batchwell_server.tokenizer.tokenizer import Tokenizer


class Causal(Task[Options]):
    """A text with the tokenizer's own special tokens, ending in exactly one eos."""

    shapes = (Shape(("text",)), PRETOKENIZED)
    overlong_choices = ("split", "truncate", "truncate_left", "drop")
    weighs_labels = True

    def configure(self) -> None:
        self.eos = self.require_special("eos")
        suffix = self.vocabulary.suffix
        self.suffix = suffix if suffix[-1:] == (self.eos,) else (*suffix, self.eos)

    def encode(self, chunk: Chunk, tokenizer: Tokenizer) -> Examples:
        if "input_ids" in chunk.columns:
            return pass_through(chunk, self.vocabulary)
        # Some corpora spell the eos out at the end of each text.
        texts = strip_end(tokenizer.encode(chunk.columns["text"]), self.eos)
        prefix, suffix = constant(self.vocabulary.prefix, len(texts)), constant(self.suffix, len(texts))
        return Examples((join(prefix, texts, suffix),), chunk.records)
