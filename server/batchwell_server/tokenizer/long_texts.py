"""Tokenize a very long text in parts, since an engine takes many times a text's size in memory.

No rule says where a text may be cut for every tokenizer. So each part is encoded together with the end of the
previous part, and a cut is accepted only if both give the same tokens there. Otherwise the text is encoded
whole.
"""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import islice, product
from operator import itemgetter

import numpy as np

from batchwell_server.core.arrays import Array
from batchwell_server.core.tokens import Tokens, concatenate
from batchwell_server.tokenizer.engine import Spans, replace_sequences

# Sizes are in characters.
_LONG_TEXT = 1 << 20
# How much is encoded on either side of a cut. It is a multiple of most token lengths, which helps in a run of
# one repeated letter.
_CONTEXT = 1680
_PART = 150 * _CONTEXT
# How many tokens before a cut must be equal in both encodings.
_AGREEING_TOKENS = 16
_TRIED_CUTS = 16

_WORD_END = re.compile(r"\w(?=\W)")
# Under BPE, a word's tokens are right if every adjacent pair is, so a word may be cut between letters. Runs
# of digits or spaces are split by rules that look further.
_INSIDE_WORD = re.compile("[A-Za-z](?=[A-Za-z])")

# Encodes the text's characters from a start up to a stop, as one sequence.
EncodeRange = Callable[[int, int], Tokens]


def encode_texts(
    encode: Callable[..., Tokens], texts: Sequence[str], *ranges: Sequence[Spans], is_bpe: bool = False
) -> Tokens:
    """Return `encode(texts, *ranges)`, but encode very long texts in parts.

    Each of `ranges` has the spans of every text, or is empty.
    """
    if max(map(len, texts), default=0) <= _LONG_TEXT:
        return encode(texts, *ranges)

    def encode_range(index: int, start: int, stop: int) -> Tokens:
        own = ([_within(spans[index], start, stop)] if spans else () for spans in ranges)
        return encode([texts[index][start:stop]], *own)

    long = [index for index, text in enumerate(texts) if len(text) > _LONG_TEXT]
    short = encode(
        ["" if index in long else text for index, text in enumerate(texts)],
        *([() if index in long else one for index, one in enumerate(spans)] for spans in ranges),
    )
    places = [_WORD_END, _INSIDE_WORD] if is_bpe else [_WORD_END]
    encoded = [_encode_in_parts(texts[index], partial(encode_range, index), places) for index in long]
    return replace_sequences(short, long, concatenate(encoded))


def _encode_in_parts(text: str, encode: EncodeRange, places: Sequence[re.Pattern[str]]) -> Tokens:
    parts: list[Tokens] = []
    start, context = 0, np.zeros(0, np.uint32)
    while start < len(text):
        first = max(start - _CONTEXT, 0)
        for stop, next_context in islice(_find_cuts(text, start + _PART, encode, places), _TRIED_CUTS):
            part = encode(first, stop)
            if np.array_equal(part.flat("ids")[-_AGREEING_TOKENS:], next_context[-_AGREEING_TOKENS:]):
                break
        else:
            stop, next_context, part = len(text), context, encode(first, len(text))
        if not np.array_equal(part.flat("ids")[: len(context)], context):
            return encode(0, len(text))
        parts.append(part.narrow(len(context), part.lengths - len(context)))
        start, context = stop, next_context
    columns = {name: np.concatenate([part.flat(name) for part in parts]) for name in parts[0].columns}
    return Tokens.of(np.array([len(columns["ids"])]), **columns)


def _find_cuts(
    text: str, least: int, encode: EncodeRange, places: Sequence[re.Pattern[str]]
) -> Iterator[tuple[int, Array]]:
    """Yield each position from `least` on that no token crosses, with the ids of the context before it."""
    for start, pattern in product(range(least, len(text) - _CONTEXT, _PART), places):
        for found in islice(pattern.finditer(text, start - 1, start + _PART), _TRIED_CUTS):
            cut = found.end()
            before = encode(cut - _CONTEXT, cut).flat("ids")
            across = encode(cut - _CONTEXT, cut + _CONTEXT).flat("ids")
            if len(before) >= 2 * _AGREEING_TOKENS and np.array_equal(across[: len(before)], before):
                yield cut, before


def _within(spans: Spans, start: int, stop: int) -> Spans:
    """Clip the spans to `text[start:stop]`, and make them relative to `start`.

    >>> _within([(0, 2), (3, 6), (7, 8), (9, 12)], 4, 10)
    [(0, 2), (3, 4), (5, 6)]
    """
    near = spans[bisect_right(spans, start, key=itemgetter(1)) : bisect_left(spans, stop, key=itemgetter(0))]
    return [(max(low, start) - start, min(high, stop) - start) for low, high in near]
