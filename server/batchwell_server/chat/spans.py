"""Ranges of the characters of a text."""

import os

import msgspec

# Its start and its stop.
Span = tuple[int, int]


class Rendered(msgspec.Struct, frozen=True):
    text: str
    # The ranges that are trained.
    spans: list[Span]
    # Where special tokens stay plain text.
    literal: list[Span] = msgspec.field(default_factory=list)
    # Keys to count in `Chunk.counts`. A note without a dot gets the prefix "noted.".
    notes: list[str] = msgspec.field(default_factory=list)


def gaps(spans: list[Span], length: int) -> list[Span]:
    """Return the ranges of a text that its sorted spans don't cover.

    >>> gaps([(0, 2), (4, 6)], 9)
    [(2, 4), (6, 9)]
    """
    found, start = [], 0
    for stop, next_start in (*spans, (length, length)):
        if start < stop:
            found.append((start, stop))
        start = max(start, next_start)
    return found


def without(spans: list[Span], holes: list[Span]) -> list[Span]:
    """
    >>> without([(0, 5), (7, 9)], [(4, 8), (1, 2)])
    [(0, 1), (2, 4), (8, 9)]
    """
    if not (spans and holes):
        return spans
    length = spans[-1][1]
    inside = [(start, stop) for start, stop in holes if start < min(stop, length)]
    return gaps(sorted([*gaps(spans, length), *inside]), length)


def changed(text: str, other: str) -> Span:
    """The range of `text` that `other` has replaced.

    >>> changed("<a>words</a>", "<a>?</a>")
    (3, 8)
    """
    start = len(common_start(text, other))
    return start, len(text) - len(common_start(text[start:][::-1], other[start:][::-1]))


def common_start(*texts: str) -> str:
    return os.path.commonprefix(texts)  # noqa: RUF071 (these are no paths)
