"""The loss weights of a window's examples and rows."""

from typing import Any

import numpy as np

from batchwell_server.core.arrays import Array, Bools, starts_of, sum_each
from batchwell_server.core.examples import LOSS_WEIGHT, Examples
from batchwell_server.layouts.layout import Rows
from batchwell_server.tasks.task import Task


def spread_weights(examples: Examples, task: Task[Any]) -> Examples:
    """Multiply each token's weight by its record's weight. Token weights follow every later cut and shift."""
    if LOSS_WEIGHT not in examples.values:
        return examples
    parts = list(examples.parts)
    tokens = parts[task.labelled_part]
    weights = tokens.flat("weights") * examples.values[LOSS_WEIGHT].repeat(tokens.lengths)
    parts[task.labelled_part] = tokens.with_columns(weights=weights)
    return examples.with_parts(*parts)


def add_row_weights(totals: Array, rows: Rows, task: Task[Any], leading: Bools) -> None:
    """Fill in "weighted" and "loss_weight" in `totals`. `Task.count_labels` explains `leading`."""
    tokens = rows.examples.parts[task.labelled_part]
    if "weights" not in tokens.columns:
        return
    counted = tokens.flat("trained").copy()
    counted[starts_of(tokens.lengths)[leading & task.shifts]] = False
    weights, row_lengths = tokens.flat("weights"), sum_each(tokens.lengths, rows.sizes)
    totals["weighted"] = sum_each(counted & (weights != 1), row_lengths) > 0
    sums = np.add.reduceat(weights * counted, starts_of(row_lengths), dtype=np.float64)
    totals["loss_weight"] = sums * totals["weighted"]
