"""GPT-2's split after `Digits` (as in StarCoder), at the speed of GPT-2's split alone.

`Digits` makes every numeral a word of its own, and `fastokens` has no fast path for it. It can be left out if
no token joins an ASCII digit to anything. GPT-2's pattern already ends a word at a number, and no merge can
use what the pattern adds to a digit (more digits, or a space). One difference remains: the pattern splits the
last character off the white space before a digit. So the text is cut before that digit, as `Digits` would cut
it. Texts with other numerals go to `tokenizers`.
"""

import re
import unicodedata
from collections.abc import Sequence
from functools import cache
from itertools import chain, pairwise
from typing import Any

import msgspec
import numpy as np

from batchwell_server.core.arrays import sum_each
from batchwell_server.core.tokens import Tokens
from batchwell_server.tokenizer.fast_engine import FastEngine

_DIGIT = re.compile("[0-9]")
_INDENTED_DIGIT = re.compile(r"[0-9](?<=\s\s.)")


class DigitsEngine(FastEngine):
    @classmethod
    def suits(cls, definition: dict[str, Any]) -> bool:
        match definition:
            case {
                "normalizer": None,
                "pre_tokenizer": {
                    "pretokenizers": [
                        {"type": "Digits", "individual_digits": True},
                        {"type": "ByteLevel", "add_prefix_space": False, "use_regex": True},
                    ]
                },
                "model": {
                    "type": "BPE",
                    "continuing_subword_prefix": None | "",
                    "end_of_word_suffix": None | "",
                    "ignore_merges": False,
                    "merges": merges,
                },
                "added_tokens": added,
            }:
                return not any(_DIGIT.search("".join(merge)) for merge in merges) and not any(
                    token["lstrip"] or token["single_word"] or re.search(r"\s[0-9]", token["content"])
                    for token in added
                )
        return False

    def _simplify(self, definition: str) -> str:
        parts = msgspec.json.decode(definition, type=dict[str, msgspec.Raw])
        _, byte_level = msgspec.json.decode(parts["pre_tokenizer"])["pretokenizers"]
        return msgspec.json.encode(parts | {"pre_tokenizer": byte_level}).decode()

    def _trusts(self, text: str) -> bool:
        return text.isascii() or (super()._trusts(text) and not _other_numerals().search(text))

    def _run(self, texts: Sequence[str]) -> Tokens:
        pieces = list(map(_cut, texts))
        tokens = super()._run(list(chain.from_iterable(pieces)))
        return Tokens.of(sum_each(tokens.lengths, np.fromiter(map(len, pieces), np.int64)), **tokens.columns)


def _cut(text: str) -> list[str]:
    edges = [0, *(match.start() for match in _INDENTED_DIGIT.finditer(text)), len(text)]
    return [text[start:stop] for start, stop in pairwise(edges)]


@cache
def _other_numerals() -> re.Pattern[str]:
    """Match whatever any Unicode version may class as a number. Above U+FFFF, that is all but the emoji."""
    known = (chr(code) for code in range(0x80, 0x10000))
    doubtful = "".join(char for char in known if unicodedata.category(char) in ("Nd", "Nl", "No", "Cn"))
    return re.compile(f"[{doubtful}\U00010000-\U0001f1e5\U0001fb00-\U0010ffff]")
