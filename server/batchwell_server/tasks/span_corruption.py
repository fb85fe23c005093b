"""`span_corruption`: T5's pretraining objective, with new spans each epoch from cached tokens."""

import bisect
import itertools
import math
from typing import Annotated

import numpy as np
from msgspec import Meta

from batchwell.errors import SpecError
from batchwell_server.core.arrays import restart_positions, starts_of, sum_each
from batchwell_server.core.counts import Counts
from batchwell_server.core.examples import Examples
from batchwell_server.core.randomness import derive
from batchwell_server.core.tokens import Tokens, id_type
from batchwell_server.sources.chunk import Chunk
from batchwell_server.tasks import overlong
from batchwell_server.tasks.encoder_decoder import EncoderDecoder
from batchwell_server.tasks.sampling import divide, place_spans, stochastic_round
from batchwell_server.tasks.special_tokens import TEXT_OR_IDS, encode_without_special, room_inside
from batchwell_server.tasks.task import Options
from batchwell_server.tokenizer.tokenizer import Tokenizer

_SENTINEL = "<extra_id_{}>"


class SpanCorruptionOptions(Options, frozen=True):
    # The share of each text's tokens that moves to the labels.
    density: Annotated[float, Meta(gt=0, lt=1)] = 0.15
    # The mean number of tokens in a span. Both counts are rounded up or down at random, never to 0.
    mean_span: Annotated[float, Meta(ge=1, le=1e6)] = 3.0


class SpanCorruption(EncoderDecoder[SpanCorruptionOptions]):
    """Spans that are never adjacent move from the input to the labels. A sentinel token marks each.

    text       t1  t2  t3  t4  t5  t6
    input_ids  t1  <extra_id_0>  t4  t5  <extra_id_1>  </s>
    labels     <extra_id_0>  t2  t3  <extra_id_1>  t6  </s>

    A text is overlong when either side could exceed `max_length` *after* this, or when it could need more
    sentinels than the tokenizer has: T5's 100 suffice for 2,000 tokens. Given `input_ids` count as a text.
    A text that holds a sentinel is a bad record.
    """

    shapes = TEXT_OR_IDS
    overlong_choices = ("split", "truncate", "truncate_left", "drop")

    def configure(self) -> None:
        super().configure()
        ids = self.vocabulary.ids
        names = itertools.takewhile(ids.__contains__, map(_SENTINEL.format, itertools.count()))
        self.sentinels = np.array([ids[name] for name in names], id_type(self.vocabulary.size))
        if not len(self.sentinels):
            raise SpecError(
                f"The task {self.spec.task} needs the sentinel tokens <extra_id_0>, <extra_id_1> and so on, "
                f"and {self.vocabulary.name} has none. Use T5's tokenizer, or add them with "
                'added_tokens=[f"<extra_id_{i}>" for i in range(100)].'
            )
        self.room = room_inside(self.spec.max_length, self.prefix, self.suffix, least=2)
        self.longest_text = bisect.bisect(range(1, 2 * self.room), False, key=self._may_overflow)

    def token_settings(self) -> None:
        return None

    def encode(self, chunk: Chunk, tokenizer: Tokenizer) -> Examples:
        examples = encode_without_special(chunk, tokenizer)
        quoting = sum_each(np.isin(examples.tokens.flat("ids"), self.sentinels), examples.tokens.lengths) > 0
        for index in np.flatnonzero(np.isin(chunk.records, examples.records[quoting])).tolist():
            chunk.reject(index, "sentinel", "it holds a sentinel token (<extra_id_...>), which marks a span")
        return examples.take(~quoting)

    def fit(self, examples: Examples, counts: Counts) -> Examples:
        return overlong.fit(examples, self.longest_text, self.overlong, counts)

    def add_noise(self, examples: Examples, key: int) -> Examples:
        filled = examples.tokens.lengths > 0
        ids, sizes = examples.tokens.flat("ids"), examples.tokens.lengths[filled]
        hidden = stochastic_round(derive(key, "hidden"), sizes * self.options.density)
        hidden = np.minimum(hidden, np.maximum(sizes - 1, 1))
        spans = stochastic_round(derive(key, "spans"), hidden / self.options.mean_span)
        spans = np.minimum(spans, sizes - hidden + 1)
        lengths = divide(derive(key, "lengths"), hidden, spans)
        moved = place_spans(derive(key, "places"), sizes - hidden, spans, lengths)

        sentinels, span_starts = self.sentinels[restart_positions(spans)], starts_of(lengths)
        kept_before = np.flatnonzero(moved)[span_starts] - span_starts
        input_lengths, target_lengths = np.zeros((2, len(examples)), np.int64)
        input_lengths[filled], target_lengths[filled] = sizes - hidden + spans, hidden + spans
        inputs = self.enclose(Tokens.of(input_lengths, ids=np.insert(ids[~moved], kept_before, sentinels)))
        targets = self.as_target(Tokens.of(target_lengths, ids=np.insert(ids[moved], span_starts, sentinels)))
        # An empty text is left with no label, which drops it.
        return examples.with_parts(inputs, targets.narrow(0, targets.lengths * filled))

    def _may_overflow(self, size: int) -> bool:
        """Whether some draw for a text of this size is too long or runs out of sentinels."""
        density, mean_span = self.options.density, self.options.mean_span
        fewest, most = max(math.floor(size * density), 1), math.ceil(size * density)
        spans = math.ceil(most / mean_span)
        longest = max(size - fewest + math.ceil(fewest / mean_span), most + spans)
        return longest > self.room or spans > len(self.sentinels)
