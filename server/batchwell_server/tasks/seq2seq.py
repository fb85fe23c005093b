"""`seq2seq`: a prompt for the encoder and its response for the decoder, as T5 and BART are tuned."""

from dataclasses import replace

from batchwell.errors import SpecError
from batchwell_server.core.counts import Counts
from batchwell_server.core.examples import Examples
from batchwell_server.sources.chunk import Chunk
from batchwell_server.tasks.encoder_decoder import EncoderDecoder
from batchwell_server.tasks.overlong import count_cuts, truncate
from batchwell_server.tasks.prompts import encode_prompts, prompt_shapes
from batchwell_server.tasks.special_tokens import room_inside
from batchwell_server.tasks.task import Options
from batchwell_server.tokenizer.tokenizer import Tokenizer


class Seq2SeqOptions(Options, frozen=True):
    # Put unchanged before every prompt, so it should end with a space, as in "summarize: ".
    prefix: str = ""
    # If True, batches have only inputs, still padded on the right. The responses are in `info.references`.
    generate: bool = False


class Seq2Seq(EncoderDecoder[Seq2SeqOptions]):
    """Both sides get the tokenizer's special tokens, or an eos if the tokenizer appends nothing.

    input_ids  summarize  :  p1  p2  </s>
    labels     r1  r2  </s>

    A cut input keeps its special tokens, as with the tokenizer's own `truncation=True`. A cut response keeps
    its start, even under `truncate_left`, and loses its eos, since it doesn't end there.
    """

    def configure(self) -> None:
        super().configure()
        if self.vocabulary.own_target_mode and not self.generate:
            raise SpecError(
                f"{self.vocabulary.name} encodes targets in a way of its own (a language code or a second "
                "vocabulary), which seq2seq doesn't follow. Use a tokenizer like T5's or BART's."
            )
        self.shapes = prompt_shapes(self.generate)
        self.room = room_inside(self.spec.max_length, self.prefix, self.suffix)
        # Truncating on the left would remove the prefix first.
        self.overlong_choices = ("truncate", *(() if self.options.prefix else ("truncate_left",)), "drop")

    def encode(self, chunk: Chunk, tokenizer: Tokenizer) -> Examples:
        prefix = self.options.prefix
        prompts = [prefix + text if isinstance(text, str) else text for text in chunk.columns["prompt"]]
        chunk = replace(chunk, columns={**chunk.columns, "prompt": prompts})
        return encode_prompts(chunk, tokenizer, self.generate)

    def fit(self, examples: Examples, counts: Counts) -> Examples:
        if self.overlong == "drop":
            prompts, responses = examples.parts
            examples = examples.take((prompts.lengths <= self.room) & (responses.lengths <= self.room))
        prompts, responses = examples.parts
        lost = (prompts.lengths - self.room).clip(0) + (responses.lengths - self.room).clip(0)
        count_cuts(examples, lost, counts)
        inputs = self.enclose(truncate(prompts, self.room, self.overlong))
        if self.generate:
            return examples.with_parts(inputs)
        counts.add("noted.stop_cut", examples, responses.lengths > self.room)
        return examples.with_parts(inputs, truncate(self.as_target(responses), self.spec.max_length))
