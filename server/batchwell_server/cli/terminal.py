"""Write to a terminal so that nothing from the data can act as markup or as an escape sequence."""

import io
import sys
import unicodedata

from rich.console import Console

from batchwell._deliver.findings import count as count

# Zero-width joiners. Some scripts and emoji need them, and they are harmless.
_JOINERS = "\u200c\u200d"


def console(*, stderr: bool = False) -> Console:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def printable(text: str, *, keep: str = "", escape: str = "") -> str:
    r"""Escape characters that would not show as themselves, such as controls and changes of direction.

    >>> print(printable("a\x1b[2J\u202e\n é"))
    a\x1b[2J\u202e\n é
    """

    def shows(letter: str) -> bool:
        return letter.isprintable() or letter in keep + _JOINERS or unicodedata.category(letter) == "Zs"

    return "".join(each if shows(each) and each not in escape else ascii(each)[1:-1] for each in text)
