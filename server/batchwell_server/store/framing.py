"""A stored value: 8 bytes of format, 8 of checksum over its name and content, and the content.

>>> stored = wrap("a", b"tokens")
>>> bytes(unwrap("a", stored)), unwrap("b", stored), unwrap("a", stored[:-1])
(b'tokens', None, None)
"""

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
