"""Where words start, found from the ids alone, so that it is the same for every engine.

White space divides words, and so does whatever else the vocabulary marks (BERT's sets punctuation apart).
A Chinese character is a word of its own, unless one token joins it to its neighbour. So is an added token.
"""

import re

import numpy as np

from batchwell_server.core.arrays import Bools, starts_of
from batchwell_server.core.tokens import Tokens
from batchwell_server.tokenizer.spelling import spell
from batchwell_server.tokenizer.vocabulary import Vocabulary

_DIVIDER = re.compile("[\\s\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U0003ffff]")
_TAIL_BYTES = bytes(range(0x80, 0xC0))


class Words:
    def __init__(self, vocabulary: Vocabulary) -> None:
        spellings = spell(vocabulary)
        # The characters that begin in each token. An incomplete last one is filled up with the highest
        # continuation bytes.
        texts = [(spelling + b"\xbf" * 3).decode(errors="ignore") for spelling in spellings]
        self._has_character = np.array([bool(text) for text in texts])
        self._inside_character = np.array(
            [spelling[:1] != spelling[:1].strip(_TAIL_BYTES) for spelling in spellings]
        )
        self._opens = np.array([bool(_DIVIDER.match(text)) for text in texts])
        self._closes = np.array([bool(_DIVIDER.match(text[-1:])) for text in texts])
        self._bare_space = np.array([spelling == b" " for spelling in spellings])
        self._added = np.zeros(vocabulary.size, bool)
        self._added[list(vocabulary.added_ids.values())] = True
        unknown = vocabulary.special_id("unk")
        # In a vocabulary that has a token for the space, an unknown character may lie inside a word.
        if unknown is not None and self._bare_space.any() and "Ġ" not in vocabulary.ids:
            self._added[unknown] = False
        self._opens |= self._added
        self._closes |= self._added

    def starts(self, tokens: Tokens) -> Bools:
        """For each token of these sequences, end to end, whether it starts a word."""
        ids = tokens.flat("ids")
        latest_character = np.maximum.accumulate(np.arange(len(ids)) * self._has_character[ids])
        starts: Bools = self._opens[ids]
        starts[1:] |= self._closes[ids[latest_character[:-1]]]
        # A space that is a token by itself belongs to the word after it.
        starts[1:] &= ~self._bare_space[ids[:-1]] | self._added[ids[1:]]
        starts &= ~self._inside_character[ids]
        starts[starts_of(tokens.lengths)[tokens.lengths > 0]] = True
        return starts
