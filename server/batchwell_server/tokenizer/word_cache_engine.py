"""`tokenizers` behind a cache of words, for WordPiece and Unigram models, which `fastokens` can't run.

Where a tokenizer splits at white space and drops it, a text's ids are those of its words, one after the
other. So `tokenizers` encodes each distinct word once. A word here is whatever stands between spaces and
newlines, and may have punctuation. A few words get other ids beside a space than alone, and a text with one
of them is encoded whole.
"""

import re
import unicodedata
from collections.abc import Sequence
from itertools import chain, filterfalse
from typing import Any

import msgspec
import numpy as np

from batchwell_server.core.arrays import Bools, Ints, sum_each
from batchwell_server.core.tokens import Tokens
from batchwell_server.tokenizer.bundle import TokenizerBundle
from batchwell_server.tokenizer.engine import replace_sequences
from batchwell_server.tokenizer.tokenizers_engine import TokenizersEngine
from batchwell_server.tokenizer.vocabulary import Vocabulary

# The cache is emptied when it exceeds `_CACHE_BYTES`. An entry takes about `_ENTRY_BYTES` in addition to its
# word and ids.
_CACHE_BYTES = 64 << 20
_ENTRY_BYTES = 80
# Cached in place of the ids of a word that may depend on its neighbours. No vocabulary is this large.
_NOT_ALONE = 0xFFFF_FFFF
_COMMON_MARKS = ",.;:!?\"'()-"
_PLAIN = re.compile(f"[A-Za-z0-9{re.escape(_COMMON_MARKS)}]+")
_WORDS_PER_TEXT = 32

_VISIBLE_ASCII = re.compile("[!-~]+")
# SentencePiece's normalizer (`Precompiled`) works on grapheme clusters. These characters form one with a
# space before them, or may do so in a later version of Unicode.
_JOINING_CATEGORIES = frozenset(("Mn", "Mc", "Me", "Cf", "Sk", "Cn"))
_JOINING_LETTERS = "\u0e33\u0eb3\uff9e\uff9f"
# These form one with a space after them.
_PREPENDED = re.compile("[\u0600-\u0605\u06dd\u070f\u0890\u0891\u08e2\u0d4e\U00011000-\U00011fff]")


class _ModelType(msgspec.Struct):
    type: str


class _WordRules(msgspec.Struct):
    """The parts of a `tokenizer.json` that tell which words depend on their neighbours."""

    normalizer: Any
    pre_tokenizer: Any
    model: _ModelType
    added_tokens: list[dict[str, Any]]


class WordCacheEngine(TokenizersEngine):
    @classmethod
    def suits(cls, definition: dict[str, Any]) -> bool:
        normalizers = _steps(definition["normalizer"])
        return (
            _splits_at_white_space(_steps(definition["pre_tokenizer"]))
            and all(map(_keeps_words_apart, normalizers))
            # `BertNormalizer` deletes characters, so a word's first character would not tell whether
            # `Precompiled` joins it to a space.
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
        self._added_ids = [token["id"] for token in definition.added_tokens]
        self._marks = _separable_marks(definition)
        self._is_starting = _starting_tokens(definition, bundle.vocabulary)
        # Each word's ids as the bytes of uint32.
        self._cache: dict[str, bytes] = {}
        self._cache_bytes = 0

    def encode(self, texts: Sequence[str]) -> Tokens:
        if not texts:
            return super().encode(texts)
        if self._cache_bytes > _CACHE_BYTES:
            self._cache, self._cache_bytes = {}, 0
        distinct, which, counts = _split(list(map(self._spaced, texts)))
        new = list(filterfalse(self._cache.__contains__, distinct))
        plain, others = list(filter(_PLAIN.fullmatch, new)), list(filterfalse(_PLAIN.fullmatch, new))
        self._add(plain, self._encode_plain(plain))
        self._add(others, super().encode(others))
        found = list(map(self._cache.__getitem__, distinct))
        lengths = np.fromiter(map(len, found), np.int64, len(found)) // 4
        words = Tokens.of(lengths, ids=np.frombuffer(b"".join(found), np.uint32)).take(which)
        tokens = Tokens.of(sum_each(words.lengths, counts), ids=words.flat("ids"))
        if whole := np.unique(_holding(tokens, [_NOT_ALONE])).tolist():
            tokens = replace_sequences(tokens, whole, super().encode([texts[index] for index in whole]))
        return tokens

    def _spaced(self, text: str) -> bytes:
        """Return the text in UTF-8, with a space between every two words."""
        spaced = text.encode().replace(b"\n", b" ")
        for mark in self._marks:
            spaced = spaced.replace(mark, b" %b " % mark)
        return spaced

    def _encode_plain(self, words: list[str]) -> Tokens:
        """Encode words that match `_PLAIN`, several per text, since `tokenizers` has a high cost per text.

        Every plain word begins with a token that `_is_starting` marks, unless it contains an added token. So
        if there are no more such tokens than words, each of them begins a word.
        """
        if self._is_starting is None:
            return super().encode(words)
        texts = [" ".join(words[at : at + _WORDS_PER_TEXT]) for at in range(0, len(words), _WORDS_PER_TEXT)]
        ids = super().encode(texts).flat("ids")
        starts = np.flatnonzero(self._is_starting[ids])
        if len(starts) != len(words) or np.isin(ids, self._added_ids).any():
            return super().encode(words)
        return Tokens.of(np.diff(starts, append=len(ids)), ids=ids)

    def _add(self, words: list[str], tokens: Tokens) -> None:
        packed = tokens.flat("ids").tobytes()
        ranges = map(slice, (4 * tokens.starts).tolist(), (4 * tokens.lengths.cumsum()).tolist())
        self._cache.update(zip(words, map(packed.__getitem__, ranges), strict=True))
        self._cache_bytes += _ENTRY_BYTES * len(words) + sum(map(str.__sizeof__, words)) + len(packed)

        dependent = [words[index] for index in _holding(tokens, self._stripping_ids)]
        if self._reads_graphemes:
            dependent += filter(_may_join_a_space, filterfalse(str.isascii, words))
        self._cache.update(dict.fromkeys(dependent, np.uint32(_NOT_ALONE).tobytes()))


def _split(texts: list[bytes]) -> tuple[list[str], Ints, Ints]:
    """The distinct words, the index of each word among them, and each text's number of words.

    Arrow does this without making a Python object of every word. It is passed buffers, because a list would
    make it import pandas.
    """
    import pyarrow as pa
    from pyarrow.compute import split_pattern

    buffers = map(pa.py_buffer, (np.cumsum([0, *map(len, texts)], dtype=np.int64), b"".join(texts)))
    words = split_pattern(pa.LargeStringArray.from_buffers(len(texts), *buffers), " ")
    coded = words.values.dictionary_encode()
    return coded.dictionary.to_pylist(), _integers(coded.indices), np.diff(_integers(words.offsets))


def _integers(array: Any) -> Ints:
    """View an Arrow array of integers as a NumPy array.

    `to_numpy` would import pandas, and Arrow has deprecated the version of DLPack that NumPy 2.0 uses.
    """
    size = array.type.byte_width
    return np.frombuffer(array.buffers()[1], f"i{size}", len(array), size * array.offset)


def _holding(tokens: Tokens, ids: Sequence[int]) -> Ints:
    """For each occurrence of these ids, the index of its sequence."""
    found = np.flatnonzero(np.isin(tokens.flat("ids"), np.array(ids, np.uint32)))
    return tokens.lengths.cumsum().searchsorted(found, "right")


def _separable_marks(definition: _WordRules) -> list[bytes]:
    """BERT makes a word of each punctuation mark. Setting the common ones apart halves the distinct words."""
    steps = [step["type"] for step in (*_steps(definition.normalizer), *_steps(definition.pre_tokenizer))]
    if steps != ["BertNormalizer", "BertPreTokenizer"]:
        return []
    in_added_tokens = "".join(token["content"] for token in definition.added_tokens)
    return [mark.encode() for mark in _COMMON_MARKS if mark not in in_added_tokens]


def _starting_tokens(definition: _WordRules, vocabulary: Vocabulary) -> Bools | None:
    """Mark the ids that start a word. None if a plain word may lack one, by being dropped or unknown."""
    spaces = [step["replacement"] for step in _steps(definition.pre_tokenizer) if step["type"] == "Metaspace"]
    if definition.model.type == "WordPiece" and _separable_marks(definition):
        ids = [index for token, index in vocabulary.ids.items() if not token.startswith("##")]
    elif definition.model.type == "Unigram" and spaces == ["▁"] and "▁" in vocabulary.ids:
        ids = [index for token, index in vocabulary.ids.items() if token.startswith("▁")]
    else:
        return None
    is_starting = np.zeros(vocabulary.size, bool)
    is_starting[ids] = True
    return is_starting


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
    """Whether the added token is sure to contain no white space, even after normalization.

    A normalizer may insert spaces, as BERT's does around Chinese characters.
    """
    if token["normalized"]:
        return bool(_VISIBLE_ASCII.fullmatch(token["content"]))
    return not re.search(r"\s", token["content"])
