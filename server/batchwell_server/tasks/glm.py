"""`glm`: a prompt and its response, in the format that ChatGLM-6B is fine-tuned on."""

from dataclasses import replace
from typing import Annotated

import numpy as np
from msgspec import Meta

from batchwell.v1.run_pb2 import Tensor
from batchwell_server.core.counts import Counts
from batchwell_server.core.examples import Examples
from batchwell_server.core.spec import MAX_LENGTH
from batchwell_server.core.tokens import Tokens, concatenate, constant, join
from batchwell_server.sources.chunk import Chunk
from batchwell_server.tasks.glm_base import GlmBase, GlmBaseOptions
from batchwell_server.tasks.overlong import count_cuts, truncate
from batchwell_server.tasks.prompts import encode_prompts, prompt_shapes
from batchwell_server.tensors.frame import Frame
from batchwell_server.tokenizer.tokenizer import Tokenizer


class GlmOptions(GlmBaseOptions, frozen=True):
    # As in the official code, the source length includes gMASK, and the target length includes sop and eop.
    max_source_length: Annotated[int, Meta(ge=2, le=MAX_LENGTH)] | None = None
    max_target_length: Annotated[int, Meta(ge=3, le=MAX_LENGTH)] | None = None
    train_sop: bool = True
    generate: bool = False


class Glm(GlmBase[GlmOptions]):
    """Source and target are cached apart, and joined when they are cut.

    input_ids     s1    s2  gMASK  sop  t1  t2  eop
    labels         -     -      -  sop  t1  t2  eop
    position_ids   0     1      2    2   2   2    2
                   0     0      0    1   2   3    4
    """

    overlong_choices = ("truncate", "truncate_left", "drop")

    def configure(self) -> None:
        self.gmask = self.require_token("gmask_token")
        super().configure()
        self.shapes = prompt_shapes(self.generate)

    def token_settings(self) -> bool:
        return self.generate

    def encode(self, chunk: Chunk, tokenizer: Tokenizer) -> Examples:
        return encode_prompts(chunk, tokenizer, self.generate)

    def fit(self, examples: Examples, counts: Counts) -> Examples:
        sources, targets = examples.parts
        ends = constant([] if self.generate else [self.eop], len(examples))
        whole = sources.lengths + targets.lengths + ends.lengths
        if self.options.max_source_length:
            sources = truncate(sources, self.options.max_source_length - 1)
        if self.options.max_target_length:
            targets = truncate(targets, self.options.max_target_length - 2)
        targets = join(targets, ends)

        # However a row is cut, it keeps gMASK and sop, without which the model can't read it.
        room = self.spec.max_length - 2
        if self.overlong == "truncate_left":
            sources = truncate(sources, np.maximum(room - targets.lengths, 0), self.overlong)
        kept = sources.lengths + (targets.lengths if self.overlong == "drop" else 0) <= room
        sources = sources.take(kept)
        targets = targets.take(kept)
        if not self.generate:
            counts.add(
                "noted.stop_cut", examples, np.flatnonzero(kept)[targets.lengths > room - sources.lengths]
            )
        targets = truncate(targets, room - sources.lengths)
        count_cuts(examples.take(kept), whole[kept] - sources.lengths - targets.lengths, counts)
        return examples.take(kept).with_parts(join(self._as_prompts(sources), targets))

    def tensors(self, frame: Frame) -> dict[str, Tensor]:
        if self.generate:
            frame = replace(
                frame, examples=frame.examples.with_parts(self._replace_filler(frame.examples.tokens))
            )
        return super().tensors(frame)

    def _as_prompts(self, sources: Tokens) -> Tokens:
        """Append gMASK and sop to each source. The result is everything before the model's first output."""
        return join(
            sources.with_columns(trained=np.zeros(sources.lengths.sum(), bool)),
            constant([self.gmask], len(sources), trained=False),
            self.sops(sources.lengths, trained=self.options.train_sop),
        )

    def _replace_filler(self, prompts: Tokens) -> Tokens:
        """Replace filler by an empty prompt, since ChatGLM's `generate` fails on a row with no gMASK."""
        with_empty = concatenate([prompts, self._as_prompts(constant([], 1))])
        return with_empty.take(np.where(prompts.lengths == 1, len(prompts), np.arange(len(prompts))))
