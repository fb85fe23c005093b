"""How a place that keeps values is doing."""

from typing import NamedTuple


class Health(NamedTuple):
    readable: bool
    writable: bool
    # How many failed their checksum, since the replica started.
    damaged_values: int
