"""The interface between a store and the folder or bucket that holds its entries."""

import hashlib
from typing import Protocol


class Backend(Protocol):
    """The methods run on several threads at once. Any of them may raise, or never return."""

    # How many calls to make at once, for reading and again for writing.
    threads: int
    # How many entries to hand to a thread together. Handing over costs more than reading a small file.
    batch_size: int

    def read(self, key: str) -> bytes | None:
        """Return the entry and mark it as recently used, or return None if there is no such entry."""

    def write(self, key: str, data: bytes) -> None:
        """Write the entry atomically: a reader sees all of it or none of it."""

    def touch(self, key: str) -> bool:
        """Whether the entry is there. Marks it as recently used."""

    def may_have_group(self, group: str) -> bool:
        """False only if no entry's key is in this group."""

    def explain(self, error: Exception) -> str:
        """Describe the error's cause and its remedy, without revealing any secret."""

    def finish(self) -> None:
        """Wait for any work in the background."""


def group_of(key: str) -> str:
    """
    >>> group_of("chunk:5f2c:17")
    'chunk:5f2c'
    """
    return key.rpartition(":")[0]


def file_name(key: str) -> str:
    return hashlib.sha256(key.encode()).hexdigest()[:32]
