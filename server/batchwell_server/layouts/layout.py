"""What a layout is: how a window's examples become rows, and how its rows line up with steps."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from batchwell_server.core.arrays import Array, Ints, indices_of, starts_of
from batchwell_server.core.examples import Examples


@dataclass(frozen=True)
class Rows:
    # In the order of the rows.
    examples: Examples
    # How many examples each row holds.
    sizes: Ints

    @cached_property
    def starts(self) -> Ints:
        return starts_of(self.sizes)

    def take(self, which: Array) -> "Rows":
        """The rows at these indices, or where this mask is True."""
        sizes = self.sizes[which]
        return Rows(self.examples.take(indices_of(self.starts[which], sizes)), sizes)

    def compact(self) -> "Rows":
        """A copy of these rows, which doesn't keep the tokens of other rows in memory."""
        return Rows(self.examples.with_parts(*(part.copy() for part in self.examples.parts)), self.sizes)


def one_per_row(examples: Examples, max_length: int) -> Rows:
    return Rows(examples, np.ones(len(examples), np.int64))


@dataclass(frozen=True, kw_only=True)
class Layout:
    # Makes rows from the shuffled examples and `max_length`. A packed layout also takes `alignment`.
    rows: Callable[..., Rows] = one_per_row
    # Whether a row may hold several examples, which are then kept apart. It is always `max_length` wide.
    packed: bool = False
    # Whether an example may continue from one row into the next.
    cuts: bool = False
    # Whether its rows have their labels shifted already, so that a row's first token has a label too.
    shifted: bool = False
    # For a layout that chooses which rows share a step. It returns the order of the rows, and takes their
    # lengths, the rows that the open step still needs, the rows per step, and a key (None for no shuffle).
    arrange: Callable[[Ints, int, int, int | None], Ints] | None = None
