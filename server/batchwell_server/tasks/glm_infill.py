"""`glm_infill`: GLM's pretraining, in which the model writes the spans that were blanked out of a text."""

import re
from functools import cached_property
from typing import Annotated

import numpy as np
from msgspec import Meta

from batchwell.errors import SpecError
from batchwell_server.core.arrays import Bools, Ints, indices_of, sum_each
from batchwell_server.core.counts import Counts
from batchwell_server.core.examples import Examples
from batchwell_server.core.randomness import derive
from batchwell_server.core.spec import MAX_LENGTH, check_choice, check_range
from batchwell_server.core.tokens import Tokens, constant, id_type, join
from batchwell_server.sources.chunk import Chunk, Shape
from batchwell_server.tasks import blanks, overlong
from batchwell_server.tasks.blanks import Blanks
from batchwell_server.tasks.glm_base import GlmBase, GlmBaseOptions
from batchwell_server.tasks.sampling import weighted
from batchwell_server.tokenizer.tokenizer import Tokenizer

# Each objective, and the option that names its mask token.
OBJECTIVES = {"span": "mask_token", "sentence": "smask_token", "tail": "gmask_token"}

# Matches a token that ends a sentence, perhaps followed by closing marks. The odd letters are how byte-level
# vocabularies spell the full-width stops, the curly quote and the line break.
_SENTENCE_END = re.compile(r"""([.!?。！？]|ãĢĤ|ï¼ģ|ï¼Ł)(["')”\nĊ]|âĢĿ)*$""")


class InfillOptions(GlmBaseOptions, frozen=True):
    objectives: str | dict[str, Annotated[float, Meta(ge=0, le=1e9)]] = "span"
    density: Annotated[float, Meta(gt=0, lt=1)] = 0.15
    mean_span: Annotated[float, Meta(ge=1, le=blanks.LONGEST_SPAN / 2)] = 3.0
    mask_token: str = "[MASK]"
    smask_token: str = "[sMASK]"


class GlmInfill(GlmBase[InfillOptions]):
    """The text a b c d e f, with "e f" and "c" blanked out:

    input_ids     a  b  MASK  d  MASK  sop  e    f  sop    c
    labels        -  -     -  -     -    e  f  eop    c  eop
    position_ids  0  1     2  3     4    4  4    4    2    2
                  0  0     0  0     0    1  2    3    1    2
    """

    shapes = (Shape(("text",)),)
    overlong_choices = ("split", "truncate", "truncate_left", "drop")
    shifts = False

    def configure(self) -> None:
        given = self.options.objectives
        weights = {given: 1.0} if isinstance(given, str) else given
        for name in weights:
            check_choice("objective", name, OBJECTIVES)
        self.weights = {name: weights[name] for name in OBJECTIVES if weights.get(name)}
        if not self.weights:
            raise SpecError('No objective has a weight above 0. Pass some: {"span": 0.7, "tail": 0.3}.')
        self.masks = np.array([self.require_token(OBJECTIVES[name]) for name in self.weights])
        super().configure()
        check_range("max_length", self.spec.max_length, 3, MAX_LENGTH)

    def token_settings(self) -> bool:
        return "sentence" in self.weights

    def encode(self, chunk: Chunk, tokenizer: Tokenizer) -> Examples:
        texts = tokenizer.encode(chunk.columns["text"])
        if "sentence" in self.weights:
            texts = texts.with_columns(ends=self._ends_sentence[texts.flat("ids")])
        return Examples((texts,), chunk.records)

    def fit(self, examples: Examples, counts: Counts) -> Examples:
        """Each span adds two tokens. Leave room for 1.5 times the expected number of spans."""
        spans_per_token = self.options.density / max(self.options.mean_span / 1.5, 1)
        growth = 1 if list(self.weights) == ["tail"] else 1 + 2 * spans_per_token
        limit = min(int(self.spec.max_length / growth), self.spec.max_length - 2)
        return overlong.fit(examples, limit, self.overlong, counts)

    def add_noise(self, examples: Examples, key: int) -> Examples:
        texts = examples.tokens
        objectives = weighted(derive(key, "objectives"), list(self.weights.values()), len(texts))
        drawn = []
        for index, name in enumerate(self.weights):
            which = np.flatnonzero((objectives == index) & (texts.lengths > 0))
            spans = self._draw(name, texts.take(which), derive(key, name))
            drawn.append([which[spans.texts], spans.starts, spans.lengths])
        fields = np.concatenate(drawn, axis=1)
        spans = Blanks(*fields[:, np.lexsort((fields[1], fields[0]))])
        ids = Tokens.of(texts.lengths, ids=texts.flat("ids"))
        part_a = self._blank_out(ids, spans, self.masks[objectives[spans.texts]])
        return examples.with_parts(join(part_a, self._fill_in(ids, spans, derive(key, "order"))))

    def _draw(self, objective: str, texts: Tokens, key: int) -> Blanks:
        most, options = (self.spec.max_length - texts.lengths) // 2, self.options
        if objective == "span":
            return blanks.short_spans(key, texts.lengths, most, options.density, options.mean_span)
        if objective == "sentence":
            return blanks.sentences(key, texts.lengths, most, options.density, texts.flat("ends"))
        return blanks.tails(key, texts.lengths)

    def _blank_out(self, texts: Tokens, spans: Blanks, masks: Ints) -> Tokens:
        """Part A: the texts, with one mask token in place of each span."""
        ids = texts.flat("ids").astype(id_type(self.vocabulary.size))
        firsts = texts.starts[spans.texts] + spans.starts
        ids[firsts] = masks
        ids = np.delete(ids, indices_of(firsts + 1, spans.lengths - 1))
        lost = sum_each(spans.lengths - 1, np.bincount(spans.texts, minlength=len(texts)))
        return Tokens.of(texts.lengths - lost, ids=ids, trained=np.zeros(len(ids), bool))

    def _fill_in(self, texts: Tokens, spans: Blanks, key: int) -> Tokens:
        """Part B: each text's spans, shuffled, as sop + span with the targets span + eop."""
        counts = np.bincount(spans.texts, minlength=len(texts))
        places = spans.starts - blanks.sum_before(spans.lengths - 1, counts)
        order = blanks.shuffle_within(key, spans.texts)
        words = texts.take(spans.texts).narrow(spans.starts, spans.lengths).take(order).compact()
        inputs = join(self.sops(places[order]), words)
        targets = join(words, constant([self.eop], len(words))).flat("ids")
        return Tokens.of(sum_each(inputs.lengths, counts), **inputs.columns, targets=targets)

    @cached_property
    def _ends_sentence(self) -> Bools:
        """For each token id, whether it ends a sentence."""
        ends = np.zeros(self.vocabulary.size, bool)
        ends[[index for token, index in self.vocabulary.ids.items() if _SENTENCE_END.search(token)]] = True
        return ends
