"""A stored value: 8 bytes of format, 8 of checksum over its name and content, and the content.

>>> stored = wrap("a", b"tokens")
>>> bytes(unwrap("a", stored)), unwrap("b", stored), unwrap("a", stored[:-1])
(b'tokens', None, None)
"""

from collections.abc import Iterable

import xxhash

_FORMAT = b"bwell\0\0\1"
_HEADER_BYTES = len(_FORMAT) + 8


def header(name: str, value: bytes | memoryview) -> bytes:
    return _FORMAT + xxhash.xxh3_64_digest(value, seed=xxhash.xxh3_64_intdigest(name.encode()))


def wrap(name: str, value: bytes | memoryview) -> bytes:
    return header(name, value) + value


def unwrap(name: str, stored: object) -> memoryview | None:
    """The content, or None for anything that `wrap` did not make for this name."""
    if not isinstance(stored, bytes):
        return None
    value = memoryview(stored)[_HEADER_BYTES:]
    return value if stored.startswith(header(name, value)) else None


def numbered_headers(name: str, numbers: Iterable[int], values: Iterable[bytes | memoryview]) -> list[bytes]:
    """The headers of many small values that share a name, and are told apart by their numbers."""
    seed = xxhash.xxh3_64_intdigest(name.encode())
    return [
        _FORMAT + xxhash.xxh3_64_digest(value, seed ^ number)
        for number, value in zip(numbers, values, strict=True)
    ]


def unwrap_numbered(name: str, numbers: Iterable[int], stored: list[bytes]) -> list[memoryview] | None:
    """The contents, or None if any of them doesn't start with its header."""
    values = [memoryview(one)[_HEADER_BYTES:] for one in stored]
    return values if all(map(bytes.startswith, stored, numbered_headers(name, numbers, values))) else None
