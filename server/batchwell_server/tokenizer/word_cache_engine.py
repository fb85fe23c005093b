"""`tokenizers` behind a cache of words, for WordPiece and Unigram models, which `fastokens` can't run.

Where a tokenizer splits at white space and drops it, a text's ids are those of its words, one after the
other. So `tokenizers` encodes each distinct word once. A word here is whatever stands between spaces and
newlines, with its punctuation. A few words get other ids beside a space than alone, and a text with one of
them is encoded whole.
"""

import re
import unicodedata
from collections.abc import Sequence
from itertools import chain, filterfalse
from typing import Any

import msgspec
import numpy as np

from batchwell_server.core.tokens import Tokens
from batchwell_server.tokenizer.bundle import TokenizerBundle
from batchwell_server.tokenizer.tokenizers_engine import TokenizersEngine

# The cache is emptied when it is larger than this. An entry takes about so much besides its word and ids.
_CACHE_BYTES = 64 << 20
_ENTRY_BYTES = 80

_VISIBLE_ASCII = re.compile("[!-~]+")
# SentencePiece's normalizer (`Precompiled`) works on grapheme clusters. These characters form one with a
# space before them, or may do so in a later version of Unicode.
_JOINING_CATEGORIES = frozenset(("Mn", "Mc", "Me", "Cf", "Sk", "Cn"))
_JOINING_LETTERS = "\u0e33\u0eb3\uff9e\uff9f"
# These form one with a space after them.
_PREPENDED = re.compile("[\u0600-\u0605\u06dd\u070f\u0890\u0891\u08e2\u0d4e\U00011000-\U00011fff]")


class _WordRules(msgspec.Struct):
    """The parts of a `tokenizer.json` that tell which words depend on their neighbours."""

    normalizer: Any
    added_tokens: list[dict[str, Any]]


class WordCacheEngine(TokenizersEngine):
    @classmethod
    def suits(cls, definition: dict[str, Any]) -> bool:
        normalizers = _steps(definition["normalizer"])
        return (
            _splits_at_white_space(_steps(definition["pre_tokenizer"]))
            and all(map(_keeps_words_apart, normalizers))
            # The first deletes characters, so a word's own first one would not tell whether it joins a space.
            and not {"BertNormalizer", "Precompiled"} <= {step["type"] for step in normalizers}
            and all(map(_is_inside_one_word, definition["added_tokens"]))
        )

    def __init__(self, bundle: TokenizerBundle) -> None:
        super().__init__(bundle)
        definition = msgspec.json.decode(bundle.content, type=_WordRules)
        self._reads_graphemes = any(step["type"] == "Precompiled" for step in _steps(definition.normalizer))
        # These tokens swallow the white space beside them, some of which belongs to another word.
        stripping = (token for token in definition.added_tokens if token["lstrip"] or token["rstrip"])
        self._stripping_ids = [token["id"] for token in stripping]
        # Each word's ids as the bytes of uint32, or None if they may depend on its neighbours.
        self._cache: dict[str, bytes | None] = {}
        self._cache_bytes = 0

    def encode(self, texts: Sequence[str]) -> Tokens:
        if self._cache_bytes > _CACHE_BYTES:
            self._cache, self._cache_bytes = {}, 0
        words = [text.replace("\n", " ").split(" ") for text in texts]
        self._add(list(set(filterfalse(self._cache.__contains__, chain.from_iterable(words)))))
        encoded = list(map(self._join, texts, words))
        lengths = np.fromiter(map(len, encoded), np.int64) // 4
        return Tokens.of(lengths, ids=np.frombuffer(b"".join(encoded), np.uint32))

    def _add(self, words: list[str]) -> None:
        tokens = super().encode(words)
        ids, stops = tokens.flat("ids"), tokens.lengths.cumsum()
        packed = ids.tobytes()
        ranges = map(slice, (4 * tokens.starts).tolist(), (4 * stops).tolist())
        self._cache.update(zip(words, map(packed.__getitem__, ranges), strict=True))
        self._cache_bytes += _ENTRY_BYTES * len(words) + sum(map(str.__sizeof__, words)) + len(packed)

        for index in stops.searchsorted(np.flatnonzero(np.isin(ids, self._stripping_ids)), "right"):
            self._cache[words[index]] = None
        if self._reads_graphemes:
            self._cache.update(dict.fromkeys(filter(_may_join_a_space, filterfalse(str.isascii, words))))

    def _join(self, text: str, words: list[str]) -> bytes:
        try:
            return b"".join(map(self._cache.__getitem__, words))  # type: ignore[arg-type]
        except TypeError:  # A word has None.
            return super().encode([text]).flat("ids").tobytes()


def _may_join_a_space(word: str) -> bool:
    joins_before = unicodedata.category(word[0]) in _JOINING_CATEGORIES or word[0] in _JOINING_LETTERS
    return joins_before or bool(_PREPENDED.search(word))


def _steps(component: dict[str, Any] | None) -> list[dict[str, Any]]:
    """The steps of a normalizer or a pre-tokenizer, in order."""
    if component and component["type"] == "Sequence":
        inner = component.get("normalizers") or component.get("pretokenizers") or ()
        return list(chain.from_iterable(map(_steps, inner)))
    return [component] if component else []


def _splits_at_white_space(steps: list[dict[str, Any]]) -> bool:
    """Whether the first step drops all white space, and the others treat every word alike."""
    return (
        bool(steps)
        and steps[0]["type"] in ("BertPreTokenizer", "Whitespace", "WhitespaceSplit")
        and all(step["type"] in ("Metaspace", "Punctuation", "Digits") for step in steps[1:])
        and not any(step.get("prepend_scheme") == "first" for step in steps)
    )


def _keeps_words_apart(normalizer: dict[str, Any]) -> bool:
    match normalizer:
        case {"type": "Replace", "pattern": {"String": pattern}, "content": content}:
            return bool(_VISIBLE_ASCII.fullmatch(pattern) and _VISIBLE_ASCII.fullmatch(content))
    kinds = ("BertNormalizer", "Precompiled", "Lowercase", "StripAccents", "NFC", "NFD", "NFKC", "NFKD")
    return normalizer["type"] in kinds


def _is_inside_one_word(token: dict[str, Any]) -> bool:
    """A normalizer may put spaces into a token that it applies to, as BERT's does around Chinese."""
    if token["normalized"]:
        return bool(_VISIBLE_ASCII.fullmatch(token["content"]))
    return not re.search(r"\s", token["content"])
