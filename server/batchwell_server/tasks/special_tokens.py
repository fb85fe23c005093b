"""Texts that are cached without special tokens and get them after cutting, so that every piece has them."""

from collections.abc import Sequence

import numpy as np

from batchwell.errors import SpecError
from batchwell_server.core.arrays import Bools, Ints, starts_of
from batchwell_server.core.examples import Examples
from batchwell_server.core.tokens import Tokens
from batchwell_server.sources.chunk import Chunk, Shape
from batchwell_server.tasks.pretokenized import pass_through
from batchwell_server.tokenizer.tokenizer import Tokenizer

TEXT_OR_IDS = (Shape(("text",)), Shape(("input_ids",)))


def encode_without_special(chunk: Chunk, tokenizer: Tokenizer) -> Examples:
    """Return each text's ids, or the record's `input_ids` without the tokenizer's prefix and suffix."""
    if "input_ids" not in chunk.columns:
        return Examples((tokenizer.encode(chunk.columns["text"]),), chunk.records)
    examples = pass_through(chunk, tokenizer.vocabulary)
    tokens, prefix, suffix = examples.tokens, tokenizer.vocabulary.prefix, tokenizer.vocabulary.suffix
    skip = len(prefix) * _has_ids_at(tokens, prefix, np.zeros_like(tokens.lengths))
    tokens = tokens.narrow(skip, tokens.lengths - skip)
    spare = len(suffix) * _has_ids_at(tokens, suffix, tokens.lengths - len(suffix))
    return examples.with_parts(tokens.narrow(0, tokens.lengths - spare).compact())


def enclose(prefix: Sequence[int], tokens: Tokens, suffix: Sequence[int]) -> Tokens:
    """Put `prefix` and `suffix` around each sequence. Their tokens are 0 in all columns but `ids`.

    >>> enclose([7], Tokens.of([2, 0], ids=np.array([11, 12], np.uint16)), [8]).tolist()
    [[7, 11, 12, 8], [7, 8]]
    """
    edges = np.stack([starts_of(tokens.lengths), np.cumsum(tokens.lengths)], axis=1)
    places = np.repeat(edges, [len(prefix), len(suffix)], axis=1).ravel()
    ids = np.tile([*prefix, *suffix], len(tokens))
    columns = {
        name: np.insert(tokens.flat(name), places, ids if name == "ids" else 0) for name in tokens.columns
    }
    return Tokens.of(tokens.lengths + len(prefix) + len(suffix), **columns)


def room_inside(max_length: int, prefix: Sequence[int], suffix: Sequence[int], least: int = 1) -> int:
    """How many tokens fit between the special ones."""
    taken = len(prefix) + len(suffix)
    if max_length < taken + least:
        raise SpecError(
            f"max_length={max_length} leaves no room for text beside the tokenizer's special tokens. "
            f"Pass at least {taken + least}."
        )
    return max_length - taken


def _has_ids_at(tokens: Tokens, ids: Sequence[int], at: Ints) -> Bools:
    holds = tokens.lengths >= len(ids)
    for offset, token in enumerate(ids):
        holds[holds] = tokens.columns["ids"][(tokens.starts + at + offset)[holds]] == token
    return holds
