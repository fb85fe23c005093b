"""Rows for `keys="megatron"`, in which a token's label is the token after it.

Under `concat` the labels are shifted before the cut. So the last label of a row is the first token of the
next, and no token loses its label to a cut.
"""

from collections.abc import Callable

import numpy as np

from batchwell_server.core.arrays import Bools
from batchwell_server.core.examples import Examples
from batchwell_server.core.tokens import Tokens
from batchwell_server.layouts.layout import Rows


def shifted_rows(
    examples: Examples,
    max_length: int,
    *,
    rows_of: Callable[[Examples, int], Rows],
    cuts: bool,
    isolate: bool,
) -> Rows:
    if cuts:
        is_last = np.arange(len(examples)) == len(examples) - 1
        return rows_of(examples.with_parts(shift(examples.tokens, is_last, isolate)), max_length)
    rows = rows_of(examples, max_length)
    is_last = np.zeros(len(rows.examples), bool)
    is_last[rows.sizes.cumsum() - 1] = True
    return Rows(rows.examples.with_parts(shift(rows.examples.tokens, is_last, isolate)), rows.sizes)


def shift(tokens: Tokens, is_last: Bools, isolate: bool) -> Tokens:
    """Move every column but the ids one token to the left. `is_last` marks sequences with no successor.

    With `isolate`, the last token of a sequence has the next one's first as its target, but is not trained.

    >>> tokens = Tokens.of([3, 2], ids=np.array([11, 12, 13, 21, 22]))
    >>> shifted = shift(tokens, np.array([False, True]), isolate=True)
    >>> shifted.tolist("targets"), shifted.tolist("trained")
    ([[12, 13, 21], [22, 0]], [[True, True, False], [True, False]])
    """
    ends = tokens.lengths.cumsum() - 1
    columns = {}
    for name in dict.fromkeys(["targets", "trained", *tokens.columns]):
        if name != "ids":
            columns[name] = np.roll(tokens.flat(name), -1)
            columns[name][ends if isolate and name != "targets" else ends[is_last]] = 0
    return tokens.with_columns(**columns)
