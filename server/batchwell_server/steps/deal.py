"""Deal a step's rows to the ranks."""

import numpy as np

from batchwell_server.core.arrays import Ints

FILLER = -1


def deal(costs: Ints, world_size: int) -> Ints:
    """From the `[steps, rows]` costs, each rank's rows of each step as `[ranks, steps, rows a rank]` indices.

    Rows go out dearest first, forth and back along the ranks, so that no rank waits long for another.
    A rank's rows keep their order, and filler comes last.

    >>> deal(np.array([[5, 9, 1, 8, 2]]), world_size=2).tolist()
    [[[1, 2, 4]], [[0, 3, -1]]]
    """
    steps, rows = costs.shape
    rounds = -(-rows // world_size)
    dealt = np.full((steps, rounds * world_size), rows)
    dealt[:, :rows] = np.argsort(-costs, axis=1, kind="stable")
    hands = dealt.reshape(steps, rounds, world_size)
    hands[:, 1::2] = hands[:, 1::2, ::-1]
    ranked = np.sort(hands.transpose(2, 0, 1), axis=2)
    return np.where(ranked == rows, FILLER, ranked)
