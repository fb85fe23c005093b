"""Names for content, as cache keys and fingerprints use them."""

import hashlib

import msgspec


def digest(*values: object) -> str:
    """A collision-resistant name for JSON-like values and dataclasses. The order of keys doesn't count."""
    return hashlib.sha256(msgspec.json.encode(values, order="sorted")).hexdigest()[:32]
