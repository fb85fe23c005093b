"""Which records are held out for validation. Saved states depend on the hash, so it must never change.

The hash covers a record's question and not its answer. So a question falls on the same side whatever its
file, its format and its other columns, and whichever task reads it with whichever column as the reply.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import xxhash

from batchwell_server.core.images import StoredImage

# The first of these roles that a record has is the one that is hashed.
_ROLES = ("text", "input_ids", "messages", "prompt", "chosen", "anchor", "words")


def in_validation(
    columns: Mapping[str, list[Any]], index: int, share: float, images: Sequence[Sequence[StoredImage]] = ()
) -> bool:
    """Whether the record is held out. Its images are hashed too, as many records with images share a text."""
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
