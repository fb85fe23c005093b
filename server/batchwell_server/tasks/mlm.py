"""`mlm`: masked language modelling, with new masks each epoch from cached tokens."""

from functools import cached_property
from typing import Annotated

import numpy as np
from msgspec import Meta

from batchwell.errors import SpecError
from batchwell.v1.run_pb2 import Tensor
from batchwell_server.core.arrays import Bools, Ints, starts_of
from batchwell_server.core.counts import Counts
from batchwell_server.core.examples import Examples
from batchwell_server.core.randomness import derive, uniform
from batchwell_server.core.spec import check_choice, check_range
from batchwell_server.core.tokens import Tokens, id_type
from batchwell_server.sources.chunk import Chunk
from batchwell_server.tasks import overlong
from batchwell_server.tasks.mlm_patterns import AUTO, PATTERNS
from batchwell_server.tasks.sampling import below, weighted
from batchwell_server.tasks.special_tokens import TEXT_OR_IDS, enclose, encode_without_special, room_inside
from batchwell_server.tasks.task import Options, Task
from batchwell_server.tensors.frame import Frame
from batchwell_server.tokenizer.tokenizer import Tokenizer

Share = Annotated[float, Meta(ge=0, le=1)]


class MlmOptions(Options, frozen=True):
    # The share of each example's tokens that `token`, `word` and `span` choose. It is rounded up or down at
    # random, and never to less than one token (or word), so very short examples get more.
    mask_prob: Annotated[float, Meta(gt=0, le=1)] = 0.15
    # The share of the chosen tokens that become the mask token.
    replace_prob: Share = 0.8
    # The share of the chosen tokens that become a random ordinary token. None: half of the rest.
    random_prob: Share | None = None
    # A pattern's name, {name: weight} from which each example draws one, or "auto" for
    # {"token": 0.9, "upper": 0.025, "lower": 0.025, "span": 0.05}. "auto" changes no other option.
    patterns: str | dict[str, Annotated[float, Meta(ge=0, le=1e9)]] = "token"
    # Like special tokens and the pad token, these ids are never masked and never used as a random
    # replacement. The other tokens of their word can still be masked.
    ignore_token_ids: tuple[int, ...] = ()
    # "full", "causal" (a token sees itself and those before it) or "reverse" (itself and those after it). The
    # last two use an additive [B,1,L,L] mask, which is float32 unless `dense_mask` names a type.
    attention: str = "full"


class Mlm(Task[MlmOptions]):
    """A long text is split first, and each piece gets the tokenizer's special tokens. Labels aren't shifted.

    input_ids  [CLS]  the  [MASK]  sat  [SEP]
    labels         -    -     cat    -      -

    Given `input_ids` count as a text: they get the special tokens unless they have them already.
    """

    shapes = TEXT_OR_IDS
    overlong_choices = ("split", "truncate", "truncate_left", "drop")
    why_not_cut = "each piece of a text needs its own special tokens"
    shifts = False
    decoder = False
    weighs_labels = True

    def configure(self) -> None:
        options, vocabulary = self.options, self.vocabulary
        self.mask = self.require_special("mask")
        self.room = room_inside(self.spec.max_length, vocabulary.prefix, vocabulary.suffix)
        self.weights = _read_patterns(options.patterns)
        self.needs_words = any(PATTERNS[name][1] for name in self.weights)
        check_choice("attention", options.attention, ("full", "causal", "reverse"))
        for token in options.ignore_token_ids:
            check_range("An id in ignore_token_ids", token, 0, vocabulary.size - 1)
        rest = 1 - options.replace_prob
        self.random_prob = rest / 2 if options.random_prob is None else options.random_prob
        if self.random_prob > rest + 1e-9:
            raise SpecError(
                f"replace_prob={options.replace_prob:g} and random_prob={self.random_prob:g} are shares of "
                "the chosen tokens, and add up to more than 1. Lower one of them."
            )

    def check(self) -> None:
        if not self._ordinary.any():
            raise SpecError("ignore_token_ids leaves no token to choose. Name fewer ids.")

    def token_settings(self) -> bool:
        return self.needs_words

    def encode(self, chunk: Chunk, tokenizer: Tokenizer) -> Examples:
        examples = encode_without_special(chunk, tokenizer)
        return examples.with_parts(tokenizer.mark_words(examples.tokens)) if self.needs_words else examples

    def fit(self, examples: Examples, counts: Counts) -> Examples:
        return overlong.fit(examples, self.room, self.overlong, counts)

    def add_noise(self, examples: Examples, key: int) -> Examples:
        tokens = enclose(self.vocabulary.prefix, examples.tokens, self.vocabulary.suffix).compact()
        targets = tokens.flat("ids")
        trained = self._choose(tokens, key)
        places = np.flatnonzero(trained)
        rolls = uniform(derive(key, "fates"), len(places))
        drawn = places[rolls >= 1 - self.random_prob]
        ids = targets.astype(id_type(self.vocabulary.size))
        ids[places[rolls < self.options.replace_prob]] = self.mask
        ordinary = np.flatnonzero(self._ordinary)
        ids[drawn] = ordinary[below(derive(key, "random"), np.full_like(drawn, len(ordinary)))]
        return examples.with_parts(Tokens.of(tokens.lengths, ids=ids, targets=targets, trained=trained))

    def dense_mask(self, frame: Frame) -> Tensor | None:
        attention = self.options.attention
        if attention == "full" and not self.spec.dense_mask:
            return None
        grid = frame.grid()
        return grid.dense_mask(
            self.spec.dense_mask or "float32",
            prefixes=grid.tokens.lengths if attention == "full" else 0,
            reverse=attention == "reverse",
        )

    def _choose(self, tokens: Tokens, key: int) -> Bools:
        eligible = self._ordinary[tokens.flat("ids")]
        excluded = np.flatnonzero(~eligible)
        sizes = tokens.lengths - np.diff(np.searchsorted(excluded, np.cumsum(tokens.lengths)), prepend=0)
        sizes = sizes[sizes > 0]
        word_starts = _word_starts(tokens, eligible, sizes) if self.needs_words else np.zeros(0, bool)

        picks = weighted(derive(key, "patterns"), list(self.weights.values()), len(sizes))
        chosen = np.zeros(sizes.sum(), bool)
        for pick, name in enumerate(self.weights):
            choice, by_word = PATTERNS[name]
            units = sizes[picks == pick]
            own = np.repeat(picks == pick, sizes) if len(self.weights) > 1 else slice(None)
            if by_word:
                firsts = np.flatnonzero(word_starts[own])
                words = np.diff(np.searchsorted(firsts, np.cumsum(units)), prepend=0)
                widths = np.diff(firsts, append=units.sum())
                chosen[own] = np.repeat(choice(derive(key, name), words, self.options.mask_prob), widths)
            else:
                chosen[own] = choice(derive(key, name), units, self.options.mask_prob)
        trained = np.zeros_like(eligible)
        trained[eligible] = chosen
        return trained

    @cached_property
    def _ordinary(self) -> Bools:
        """For each id, whether it may be masked and used as a random replacement."""
        vocabulary = self.vocabulary
        ordinary = np.zeros(vocabulary.size, bool)
        ordinary[list(vocabulary.ids.values())] = True
        excluded = (*vocabulary.special_ids, *vocabulary.prefix, *vocabulary.suffix, self.pad_id, self.mask)
        ordinary[[*excluded, *self.options.ignore_token_ids]] = False
        return ordinary


def _word_starts(tokens: Tokens, eligible: Bools, sizes: Ints) -> Bools:
    """Among the eligible tokens, the first of each word."""
    words = np.cumsum(tokens.flat("word_start"))[eligible]
    starts: Bools = np.diff(words, prepend=0) > 0
    starts[starts_of(sizes)] = True
    return starts


def _read_patterns(patterns: str | dict[str, float]) -> dict[str, float]:
    if isinstance(patterns, str):
        check_choice("pattern", patterns, (*PATTERNS, "auto"))
        patterns = AUTO if patterns == "auto" else {patterns: 1}
    for name in patterns:
        check_choice("pattern", name, PATTERNS)
    if not any(patterns.values()):
        raise SpecError('patterns gives no pattern a weight above 0. Pass one, such as {"word": 1}.')
    return {name: patterns[name] for name in sorted(patterns) if patterns[name]}
