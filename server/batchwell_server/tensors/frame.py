"""The rows that a task turns into tensors."""

from dataclasses import dataclass, field, replace

import numpy as np

from batchwell_server.core.arrays import Bools, Ints, sum_each
from batchwell_server.core.examples import Examples
from batchwell_server.core.tokens import Tokens
from batchwell_server.tensors.grid import Grid, Padding


@dataclass(frozen=True, kw_only=True)
class Frame:
    """One rank's rows for the batches of a packet.

    A filler row holds one example. Each of its parts is a single pad token, with 0 in all other columns.
    """

    examples: Examples
    batch_rows: Ints
    padding: Padding
    # Whether each row is filler.
    filler: Bools = field(default_factory=lambda: np.zeros(0, bool))
    # How many examples each row holds. None unless rows are packed.
    row_examples: Ints | None = None
    isolate: bool = True

    @property
    def packed(self) -> bool:
        """Whether several examples may share a row of the tensors."""
        return self.row_examples is not None or self.padding.flat

    def grid(self, part: int = 0, **padding: bool) -> Grid:
        """Lay out one part of the examples with its padding. Keywords override fields of `Padding`."""
        tokens, segments = self.examples.parts[part], self.row_examples
        if segments is not None and not self.isolate:
            rows = Tokens.of(sum_each(tokens.lengths, segments), **tokens.compact().columns)
            tokens, segments = rows, None
        return Grid(tokens, self.batch_rows, replace(self.padding, **padding), segments)
