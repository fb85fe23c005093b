"""Distribute each step's rows to the ranks, so that all get about the same work."""

import numpy as np

from batchwell_server.core.arrays import Array, Ints
from batchwell_server.core.spec import Spec
from batchwell_server.steps.images import work_with_images

FILLER = -1


def deal_steps(totals: Array, spec: Spec, world_size: int) -> tuple[Ints, Ints]:
    """Each rank's rows of consecutive steps, as indices into `totals`, and how many it gets in each step.

    A step's rows are handed out in rounds of one per rank, the most expensive first. A rank's rows keep their
    order. The last step may be short, and then its filler comes last.
    """
    count, rounds, step_rows = len(totals), spec.batch_size, spec.batch_size * world_size
    starts = np.arange(0, count, step_rows)
    batch_rows = -(-np.minimum(count - starts, step_rows) // world_size)
    if world_size == 1:
        return np.arange(count)[None], batch_rows
    costs = np.full(len(starts) * step_rows, -1)
    costs[:count] = totals["cost" if spec.is_legacy else "attention"]
    if spec.processor:
        costs[:count] = work_with_images(totals, spec.max_length)
    costliest_first = np.argsort(-costs.reshape(-1, step_rows), axis=1, kind="stable") + starts[:, None]
    by_round = costliest_first.reshape(-1, rounds, world_size)
    by_round = _snake_order(by_round) if spec.is_legacy else _to_least_loaded(by_round, costs)
    dealt = np.sort(by_round.transpose(2, 0, 1), axis=2).reshape(world_size, -1)[:, : batch_rows.sum()]
    return np.where(dealt < count, dealt, FILLER), batch_rows


def _snake_order(by_round: Ints) -> Ints:
    """Reverse every second round. `by_round` is `[steps, rounds, ranks]`.

    >>> _snake_order(np.array([[[0, 1], [2, 3], [4, 5]]])).tolist()
    [[[0, 1], [3, 2], [4, 5]]]
    """
    by_round[:, 1::2] = by_round[:, 1::2, ::-1]
    return by_round


def _to_least_loaded(by_round: Ints, costs: Ints) -> Ints:
    """In each round, the rank with the least work so far gets the most expensive row.

    >>> _to_least_loaded(np.array([[[0, 1], [2, 3], [4, 5]]]), np.array([90, 9, 8, 7, 6, 5])).tolist()
    [[[0, 1], [3, 2], [5, 4]]]
    """
    steps, rounds, ranks = by_round.shape
    loads, each_step = np.zeros((steps, ranks), np.int64), np.arange(steps)[:, None]
    for number in range(rounds):
        by_round[each_step, number, np.argsort(loads, axis=1, kind="stable")] = by_round[:, number].copy()
        loads += costs[by_round[:, number]]
    return by_round
