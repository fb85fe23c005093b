"""`concat`: documents end to end, cut into rows."""

import numpy as np

from batchwell_server.core.arrays import starts_of
from batchwell_server.core.examples import Examples
from batchwell_server.layouts.layout import Rows


def concat(examples: Examples, max_length: int) -> Rows:
    """A document that crosses the end of a row becomes an example in each row. The last row may be short."""
    lengths = examples.tokens.lengths
    starts, total = starts_of(lengths), lengths.sum()
    cuts = np.union1d(starts, np.arange(0, total, max_length))
    documents = np.searchsorted(starts, cuts, side="right") - 1
    whole = examples.take(documents)
    pieces = whole.tokens.narrow(cuts - starts[documents], np.diff(cuts, append=total))
    return Rows(whole.with_parts(pieces), np.bincount(cuts // max_length))
