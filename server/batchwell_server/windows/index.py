"""A window's index has all that is needed to plan steps. It has no tokens, so it is cheap to pass around."""

from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property

import msgspec
import numpy as np

from batchwell_server.core.arrays import Array, Ints
from batchwell_server.core.randomness import derive
from batchwell_server.layouts.layout import Layout
from batchwell_server.orders.order import WindowId
from batchwell_server.windows.payload import Schema
from batchwell_server.windows.repeats import arrange_apart

# The totals of one row. `cost` is the number of slots that the row takes in a batch, and `attention` is the
# sum of the squared lengths of its segments. `records` counts the records whose first example is in this row.
# `weighted` is 1 if any label has a loss weight other than 1. Only then does `loss_weight` hold the sum of
# the labels' weights.
ROW_TOTALS = np.dtype(
    [(name, np.int64) for name in ("cost", "attention", "tokens", "loss_tokens", "records", "examples")]
    + [("weighted", np.int64), ("loss_weight", np.float64), ("image_tokens", np.int64)]
)

_KEPT_ARRANGEMENTS = 4


class WindowFacts(msgspec.Struct, frozen=True, kw_only=True, array_like=True):
    """The part of an index that describes the window as a whole."""

    at: WindowId
    following: WindowId
    # The result of `Order.share_of_rest` for this window.
    share_of_rest: float
    # The window's random key, or None if the spec doesn't shuffle.
    key: int | None
    # A hash of the ids as they were read, and of which records were kept. It is never 0. It reveals an edit
    # that left a file's size unchanged.
    digest: int
    # The counters, with the same keys as `Step.counters`.
    counts: dict[str, int]
    # By counter: the `origin_number` of the first record that it counts.
    firsts: dict[str, int] = {}
    # The column types of the rows, and the memory that the rows take.
    schema: Schema
    payload_bytes: int


@dataclass(frozen=True, eq=False)
class WindowIndex:
    facts: WindowFacts
    totals: Array
    layout: Layout
    # Only for a task that allows no repeated text in a step: the hashes of each row's texts. See
    # `repeats.py`.
    texts: Array | None = None
    _arrangements: dict[tuple[int, int], Ints] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.totals)

    @cached_property
    def mean_cost(self) -> float:
        return float(self.totals["cost"].mean()) if len(self) else 1

    @cached_property
    def most_tokens(self) -> int:
        """The largest number of tokens in any row, but at least 1."""
        return int(self.totals["tokens"].max(initial=1))

    @property
    def nbytes(self) -> int:
        texts = 0 if self.texts is None else self.texts.nbytes
        return self.totals.nbytes + texts + 8 * len(self) + 2 * len(self.facts.at.offsets) + 2048

    def row_order(self, lead: int, step_rows: int) -> Ints:
        """Return the order in which steps take the rows.

        `lead` is the number of rows that the open step still needs when this window begins.
        """
        if self.layout.arrange is None and self.texts is None:
            lead = step_rows = 0
        if (lead, step_rows) not in self._arrangements:
            if len(self._arrangements) >= _KEPT_ARRANGEMENTS:
                self._arrangements.clear()
            self._arrangements[lead, step_rows] = self._arrange(lead, step_rows)
        return self._arrangements[lead, step_rows]

    def _arrange(self, lead: int, step_rows: int) -> Ints:
        if self.texts is not None:
            return arrange_apart(self.texts, lead, step_rows)
        if self.layout.arrange is None:
            return np.arange(len(self))
        key = None if self.facts.key is None else derive(self.facts.key, "steps")
        return self.layout.arrange(self.totals["cost"], lead, step_rows, key)


_decoder = msgspec.msgpack.Decoder(tuple[WindowFacts, int, dict[str, tuple[str, memoryview]]])


def dump_index(index: WindowIndex) -> bytes:
    columns = {}
    for name in ROW_TOTALS.names or ():
        narrow = index.totals[name].astype(np.min_scalar_type(int(index.totals[name].max(initial=0))))
        if (narrow != index.totals[name]).any():  # It holds fractions.
            narrow = index.totals[name]
        columns[name] = narrow.dtype.str, narrow.tobytes()
    if not index.totals["image_tokens"].any():
        del columns["image_tokens"]
    if index.texts is not None:
        columns["texts"] = index.texts.dtype.str, index.texts.tobytes()
    return msgspec.msgpack.encode((index.facts, len(index), columns))


def load_index(data: bytes | memoryview, layout: Layout) -> WindowIndex:
    facts, rows, columns = _decoder.decode(data)
    totals, texts = np.zeros(rows, ROW_TOTALS), None
    if stored := columns.pop("texts", None):
        texts = np.frombuffer(stored[1], stored[0]).reshape(rows, -1)
    for name, (dtype, values) in columns.items():
        totals[name] = np.frombuffer(values, dtype)
    return WindowIndex(facts, totals, layout, texts)


def count_dropped_step(totals: Array) -> Counter[str]:
    """The counters for the rows of a last step that is left out."""
    records, tokens = int(totals["records"].sum()), int(totals["tokens"].sum())
    return Counter({"dropped.last_step": records, "cut.last_step_tokens": tokens})
