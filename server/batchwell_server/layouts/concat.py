"""`concat`: documents end to end, cut into rows."""

import numpy as np

from batchwell_server.core.arrays import starts_of
from batchwell_server.core.examples import Examples
from batchwell_server.layouts.layout import Rows


def concat(examples: Examples, max_length: int) -> Rows:
    """A document that crosses the end of a row becomes an example in each row. The last row may be short."""
    lengths = examples.tokens.lengths
    starts, total = starts_of(lengths), lengths.sum()
    row_starts = np.arange(0, total, max_length)
    # A last row of one token would have no label, so it takes one from the row before.
    row_starts[-1] -= total % max_length == 1 and len(row_starts) > 1
    cuts = np.sort(np.append(starts, row_starts))
    cuts = cuts[np.diff(cuts, append=total) > 0]
    documents = np.searchsorted(starts, cuts, side="right") - 1
    whole = examples.take(documents)
    pieces = whole.tokens.narrow(cuts - starts[documents], np.diff(cuts, append=total))
    return Rows(whole.with_parts(pieces), np.diff(np.searchsorted(cuts, row_starts), append=len(cuts)))
