"""Leave out the rows that repeat a text of their step, where the windows could not keep them apart."""

from collections.abc import Sequence

import numpy as np

from batchwell.v1.run_pb2 import Step
from batchwell_server.core.arrays import Array, Bools, Ints
from batchwell_server.windows.index import WindowIndex
from batchwell_server.windows.repeats import find_repeats

REPEATED = "dropped.repeated_text"


def repeated_rows(
    windows: Sequence[WindowIndex], row_windows: Ints, rows: Ints, step_rows: int
) -> Bools | None:
    """Which rows of consecutive steps repeat a text of their step. None if no row does."""
    if not windows or (first := windows[0].texts) is None:
        return None
    texts = np.zeros((len(rows), first.shape[1]), first.dtype)
    for number, window in enumerate(windows):
        assert window.texts is not None
        texts[row_windows == number] = window.texts[rows[row_windows == number]]
    repeated = find_repeats(texts, np.arange(len(rows)) // step_rows)
    return repeated if repeated.any() else None


def count_repeated(steps: Sequence[Step], totals: Array, repeated: Bools, step_rows: int) -> None:
    """Subtract the repeated rows from their steps' totals, and count them as dropped."""
    for row in np.flatnonzero(repeated).tolist():
        step, lost = steps[row // step_rows], totals[row]
        step.tokens -= int(lost["tokens"])
        step.loss_tokens -= int(lost["loss_tokens"])
        step.records -= int(lost["records"])
        step.counters[REPEATED] += int(lost["records"])
