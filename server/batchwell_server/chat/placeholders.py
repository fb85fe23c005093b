"""Placeholders for a conversation's texts, and filling the texts into what was printed for them.

A placeholder stands for any text that starts and ends with something other than white space. It is a real
string, so that it passes through a template's macros and blocks as text does.
"""

import re
import secrets
from collections.abc import Mapping, Sequence
from functools import lru_cache
from itertools import accumulate, chain, pairwise
from typing import Any, NoReturn

import numpy as np

from batchwell_server.chat.spans import Span

# Random, so that no template or record can contain it. Its value affects no result.
NONCE = secrets.token_hex(16)
# HTML escaping and `repr` would change the real text too. They damage these marks, so they are detected.
_PLACEHOLDER = re.compile(f"\ue000&{NONCE}([0-9]+)\ue001")


class Revealing(Exception):
    """The template does something whose result depends on the text."""


class HiddenObject(Mapping[str, Any]):
    """Stands for any dict that is not empty. A template may test its type and print it with `tojson`."""

    def __init__(self, number: int) -> None:
        self.number = number
        # Some of Jinja's tests swallow every exception, so raising one is not enough.
        self.was_opened = False

    def _open(self, *_: object) -> NoReturn:
        self.was_opened = True
        raise Revealing

    __getitem__ = __iter__ = __len__ = __eq__ = _open

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        """A damaged placeholder, so a template that prints it gets no plan."""
        return f"<{NONCE}>"


@lru_cache(maxsize=1024)
def placeholder(number: int) -> str:
    """All placeholders have the same length, so that a search for the word in one can't match in another."""
    return f"\ue000&{NONCE}{number:03}\ue001"


def constants_of(text: str) -> list[str]:
    """Return the text before, between and after the placeholders.

    >>> constants_of(f"<a>{placeholder(7)}{placeholder(0)}.")
    ['<a>', '', '.']
    """
    return _PLACEHOLDER.split(text)[::2]


class Stencil:
    """A text with placeholders, and spans of it that move as it is filled in.

    >>> Stencil(f"{placeholder(1)}: {placeholder(0)}!", [(0, len(placeholder(1)) + 1)]).fill(["Hi", "Ann"])
    ('Ann: Hi!', [(0, 4)])
    """

    def __init__(self, text: str, spans: Sequence[Span] = ()) -> None:
        if any(NONCE in constant for constant in constants_of(text)):
            raise Revealing
        found = list(_PLACEHOLDER.finditer(text))
        cuts = sorted({0, len(text), *chain(*spans, *(match.span() for match in found))})
        piece_at = {cut: index for index, cut in enumerate(cuts)}
        self._pieces = [text[start:stop] for start, stop in pairwise(cuts)]
        self._placeholders = [(piece_at[match.start()], int(match[1])) for match in found]
        self.numbers = [number for _, number in self._placeholders]
        self._spans = [(piece_at[start], piece_at[stop]) for start, stop in spans]

    def text(self, texts: Sequence[str]) -> str:
        pieces = self._pieces.copy()
        for piece, number in self._placeholders:
            pieces[piece] = texts[number]
        return "".join(pieces)

    def fill(self, texts: Sequence[str]) -> tuple[str, list[Span]]:
        pieces = self._pieces.copy()
        for piece, number in self._placeholders:
            pieces[piece] = texts[number]
        offsets = [0, *accumulate(map(len, pieces))]
        return "".join(pieces), [(offsets[start], offsets[stop]) for start, stop in self._spans]

    def fill_all(self, fillings: Sequence[Sequence[str]]) -> tuple[list[str], list[list[Span]]]:
        """Like `fill` for each list of texts, but it handles one piece of all of them at a time."""
        columns = list(zip(*fillings, strict=True))
        pieces: list[Sequence[str]] = [[piece] * len(fillings) for piece in self._pieces or [""]]
        lengths = np.array([[0], *([len(piece)] for piece in self._pieces)]).repeat(len(fillings), axis=1)
        for piece, number in self._placeholders:
            pieces[piece] = columns[number]
            lengths[piece + 1] = list(map(len, columns[number]))
        offsets = lengths.cumsum(axis=0)
        spans = [
            zip(offsets[start].tolist(), offsets[stop].tolist(), strict=True) for start, stop in self._spans
        ]
        by_filling = list(map(list, zip(*spans, strict=True))) or [[] for _ in fillings]
        return list(map("".join, zip(*pieces, strict=True))), by_filling
