"""Builds a window: cuts its examples to length, adds noise, shuffles, lays out rows and shuffles those."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import xxhash
from msgspec.structs import asdict

from batchwell_server.core.arrays import Array, Ints, sum_each
from batchwell_server.core.counts import Counts, identities_of, origins_of
from batchwell_server.core.examples import Examples
from batchwell_server.core.images import IMAGE_COUNT, IMAGE_TOKENS
from batchwell_server.core.randomness import derive, permutation
from batchwell_server.core.spec import MAX_LENGTH, check_choice, check_range
from batchwell_server.core.tokens import id_type
from batchwell_server.layouts import LAYOUTS, adapted
from batchwell_server.layouts.layout import Layout, Rows
from batchwell_server.orders.order import Order, WindowId
from batchwell_server.orders.strata import interleave
from batchwell_server.tasks.images import drop_cut_images
from batchwell_server.tasks.task import Task
from batchwell_server.windows.content import Content
from batchwell_server.windows.index import ROW_TOTALS, WindowFacts, WindowIndex
from batchwell_server.windows.leftover import (
    FIRST,
    OFFSET,
    PIECE,
    SKIP,
    WHOLE,
    Given,
    Rest,
    data_changed,
    digest_as_read,
    leftover,
    load_given,
    only_rest,
    with_offsets,
)
from batchwell_server.windows.payload import schema_of
from batchwell_server.windows.sample import sampled_origins
from batchwell_server.windows.tokenized import NO_EXAMPLES
from batchwell_server.windows.weights import add_row_weights, spread_weights


@dataclass(frozen=True, kw_only=True, eq=False)
class Window:
    index: WindowIndex
    # The rows with their tokens. Other modules call these the payload.
    rows: Rows
    # The lengths of the examples that went into the layout.
    example_lengths: Ints
    # The records behind each counter, in the same form as `Counts.origins`.
    counted: Mapping[str, Ints]


def build_window(content: Content, task: Task[Any], layout: Layout, order: Order, at: WindowId) -> Window:
    following, left = order.after(at, content.reached), content.examples
    if at.given:
        left = without_given(content, load_given(at.given), task, order, at, following)
        left = replace(left, values={name: left.values[name] for name in content.examples.values})
    return _Builder(content, order, at, following).build(left, task, layout, order.sample(at))[0]


def without_given(
    content: Content,
    given: Sequence[Given | Rest],
    task: Task[Any],
    order: Order,
    at: WindowId,
    following: WindowId,
) -> Examples:
    """Return the examples of a window that have not been delivered yet.

    `values[FIRST]` and `values[SKIP]` say which example of `content` each comes from, and at which of its
    tokens it starts.
    """
    count = len(content.examples)
    left = content.examples.with_values(**{FIRST: np.arange(count), SKIP: np.zeros(count, np.int64)})
    for one in given:
        if isinstance(one, Given):
            left = _without_rows(left, one, _Builder(content, order, at, following), task)
        elif one.digest in (0, digest_as_read(left)):
            left = only_rest(left, one)
        else:
            raise data_changed(order, at)
    return left


@dataclass(frozen=True)
class _Builder:
    content: Content
    order: Order
    at: WindowId
    following: WindowId

    def build(
        self, examples: Examples, task: Task[Any], layout: Layout, sample: float, tags_pieces: bool = False
    ) -> tuple[Window, Examples]:
        """Return the window, and its examples after they were cut to length but before noise was added."""
        content, at, key = self.content, self.at, self.order.key(self.at)
        counts = Counts(content.counts, content.counted)
        if sample < 1 and len(examples):
            examples = self._sample(examples, sample, task.spec.seed, counts)
        examples = pieces = _fit(examples, task, layout, counts) if len(examples) else examples
        if tags_pieces:
            examples = examples.with_values(**{PIECE: np.arange(len(examples))})
        examples = _add_noise(examples, task, key, counts) if len(examples) else examples
        rows = _lay_out(examples, task, layout, key)
        if tags_pieces and len(examples):
            rows = Rows(with_offsets(rows.examples), rows.sizes)
        totals = _row_totals(rows, task, layout)
        if layout.cuts and not totals["loss_tokens"].all():
            rows = _without_unlabelled(rows, totals, counts)
            totals = _row_totals(rows, task, layout)
        counts["tokens"] = int(totals["tokens"].sum())
        if task.images and len(rows.sizes):
            counts["images"] = int(rows.examples.values[IMAGE_COUNT].sum())
            counts["image_tokens"] = int(totals["image_tokens"].sum())
            counts["windows_without_images"] = int(not counts["images"])
        facts = WindowFacts(
            at=at,
            following=self.following,
            share_of_rest=self.order.share_of_rest(at, self.following),
            key=key if task.spec.shuffle else None,
            digest=_digest(content.examples, examples, task),
            counts=dict(+counts),
            firsts=counts.firsts(),
            schema=schema_of(rows.examples),
            payload_bytes=rows.examples.nbytes,
        )
        index = WindowIndex(facts, totals, layout, rows.examples.values.get("texts"))
        window = Window(index=index, rows=rows, example_lengths=_lengths(examples), counted=counts.origins)
        return window, pieces

    def _sample(self, examples: Examples, share: float, seed: int, counts: Counts) -> Examples:
        is_whole_source = self.at.group == self.at.window == 0 and self.following.epoch > self.at.epoch
        chosen = np.isin(origins_of(examples), sampled_origins(self.content, share, seed, is_whole_source))
        counts["skipped.not_sampled"] += len(_first_of_each_record(examples.take(~chosen)))
        return examples.take(chosen)


def _without_rows(examples: Examples, given: Given, builder: _Builder, task: Task[Any]) -> Examples:
    """Return `examples` without what was delivered, which is found by rebuilding the earlier layout."""
    spec = replace(task.spec, **asdict(given.cutting))
    check_range("max_length", spec.max_length, 2, MAX_LENGTH)
    check_range("align_examples", spec.align_examples, 1, spec.max_length)
    check_choice("layout", spec.layout, LAYOUTS)
    layout, tagged = (
        adapted(LAYOUTS[spec.layout], spec),
        examples.with_values(**{WHOLE: np.arange(len(examples))}),
    )
    window, pieces = builder.build(tagged, type(task)(spec, task.vocabulary), layout, given.sample, True)
    if given.digest not in (0, window.index.facts.digest):
        raise data_changed(builder.order, builder.at)
    if not len(window.index):
        return examples
    order = window.index.row_order(given.lead, given.step_rows)
    first, waiting = (window.rows.take(rows).examples for rows in np.split(order, [given.rows]))
    pieces = pieces.take(waiting.values[PIECE])
    if layout.cuts:  # A task that adds noise never allows a layout that cuts.
        pieces = pieces.with_parts(pieces.tokens.narrow(waiting.values[OFFSET], waiting.tokens.lengths))
    return leftover(examples, first, pieces)


def _digest(read: Examples, kept: Examples, task: Task[Any]) -> int:
    """Hash the ids that were read and the numbers of the records that were kept.

    The labels are left out, so that a release can correct a label and still resume older states.
    """
    hasher = xxhash.xxh3_64(kept.records.astype("<i8").data)
    for part in read.parts if len(read) else ():
        hasher.update(part.lengths.astype("<i8").data)
        hasher.update(part.flat("ids").astype(id_type(task.vocabulary.size), copy=False).data)
    return hasher.intdigest() or 1


def _fit(examples: Examples, task: Task[Any], layout: Layout, counts: Counts) -> Examples:
    encoded = examples
    if task.images:
        examples = drop_cut_images(examples, task.spec.max_length, task.overlong, counts)
    # A layout that cuts does the splitting itself, at the ends of its rows.
    if len(examples) and not (layout.cuts and task.overlong == "split"):
        examples = task.fit(examples, counts)
    fitting = len(_first_of_each_record(examples))
    if fitting < len(encoded):
        lost = ~np.isin(identities_of(encoded), identities_of(examples))
        counts.add("dropped.overlong", encoded, lost, len(_first_of_each_record(encoded.take(lost))))
    return examples


def _add_noise(examples: Examples, task: Task[Any], key: int, counts: Counts) -> Examples:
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
    # Interleave the files, so that each step has the same mix of them as the window, and not just on average.
    return rows.take(interleave(derive(key, "files"), files))


def _without_unlabelled(rows: Rows, totals: Array, counts: Counts) -> Rows:
    """Drop the rows that have no label. A cut can leave only a prompt in a row, and its mean loss is NaN."""
    labelled = totals["loss_tokens"] > 0
    kept = rows.take(labelled)
    _count_losses(kept.examples, rows.take(~labelled).examples, "no_label", counts)
    return kept


def _count_losses(kept: Examples, lost: Examples, reason: str, counts: Counts) -> None:
    """Count a lost example as cut tokens if other pieces of its record remain, else as a dropped record."""
    if len(lost):
        # Few are lost, and `isin` is much quicker with few to look for.
        of_kept, of_lost = identities_of(kept), identities_of(lost)
        pieces = np.isin(of_lost, of_kept[np.isin(of_kept, of_lost)])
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
    totals["examples"] = rows.sizes
    if task.images:
        totals["image_tokens"] = len(examples.parts) * sum_each(examples.values[IMAGE_TOKENS], rows.sizes)
    totals["records"] = sum_each(first, rows.sizes)
    if not task.generate:
        totals["loss_tokens"] = sum_each(task.count_labels(examples, leading), rows.sizes)
        add_row_weights(totals, rows, task, leading)
    return totals


def _lengths(examples: Examples) -> Ints:
    return sum((part.lengths for part in examples.parts), np.zeros(len(examples), np.int64))


def _first_of_each_record(examples: Examples) -> Ints:
    return np.unique(identities_of(examples), return_index=True)[1]
