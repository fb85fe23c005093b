"""Deal the steps' rows to the ranks."""

import numpy as np

from batchwell_server.core.arrays import Ints

FILLER = -1


def deal_steps(costs: Ints, step_rows: int, world_size: int) -> tuple[Ints, Ints]:
    """Each rank's rows of consecutive steps, as indices into `costs`, and how many a rank gets in each step.

    Rows go out dearest first, forth and back along the ranks, so that no rank waits long for another.
    A rank's rows keep their order. The last step may be short, and then its filler comes last.

    >>> rows, batch_rows = deal_steps(np.array([5, 9, 1, 8, 2]), step_rows=4, world_size=2)
    >>> rows.tolist(), batch_rows.tolist()
    ([[1, 2, 4], [0, 3, -1]], [2, 1])
    """
    steps, rounds = -(-len(costs) // step_rows), step_rows // world_size
    filled = np.full(steps * step_rows, -1)
    filled[: len(costs)] = costs
    starts = np.arange(steps) * step_rows
    dearest_first = np.argsort(-filled.reshape(steps, step_rows), axis=1, kind="stable") + starts[:, None]
    hands = dearest_first.reshape(steps, rounds, world_size)
    hands[:, 1::2] = hands[:, 1::2, ::-1]
    batch_rows = -(-np.minimum(len(costs) - starts, step_rows) // world_size)
    dealt = np.sort(hands.transpose(2, 0, 1), axis=2).reshape(world_size, steps * rounds)[
        :, : batch_rows.sum()
    ]
    return np.where(dealt < len(costs), dealt, FILLER), batch_rows
