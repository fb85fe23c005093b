"""Tokenize a very long text in parts, since an engine takes many times a text's size in memory.

No rule says where every tokenizer may be cut. So a part is encoded together with the end of the one before,
and a cut stands only if both give the same tokens there. Otherwise the text is encoded whole.
"""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from functools import partial
from itertools import islice
from operator import itemgetter

import numpy as np

from batchwell_server.core.arrays import Array
from batchwell_server.core.tokens import Tokens, concatenate
from batchwell_server.tokenizer.engine import Spans, replace_sequences

# Both in characters.
_LONG_TEXT = 1 << 20
_PART = 1 << 18
# What is encoded on either side of a cut, and how many tokens before it must come out alike.
_CONTEXT = 1 << 10
_AGREEING_TOKENS = 16
_TRIED_CUTS = 16

_WORD_END = re.compile(r"(?<=\w)(?=\W)")

# Gives the one sequence of the text's characters from a start up to a stop.
EncodeRange = Callable[[int, int], Tokens]


def encode_texts(encode: Callable[..., Tokens], texts: Sequence[str], *ranges: Sequence[Spans]) -> Tokens:
    """What `encode(texts, *ranges)` gives. Each of `ranges` has the spans of every text, or is empty."""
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
    encoded = [_encode_in_parts(texts[index], partial(encode_range, index)) for index in long]
    return replace_sequences(short, long, concatenate(encoded))


def _encode_in_parts(text: str, encode: EncodeRange) -> Tokens:
    parts: list[Tokens] = []
    start, context = 0, np.zeros(0, np.uint32)
    while start < len(text):
        stop, next_context = _find_cut(text, start + _PART, encode)
        part = encode(max(start - _CONTEXT, 0), stop)
        ids = part.flat("ids")
        ends_alike = stop == len(text) or np.array_equal(
            ids[-_AGREEING_TOKENS:], next_context[-_AGREEING_TOKENS:]
        )
        if not (ends_alike and np.array_equal(ids[: len(context)], context)):
            return encode(0, len(text))
        parts.append(part.narrow(len(context), part.lengths - len(context)))
        start, context = stop, next_context
    columns = {name: np.concatenate([part.flat(name) for part in parts]) for name in parts[0].columns}
    return Tokens.of(np.array([len(columns["ids"])]), **columns)


def _find_cut(text: str, least: int, encode: EncodeRange) -> tuple[int, Array]:
    """A place from `least` on that no token crosses, or else the text's end, and the ids of its context."""
    for start in range(least, len(text) - _CONTEXT, _PART):
        for found in islice(_WORD_END.finditer(text, start, start + _PART), _TRIED_CUTS):
            cut = found.start()
            before = encode(cut - _CONTEXT, cut).flat("ids")
            across = encode(cut - _CONTEXT, cut + _CONTEXT).flat("ids")
            if len(before) >= 2 * _AGREEING_TOKENS and np.array_equal(across[: len(before)], before):
                return cut, before
    return len(text), np.zeros(0, np.uint32)


def _within(spans: Spans, start: int, stop: int) -> Spans:
    """The spans as those of the text from `start` up to `stop`.

    >>> _within([(0, 2), (3, 6), (7, 8), (9, 12)], 4, 10)
    [(0, 2), (3, 4), (5, 6)]
    """
    near = spans[bisect_right(spans, start, key=itemgetter(1)) : bisect_left(spans, stop, key=itemgetter(0))]
    return [(max(low, start) - start, min(high, stop) - start) for low, high in near]
