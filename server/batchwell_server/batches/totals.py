"""Computes the totals of an epoch's batches in one layout, from the lengths of the rows alone."""

from collections import Counter
from typing import Any

import numpy as np

from batchwell.v1.service_pb2 import LayoutTotals
from batchwell_server.batches.packet import padding_for, row_needs
from batchwell_server.core.arrays import Array
from batchwell_server.layouts.layout import Layout
from batchwell_server.steps.deal import FILLER, deal_steps
from batchwell_server.steps.repeats import REPEATED
from batchwell_server.tasks.task import Task
from batchwell_server.windows.index import ROW_TOTALS, count_dropped_step
from batchwell_server.windows.repeats import find_repeats
from batchwell_server.windows.window import Window


class EpochTotals:
    """Takes the windows source by source, and groups their rows into steps as a stream would."""

    def __init__(self, task: Task[Any], layout: Layout, world_size: int) -> None:
        self.layout = layout
        self.message = LayoutTotals()
        self.loss_tokens = 0
        self.counts: Counter[str] = Counter()
        # The index of the row that steps take last from the latest window.
        self.last_row = 0
        self._task = task
        self._world_size = world_size
        self._step_rows = task.spec.batch_size * world_size
        self._padding = padding_for(task, layout)
        # The rows of the open step: their totals, and the width that each of their parts needs.
        self._totals = np.zeros(0, ROW_TOTALS)
        self._widths = np.zeros((0, 0), np.int64)
        self._texts: Array | None = None

    def add(self, window: Window) -> None:
        if not len(window.index):
            return
        order = window.index.row_order(-len(self._totals) % self._step_rows, self._step_rows)
        self.last_row = int(order[-1])
        parts = row_needs(window.rows, self._task)
        widths = np.stack(parts, axis=1)
        widths = np.concatenate([self._widths.reshape(-1, len(parts)), widths[order]])
        totals = np.concatenate([self._totals, window.index.totals[order]])
        whole = len(totals) - len(totals) % self._step_rows
        if (texts := window.index.texts) is not None:
            self._texts = texts[order] if self._texts is None else np.concatenate([self._texts, texts[order]])
        self._count(totals[:whole], widths[:whole])
        self._totals, self._widths = totals[whole:], widths[whole:]
        self._texts = None if self._texts is None else self._texts[whole:]

    def end_source(self) -> None:
        if self._task.spec.last_step == "drop" and not self._task.spec.repeat:
            self.counts += count_dropped_step(self._totals)
        else:
            self._count(self._totals, self._widths)
        self._totals, self._widths, self._texts = self._totals[:0], self._widths[:0], None

    def _count(self, totals: Array, widths: Array) -> None:
        if not len(totals):
            return
        dealt, batch_rows = deal_steps(totals, self._task.spec, self._world_size)
        self.message.steps += len(batch_rows)
        self.message.slots += self._padding.slots(
            np.where(dealt == FILLER, self._padding.alignment, widths.T[:, dealt]), batch_rows
        )
        if self._texts is not None:
            repeated = find_repeats(self._texts[: len(totals)], np.arange(len(totals)) // self._step_rows)
            self.counts += Counter({REPEATED: int(totals["records"][repeated].sum())})
            totals = totals[~repeated]
        self.message.tokens += int(totals["tokens"].sum())
        self.loss_tokens += int(totals["loss_tokens"].sum())
        self.counts["delivered"] += int(totals["records"].sum())
