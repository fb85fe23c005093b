"""Which tokens overlap a span, for an engine that gives no offsets.

If the tokens spell their text byte for byte, their lengths in bytes tell where each one lies.
"""

import re
from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np

from batchwell_server.core.arrays import Bools, Ints
from batchwell_server.core.tokens import Tokens
from batchwell_server.tokenizer.bundle import TokenizerBundle
from batchwell_server.tokenizer.engine import Spans, lay_end_to_end
from batchwell_server.tokenizer.spelling import spell
from batchwell_server.tokenizer.vocabulary import Vocabulary

# The components before the model that add nothing to ASCII text, and change none of it.
_HARMLESS_COMPONENTS = {"Sequence", "NFC", "Split", "Digits"}
# How a byte-level vocabulary names the ASCII bytes that aren't printable.
_BYTE_NAME = re.compile("[\u0100-\u0121]")


class _Model(msgspec.Struct):
    type: str
    unk_token: str | None = None
    byte_fallback: bool = False
    continuing_subword_prefix: str | None = None
    end_of_word_suffix: str | None = None


class _Definition(msgspec.Struct):
    """The small parts of a `tokenizer.json`."""

    normalizer: Any
    pre_tokenizer: Any
    model: _Model
    added_tokens: list[dict[str, Any]]


class Offsets:
    def __init__(self, bundle: TokenizerBundle) -> None:
        spellings = spell(bundle.vocabulary)
        widths = np.fromiter(map(len, spellings), np.int64)
        self._spellings = Tokens.of(widths, bytes=np.frombuffer(b"".join(spellings), np.uint8))
        definition = msgspec.json.decode(bundle.content, type=_Definition)
        self._adds_nothing = _adds_nothing_to_ascii(definition, bundle.vocabulary, spellings)
        # A token with `lstrip` or `rstrip` swallows a space, which may come back as the next word's prefix.
        # The space has then moved, although the tokens still spell the text.
        stripping = (token for token in definition.added_tokens if token["lstrip"] or token["rstrip"])
        self._swallowing = [] if self._adds_nothing else [token["content"] for token in stripping]

    def mark(self, tokens: Tokens, texts: Sequence[str], spans: Sequence[Spans]) -> tuple[Bools, list[int]]:
        """Return the `trained` column, and the indices of the texts for which it is not valid.

        Those are the texts whose tokens don't spell them exactly.
        """
        ids = tokens.flat("ids")
        offsets = np.zeros(len(ids) + 1, np.int64)
        self._spellings.lengths.take(ids).cumsum(out=offsets[1:])
        sizes = np.diff(offsets[tokens.lengths.cumsum()], prepend=0)

        # If the tokenizer can drop bytes but never add any, equal lengths prove that the tokens spell the
        # text.
        is_ascii = np.fromiter(map(str.isascii, texts), bool)
        certain = self._adds_nothing & is_ascii & (sizes == np.fromiter(map(len, texts), np.int64))
        doubted = np.flatnonzero(~certain)
        spelled = self._spellings.take(tokens.take(doubted).flat("ids")).flat("bytes").tobytes()
        byte_spans, misspelled, start = list(spans), [], 0
        for index, stop in zip(doubted.tolist(), sizes[doubted].cumsum().tolist(), strict=True):
            text = texts[index]
            if spelled[start:stop] != text.encode() or any(map(text.__contains__, self._swallowing)):
                misspelled.append(index)
            elif not is_ascii[index]:
                byte_spans[index] = _in_bytes(text, spans[index])
            start = stop
        return _cover(offsets, lay_end_to_end(byte_spans, sizes)), misspelled


def _adds_nothing_to_ascii(definition: _Definition, vocabulary: Vocabulary, spellings: list[bytes]) -> bool:
    """Whether this is a byte-level BPE whose tokens never spell bytes that an ASCII text doesn't have."""
    model = definition.model
    components = msgspec.json.encode([definition.normalizer, definition.pre_tokenizer]).decode()
    others = [kind for kind in re.findall(r'"type":"(\w+)"', components) if kind not in _HARMLESS_COMPONENTS]
    return (
        (others, model.type) == (["ByteLevel"], "BPE")
        and '"add_prefix_space":true' not in components
        and not (model.unk_token or model.byte_fallback)
        and not (model.continuing_subword_prefix or model.end_of_word_suffix)
        and ("Ġ" in vocabulary.ids and spellings[vocabulary.ids["Ġ"]] == b" ")
        and not any(map(_BYTE_NAME.search, vocabulary.added_ids))
    )


def _in_bytes(text: str, spans: Spans) -> Spans:
    """
    >>> _in_bytes("été à", [(0, 1), (2, 5)])
    [(0, 2), (3, 8)]
    """
    found, previous, offset = [], 0, 0
    for start, stop in spans:
        previous, offset = start, offset + len(text[previous:start].encode())
        found.append((offset, offset + len(text[start:stop].encode())))
    return found


def _cover(offsets: Ints, ranges: Ints) -> Bools:
    """Which of the tokens between these offsets overlap one of the ranges.

    >>> _cover(np.array([0, 2, 5, 6]), np.array([[3, 5]]))
    array([False,  True, False])
    """
    borders = np.searchsorted(offsets, ranges)
    borders[:, 0] -= offsets[borders[:, 0]] > ranges[:, 0]
    lengths = np.diff(np.maximum.accumulate(borders.ravel()), prepend=0, append=len(offsets) - 1)
    return np.repeat(np.arange(len(lengths)) % 2 == 1, lengths)
