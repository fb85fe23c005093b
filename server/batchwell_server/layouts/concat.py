"""`concat`: documents end to end, cut into rows."""

import numpy as np

from batchwell_server.core.arrays import round_up, starts_of
from batchwell_server.core.examples import Examples
from batchwell_server.layouts.layout import Rows


def concat(examples: Examples, max_length: int, alignment: int = 1, *, is_shifted: bool = False) -> Rows:
    """A document that crosses the end of a row becomes an example in each row. The last row may be short."""
    lengths = examples.tokens.lengths
    slots = round_up(lengths, alignment)
    starts, total = starts_of(slots), slots.sum()
    row_starts = np.arange(0, total, max_length)
    # A last row of one token would have no label, so it takes one from the row before. With shifted
    # labels there is no need: that token is the last label of the row before.
    if total % max_length == 1 and len(row_starts) > 1 and not is_shifted:
        row_starts[-1] -= 1
    cuts = np.sort(np.append(starts, row_starts))
    cuts = cuts[np.diff(cuts, append=total) > 0]
    documents = np.searchsorted(starts, cuts, side="right") - 1
    whole = examples.take(documents)
    skipped = cuts - starts[documents]
    pieces = whole.tokens.narrow(
        skipped, np.minimum(np.diff(cuts, append=total), lengths[documents] - skipped)
    )
    return Rows(whole.with_parts(pieces), np.diff(np.searchsorted(cuts, row_starts), append=len(cuts)))
