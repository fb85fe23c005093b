"""The health of Redis or of the store."""

from typing import NamedTuple


class Health(NamedTuple):
    readable: bool
    writable: bool
    # How many values have failed their checksum since the replica started.
    damaged_values: int
