"""`prefix_lm`: attention is bidirectional in the prompt and causal in the response, which has the loss."""

import numpy as np

from batchwell.errors import SpecError
from batchwell.v1.run_pb2 import Tensor
from batchwell_server.core.counts import Counts
from batchwell_server.core.examples import Examples
from batchwell_server.core.tokens import constant, join, strip_end
from batchwell_server.sources.chunk import Chunk
from batchwell_server.tasks.overlong import count_lost_stops
from batchwell_server.tasks.prompts import encode_prompts, prompt_shapes
from batchwell_server.tasks.task import Options, Task
from batchwell_server.tensors.encodings import integers, tensor
from batchwell_server.tensors.frame import Frame
from batchwell_server.tokenizer.tokenizer import Tokenizer


class PrefixOptions(Options, frozen=True):
    generate: bool = False


class PrefixLm(Task[PrefixOptions]):
    """Prompt and response are tokenized apart, as a token across their border would leak the answer."""

    overlong_choices = ("truncate", "truncate_left", "drop")
    why_not_cut = "a response must share a row with its prompt"
    weighs_labels = True

    def configure(self) -> None:
        if not self.spec.isolate:
            raise SpecError("The mask of prefix_lm always keeps examples apart. Leave out isolate=False.")
        self.shapes = prompt_shapes(self.generate)
        self.eos = self.require_special("eos")

    def encode(self, chunk: Chunk, tokenizer: Tokenizer) -> Examples:
        examples = encode_prompts(chunk, tokenizer, self.generate)
        prompts, responses = examples.parts
        prompts = join(constant(self.vocabulary.prefix, len(examples)), prompts)
        if self.generate:
            return examples.with_parts(prompts)
        prompts = prompts.with_columns(trained=np.zeros(prompts.lengths.sum(), bool))
        ends = constant([self.eos], len(examples))
        return examples.with_parts(join(prompts, strip_end(responses, self.eos), ends))

    def fit(self, examples: Examples, counts: Counts) -> Examples:
        fitted = super().fit(examples, counts)
        if self.overlong == "truncate" and not self.generate:
            count_lost_stops(examples, fitted, counts)
        return fitted

    def tensors(self, frame: Frame) -> dict[str, Tensor]:
        tensors = super().tensors(frame)
        if self.generate and not self.spec.dense_mask:
            # `generate` takes no 4D mask, but these two keys have the same effect: the prompt is read in one
            # pass with no causal mask, and the cache keeps it from seeing what is generated later.
            for name, value in (("is_causal", 0), ("use_cache", 1)):
                tensors[name] = tensor(
                    "python_bool", integers=integers(np.full_like(frame.batch_rows, value))
                )
        return tensors

    def dense_mask(self, frame: Frame) -> Tensor | None:
        if self.generate and not self.spec.dense_mask:
            return None
        tokens = frame.examples.tokens
        prefixes = tokens.lengths - (0 if self.generate else tokens.count_labels())
        return frame.grid().dense_mask(self.spec.dense_mask or "float32", prefixes=prefixes)
