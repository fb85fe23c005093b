"""A window's counters, and the records that they count."""

from collections import Counter
from collections.abc import Mapping

import numpy as np

from batchwell_server.core.arrays import Array, Ints
from batchwell_server.core.examples import OUTPUT, Examples

# A file has fewer than 2**43 bytes, and a source fewer than 2**20 files.
_RECORD_BITS = 43


def origin_number(file: int, record: int) -> int:
    """Pack a record's file index and its number in that file into one integer."""
    return file << _RECORD_BITS | record


def split_origin(number: int) -> tuple[int, int]:
    """
    >>> split_origin(origin_number(2, 120))
    (2, 120)
    """
    return divmod(number, 1 << _RECORD_BITS)


def origins_of(examples: Examples) -> Ints:
    assert examples.files is not None
    return examples.files << _RECORD_BITS | examples.records


def identities_of(examples: Examples) -> Ints:
    """A number per example that is the same for all pieces of one record.

    Unlike origins, these numbers differ between the records that a transform made from one input record.
    """
    if OUTPUT not in examples.values:
        return origins_of(examples)
    # An origin has no free bits, so this is a hash. It is only used to count records, and affects no batch.
    identities: Ints = origins_of(examples) ^ examples.values[OUTPUT] * np.int64(0x5851F42D4C957F2D)
    return identities


class Counts(Counter[str]):
    """The keys are those of `Step.counters`."""

    def __init__(self, counts: Mapping[str, int], origins: Mapping[str, Ints] | None = None) -> None:
        super().__init__(counts)
        # For each key, the `origin_number`s of the counted records: all of them for a note, and at least the
        # first for any other key.
        self.origins = dict(origins or {})

    def add(self, key: str, examples: Examples, which: Array, amount: int | None = None) -> None:
        """Count the examples that `which` selects, by index or mask: one each, or `amount` in total."""
        origins = origins_of(examples)[which]
        self[key] += len(origins) if amount is None else amount
        if len(origins):
            self.origins[key] = np.append(self.origins.get(key, origins[:0]), origins)

    def firsts(self) -> dict[str, int]:
        return {key: int(origins.min()) for key, origins in self.origins.items() if self[key]}
