"""Inside a window: cut to length, add noise, shuffle, lay out in rows, shuffle the rows."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import xxhash

from batchwell_server.core.arrays import Array, Ints, sum_each
from batchwell_server.core.counts import Counts, identities_of
from batchwell_server.core.examples import Examples
from batchwell_server.core.randomness import derive, permutation
from batchwell_server.core.tokens import id_type
from batchwell_server.layouts.layout import Layout, Rows
from batchwell_server.orders.order import Order, WindowId
from batchwell_server.orders.strata import interleave
from batchwell_server.tasks.task import Task
from batchwell_server.windows.content import Content
from batchwell_server.windows.index import ROW_TOTALS, WindowFacts, WindowIndex
from batchwell_server.windows.payload import schema_of
from batchwell_server.windows.tokenized import NO_EXAMPLES
from batchwell_server.windows.weights import add_row_weights, spread_weights


@dataclass(frozen=True, kw_only=True, eq=False)
class Window:
    index: WindowIndex
    # The payload.
    rows: Rows
    # The lengths of the examples that went into the layout.
    example_lengths: Ints
    # As `Counts.origins`.
    counted: Mapping[str, Ints]


def build_window(content: Content, task: Task[Any], layout: Layout, order: Order, at: WindowId) -> Window:
    read, counts, key = content.examples, Counts(content.counts, content.counted), order.key(at)
    examples = _prepare(read, task, layout, key, counts) if len(read) else read
    rows = _lay_out(examples, task, layout, key)
    totals = _row_totals(rows, task, layout)
    if layout.cuts and not totals["loss_tokens"].all():
        rows = _without_unlabelled(rows, totals, counts)
        totals = _row_totals(rows, task, layout)
    counts["tokens"] = int(totals["tokens"].sum())
    facts = WindowFacts(
        at=at,
        following=order.after(at, content.reached),
        key=key if task.spec.shuffle else None,
        digest=_digest(read, examples, task),
        counts=dict(+counts),
        firsts=counts.firsts(),
        schema=schema_of(rows.examples),
        payload_bytes=rows.examples.nbytes,
    )
    index = WindowIndex(facts, totals, layout)
    return Window(index=index, rows=rows, example_lengths=_lengths(examples), counted=counts.origins)


def _digest(read: Examples, kept: Examples, task: Task[Any]) -> int:
    """Not of the labels themselves, so that a release can correct one and still resume."""
    hasher = xxhash.xxh3_64(kept.records.astype("<i8").data)
    for part in read.parts if len(read) else ():
        hasher.update(part.lengths.astype("<i8").data)
        hasher.update(part.flat("ids").astype(id_type(task.vocabulary.size), copy=False).data)
    return hasher.intdigest() or 1


def _prepare(examples: Examples, task: Task[Any], layout: Layout, key: int, counts: Counts) -> Examples:
    encoded = examples
    # A layout that cuts does the splitting itself, at the ends of its rows.
    if not (layout.cuts and task.overlong == "split"):
        examples = task.fit(examples, counts)
    fitting = len(_first_of_each_record(examples))
    if fitting < len(encoded):
        counts.add("dropped.overlong", encoded, ~np.isin(identities_of(encoded), identities_of(examples)))
    if not fitting:
        return examples

    examples = spread_weights(task.add_noise(examples, derive(key, "noise")), task)
    usable = examples.tokens.lengths > 0
    if not task.generate:
        usable &= task.count_labels(examples) > 0
    kept = examples.take(usable)
    _count_losses(kept, examples.take(~usable), "empty" if task.generate else "no_label", counts)
    return kept


def _lay_out(examples: Examples, task: Task[Any], layout: Layout, key: int) -> Rows:
    if not len(examples):
        return Rows(NO_EXAMPLES, np.zeros(0, np.int64))
    if not task.spec.shuffle:
        return layout.rows(examples, task.spec.max_length)
    shuffled = examples.take(permutation(derive(key, "examples"), len(examples)))
    rows = layout.rows(shuffled, task.spec.max_length)
    if layout.packed:
        rows = rows.take(permutation(derive(key, "rows"), len(rows.sizes)))
    assert rows.examples.files is not None
    files = rows.examples.files[rows.starts]
    if task.spec.is_legacy or (files == files[0]).all():
        return rows
    # So each step has the window's shares of the files, and not only on average.
    return rows.take(interleave(derive(key, "files"), files))


def _without_unlabelled(rows: Rows, totals: Array, counts: Counts) -> Rows:
    """A cut can leave a row with nothing but a prompt, whose mean loss would be NaN."""
    labelled = totals["loss_tokens"] > 0
    kept = rows.take(labelled)
    _count_losses(kept.examples, rows.take(~labelled).examples, "no_label", counts)
    return kept


def _count_losses(kept: Examples, lost: Examples, reason: str, counts: Counts) -> None:
    """A lost example is a cut where another piece of its record is kept, and else a dropped record."""
    if len(lost):
        pieces = np.isin(identities_of(lost), identities_of(kept))
        counts.add("cut.tokens", lost, pieces, int(_lengths(lost)[pieces].sum()))
        counts.add(f"dropped.{reason}", lost, ~pieces, len(_first_of_each_record(lost.take(~pieces))))


def _row_totals(rows: Rows, task: Task[Any], layout: Layout) -> Array:
    totals = np.zeros(len(rows.sizes), ROW_TOTALS)
    examples = rows.examples
    if not len(examples):
        return totals
    leading = np.full(len(examples), task.spec.isolate)
    leading[rows.starts] = True
    leading &= not layout.shifted
    first = np.zeros(len(examples), bool)
    first[_first_of_each_record(examples)] = True
    totals["cost"] = sum_each(np.sum(task.slot_lengths(examples), axis=0), rows.sizes)
    squares = sum_each(np.sum([part.lengths**2 for part in examples.parts], axis=0), rows.sizes)
    totals["attention"] = squares if task.spec.isolate else totals["cost"] ** 2
    totals["tokens"] = sum_each(_lengths(examples), rows.sizes)
    totals["records"] = sum_each(first, rows.sizes)
    if not task.generate:
        totals["loss_tokens"] = sum_each(task.count_labels(examples, leading), rows.sizes)
        add_row_weights(totals, rows, task, leading)
    return totals


def _lengths(examples: Examples) -> Ints:
    return sum((part.lengths for part in examples.parts), np.zeros(len(examples), np.int64))


def _first_of_each_record(examples: Examples) -> Ints:
    return np.unique(identities_of(examples), return_index=True)[1]
