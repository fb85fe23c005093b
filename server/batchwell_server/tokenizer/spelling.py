"""Work out which bytes of text each token stands for, from the marks in its name, such as "Ġ" or "##"."""

import re
from collections.abc import Callable

from batchwell_server.tokenizer.vocabulary import Vocabulary

# A byte-level vocabulary names a printable byte by itself, and the others by the characters from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_NAME_OF_BYTE = {byte: 0x100 + rank for rank, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE}))}
_BYTE_OF_NAME = {name: byte for byte, name in _NAME_OF_BYTE.items()}
_FALLBACK_BYTE = re.compile(r"<0x([0-9A-F]{2})>")


def byte_level_name(token: bytes) -> str:
    """
    >>> byte_level_name(b" a")
    'Ġa'
    """
    return token.decode("latin-1").translate(_NAME_OF_BYTE)


def spell(vocabulary: Vocabulary) -> list[bytes]:
    """Return the bytes of each id, with a space where the token's name marks a word boundary."""
    read = _style(vocabulary)
    spellings = [b""] * vocabulary.size
    for token, index in vocabulary.ids.items():
        spellings[index] = token.encode() if token in vocabulary.added_ids else read(token)
    return spellings


def _style(vocabulary: Vocabulary) -> Callable[[str], bytes]:
    """Return the function that decodes a token's name, for the kind of word mark that most tokens have."""
    names = "\0" + "\0".join(vocabulary.ids) + "\0"
    styles: dict[str, Callable[[str], bytes]] = {
        "\0Ġ": lambda token: token.translate(_BYTE_OF_NAME).encode("latin-1", "replace"),
        "\0▁": _read_sentencepiece,
        "\0 ": str.encode,
        "\0##": _read_wordpiece,
        "</w>\0": lambda token: token.replace("</w>", " ").encode(),
        "@@\0": lambda token: (token[:-2] if token.endswith("@@") else f"{token} ").encode(),
    }
    mark = max(styles, key=names.count)
    # With no mark at all, every token is a word.
    return styles[mark] if mark in names else _read_wordpiece


def _read_sentencepiece(token: str) -> bytes:
    fallback = _FALLBACK_BYTE.fullmatch(token)
    return bytes.fromhex(fallback[1]) if fallback else token.replace("▁", " ").encode()


def _read_wordpiece(token: str) -> bytes:
    return (token[2:] if token.startswith("##") else f" {token}").encode()
