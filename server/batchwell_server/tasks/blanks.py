"""Which spans of a text GLM's objectives blank out."""

from dataclasses import dataclass

import numpy as np

from batchwell_server.core.arrays import Array, Bools, Ints, restart_positions, starts_of, sum_each
from batchwell_server.core.randomness import bits, derive
from batchwell_server.tasks.sampling import below, weighted

LONGEST_SPAN = 40


@dataclass(frozen=True)
class Blanks:
    """Spans that don't overlap, in any order. Each has its text's index, its start and its length."""

    texts: Ints
    starts: Ints
    lengths: Ints


def short_spans(key: int, sizes: Ints, most: Ints, density: float, mean: float) -> Blanks:
    """Spans of Poisson length, never adjacent, in texts of these `sizes`. `most` limits spans per text."""
    counts = np.minimum(most, (sizes * density).astype(np.int64) + 1)
    texts = np.repeat(np.arange(len(sizes)), counts)
    # Products, sums and quotients are the same on every platform, which `exp` is not.
    odds = np.cumprod(mean / np.arange(1, LONGEST_SPAN + 1))
    lengths = weighted(derive(key, "lengths"), odds.tolist(), len(texts)) + 1
    lengths = np.minimum(lengths, np.maximum(sizes - 1, 1)[texts])
    apart = sum_before(lengths + 1, counts) + lengths <= sizes[texts]
    kept = apart & _within_share(lengths, counts, sizes * density)
    texts, lengths, counts = texts[kept], lengths[kept], sum_each(kept, counts)

    # Place the spans one token apart from the text's start, then move each right by a random part of the
    # spare tokens.
    spare = sizes - sum_each(lengths + 1, counts) + 1
    moves = below(derive(key, "places"), spare[texts] + 1)
    return Blanks(texts, sum_before(lengths + 1, counts) + moves[np.lexsort((moves, texts))], lengths)


def sentences(key: int, sizes: Ints, most: Ints, density: float, ends: Bools) -> Blanks:
    """Spans of whole sentences. `ends` marks the tokens that end a sentence, in the concatenated texts."""
    text_starts = starts_of(sizes)
    opens = np.append(False, ends[:-1]) & ~ends
    opens[text_starts] = True
    starts = np.flatnonzero(opens)
    texts = np.searchsorted(text_starts, starts, "right") - 1
    order, counts = shuffle_within(key, texts), sum_each(opens, sizes)
    starts, lengths = starts[order], np.diff(starts, append=len(ends))[order]
    kept = _within_share(lengths, counts, sizes * density) & (restart_positions(counts) < most[texts])
    return Blanks(texts[kept], (starts - text_starts[texts])[kept], lengths[kept])


def tails(key: int, sizes: Ints) -> Blanks:
    """The end of each text: from half of it to all but its first token."""
    starts = np.minimum(below(key, np.maximum(sizes // 2, 1)) + 1, sizes - 1)
    return Blanks(np.arange(len(sizes)), starts, sizes - starts)


def shuffle_within(key: int, texts: Ints) -> Ints:
    """An order that sorts spans by their text, and shuffles those of one text."""
    return np.lexsort((bits(key, np.arange(len(texts))), texts))


def sum_before(values: Ints, counts: Ints) -> Ints:
    """The sum of the earlier values of the same text.

    >>> sum_before(np.array([1, 2, 3, 4, 5]), np.array([3, 2]))
    array([0, 1, 3, 0, 4])
    """
    return starts_of(values) - np.repeat(starts_of(sum_each(values, counts)), counts)


def _within_share(lengths: Ints, counts: Ints, budgets: Array) -> Bools:
    """Keep each text's first span, and later ones while they bring the total nearer to the text's budget."""
    before = sum_before(lengths, counts)
    kept: Bools = (before == 0) | (before + lengths / 2 < np.repeat(budgets, counts))
    return kept
