"""Hashes of content, for cache keys and fingerprints."""

import hashlib

import msgspec


def digest(*values: object) -> str:
    """A collision-resistant hash of JSON-like values and dataclasses. The order of keys doesn't matter."""
    return hashlib.sha256(msgspec.json.encode(values, order="sorted")).hexdigest()[:32]
