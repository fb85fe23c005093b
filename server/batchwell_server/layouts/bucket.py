"""`bucket`: rows of similar length share a step."""

import numpy as np

from batchwell_server.core.arrays import Ints
from batchwell_server.core.randomness import permutation


def arrange_by_length(lengths: Ints, lead: int, step_rows: int, key: int | None) -> Ints:
    """Return an order of the rows in which each whole step has rows of similar length.

    The first `lead` rows finish the open step, and the rows that fill no step go last. Buckets must line up
    with steps: a bucket that straddled two would put its rows beside those of a random other length.

    >>> arrange_by_length(np.array([5, 9, 1, 8, 2, 7]), lead=1, step_rows=2, key=None)
    array([0, 2, 4, 3, 1, 5])
    """
    order = np.arange(len(lengths))
    steps = max(len(lengths) - lead, 0) // step_rows
    if steps:
        whole = slice(lead, lead + steps * step_rows)
        buckets = (lead + np.argsort(lengths[whole], kind="stable")).reshape(steps, step_rows)
        order[whole] = (buckets if key is None else buckets[permutation(key, steps)]).ravel()
    return order
