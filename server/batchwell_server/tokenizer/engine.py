"""What the engines have in common."""

import re
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from itertools import chain
from operator import itemgetter
from typing import Protocol

import numpy as np

from batchwell_server.core.arrays import Ints, starts_of
from batchwell_server.core.tokens import Tokens, concatenate

# Sorted (start, stop) ranges of the characters of one text.
Spans = Sequence[tuple[int, int]]


class Engine(Protocol):
    """Returns the same ids as `transformers` for any text. The ids may be of any unsigned type."""

    def encode(self, texts: Sequence[str]) -> Tokens: ...

    def encode_spans(self, texts: Sequence[str], spans: Sequence[Spans]) -> Tokens:
        """Like `encode`, with a `trained` column that marks the tokens that overlap a span."""

    def encode_quoting(self, text: str, spans: Spans, literal: Spans) -> Tokens:
        """Like `encode_spans` for one text, but special tokens inside `literal` stay plain text."""


def from_lists(ids: Sequence[Sequence[int]]) -> Tokens:
    lengths = np.fromiter(map(len, ids), np.int64)
    return Tokens.of(lengths, ids=np.fromiter(chain.from_iterable(ids), np.uint32))


def lay_end_to_end(spans: Sequence[Spans], sizes: Ints) -> Ints:
    """Convert each text's spans to ranges `[N, 2]` of the concatenated texts, and drop the empty ones.

    >>> lay_end_to_end([[(1, 3)], [(0, 0), (2, 9)]], np.array([5, 4])).tolist()
    [[1, 3], [7, 9]]
    """
    counts = np.fromiter(map(len, spans), np.int64)
    ranges = np.fromiter(chain.from_iterable(chain.from_iterable(spans)), np.int64).reshape(-1, 2)
    ranges = np.minimum(ranges, np.repeat(sizes, counts)[:, None])
    ranges += np.repeat(starts_of(sizes), counts)[:, None]
    filled: Ints = ranges[ranges[:, 0] < ranges[:, 1]]
    return filled


def inside(start: int, stop: int, spans: Spans) -> bool:
    """Whether the range lies inside one of the spans, which must not overlap."""
    begun = bisect_right(spans, start, key=itemgetter(0))
    return begun > 0 and stop <= spans[begun - 1][1]


def replace_sequences(tokens: Tokens, which: Sequence[int], others: Tokens) -> Tokens:
    """Return `tokens` with the sequences at the indices `which` replaced by `others`."""
    order = np.arange(len(tokens))
    order[list(which)] = len(tokens) + np.arange(len(others))
    return concatenate([tokens, others]).take(order).compact()


def any_of(tokens: Iterable[str]) -> re.Pattern[str]:
    """Return a pattern that matches the earliest of these tokens, longest first, as tokenizers do."""
    return re.compile("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)")
