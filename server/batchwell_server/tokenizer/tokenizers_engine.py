"""The `tokenizers` library, which is what the reference itself runs."""

import itertools
import os
import secrets
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import msgspec
import numpy as np

from batchwell_server.core.arrays import Bools, Ints, starts_of
from batchwell_server.core.tokens import Tokens
from batchwell_server.tokenizer.bundle import TokenizerBundle
from batchwell_server.tokenizer.engine import Spans, from_lists, inside, lay_end_to_end

# A temporary token for `encode_quoting`. It occurs in no text, and never reaches a result.
_STAND_IN = f"\ufdd0{secrets.token_hex(16)}\ufdd0"


class TokenizersEngine:
    def __init__(self, bundle: TokenizerBundle) -> None:
        self._definition = bundle.content
        self._backend = _build(bundle.content)

    def encode(self, texts: Sequence[str]) -> Tokens:
        return from_lists([encoding.ids for encoding in self._backend.encode_batch_fast(list(texts))])

    def encode_spans(self, texts: Sequence[str], spans: Sequence[Spans]) -> Tokens:
        encodings = self._backend.encode_batch(list(texts))
        tokens = from_lists([encoding.ids for encoding in encodings])
        sizes = np.fromiter(map(len, texts), np.int64)
        starts, stops = _offsets(encodings) + np.repeat(starts_of(sizes), tokens.lengths)
        return tokens.with_columns(trained=_overlapping(starts, stops, lay_end_to_end(spans, sizes)))

    def encode_quoting(self, text: str, spans: Spans, literal: Spans) -> Tokens:
        """Swap the real special tokens for a stand-in, encode with special tokens off, and swap them back.

        Unlike encoding piece by piece, this adds no space at the start of a piece.
        """
        usual = self._backend.encode(text)
        ids, (starts, stops) = np.array(usual.ids, np.uint32), _offsets([usual])

        def is_real(index: int) -> bool:
            # A token may have swallowed white space, and one for an unknown character isn't in the text.
            name = self._special_names[ids[index]]
            start = text.find(name, starts[index], stops[index])
            return start >= 0 and not inside(start, start + len(name), literal)

        specials: list[int] = np.flatnonzero(np.isin(ids, list(self._special_names))).tolist()
        real = list(filter(is_real, specials))
        gaps = zip([0, *stops[real]], [*starts[real], len(text)], strict=True)
        swapped = self._plain_backend.encode(_STAND_IN.join(text[start:stop] for start, stop in gaps))
        new_ids, offsets = np.array(swapped.ids, np.uint32), _offsets([swapped])
        stands_in = new_ids == self._plain_backend.token_to_id(_STAND_IN)
        shifts = np.cumsum([0, *(stops[real] - starts[real] - len(_STAND_IN))])
        offsets += shifts[np.cumsum(stands_in)]
        new_ids[stands_in], offsets[:, stands_in] = ids[real], (starts[real], stops[real])
        trained = _overlapping(offsets[0], offsets[1], lay_end_to_end([spans], np.array([len(text)])))
        return Tokens.of(np.array([len(new_ids)]), ids=new_ids, trained=trained)

    @cached_property
    def _special_names(self) -> dict[int, str]:
        added = self._backend.get_added_tokens_decoder()
        return {index: token.content for index, token in added.items() if token.special}

    @cached_property
    def _plain_backend(self) -> Any:
        from tokenizers import AddedToken

        definition = msgspec.json.decode(self._definition)
        if definition["model"]["type"] == "Unigram":
            # This model has the special tokens among its own pieces, and would find them again.
            pieces = definition["model"]["vocab"]
            for token in definition["added_tokens"]:
                if token["special"] and token["id"] < len(pieces):
                    token["content"] = pieces[token["id"]][0] = secrets.token_hex(16)
        backend = _build(msgspec.json.encode(definition).decode())
        backend.add_tokens([AddedToken(_STAND_IN, normalized=False)])
        backend.encode_special_tokens = True
        return backend


def _build(definition: str) -> Any:
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # There is already one worker per core.
    import tokenizers

    backend = tokenizers.Tokenizer.from_str(definition)
    if isinstance(backend.model, tokenizers.models.Unigram):
        # The library's JSON parser may change a score's last bit, which decides ties, as in a row of dashes.
        model = msgspec.json.decode(definition)["model"]
        pieces = list(map(tuple, model["vocab"]))
        backend.model = tokenizers.models.Unigram(pieces, model["unk_id"], model["byte_fallback"])
    return backend


def _offsets(encodings: Sequence[Any]) -> Ints:
    """`[2, N]`: the character at which each token starts, and at which it stops."""
    pairs = itertools.chain.from_iterable(encoding.offsets for encoding in encodings)
    return np.fromiter(itertools.chain.from_iterable(pairs), np.int64).reshape(-1, 2).T


def _overlapping(starts: Ints, stops: Ints, ranges: Ints) -> Bools:
    """Which tokens overlap one of the ranges. A token of no width counts as its next character.

    >>> _overlapping(np.array([0, 2, 5]), np.array([2, 5, 6]), np.array([[3, 5]]))
    array([False,  True, False])
    """
    begun = np.searchsorted(ranges[:, 0], np.maximum(stops, starts + 1))
    reach = np.maximum.accumulate(np.concatenate([[0], ranges[:, 1]]))
    overlaps: Bools = reach[begun] > starts
    return overlaps
