"""Which records are held out for validation. The hash is part of the order: it never changes.

It covers what a record asks, not what it answers. So a question is on one side whatever its file, its format
and its other columns, and whichever task reads it with whichever column as the reply.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import xxhash

from batchwell_server.core.images import StoredImage

# The first of these that a record has speaks for it.
_ROLES = ("text", "input_ids", "messages", "prompt", "chosen", "anchor", "words")


def in_validation(
    columns: Mapping[str, list[Any]], index: int, share: float, images: Sequence[Sequence[StoredImage]] = ()
) -> bool:
    """The images are part of the question, as many records ask the same of theirs."""
    value = next(filter(None, (columns[role][index] for role in _ROLES if role in columns)), "")
    asked = _words(value) + ("".join(f"\0{image.name}" for image in images[index]) if images else "")
    return xxhash.xxh3_64_intdigest(asked.encode()) < share * 2**64


def _words(value: str | list[Any]) -> str:
    if isinstance(value, str):
        return value.strip()
    if isinstance(value[0], int | str):
        return " ".join(map(str, value))
    asked = [message for message in value if message["role"] == "user" and message["content"]]
    return "\0".join(message["content"].strip() for message in asked or value)
