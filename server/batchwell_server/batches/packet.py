"""Build one rank's packet, from the plan for all ranks and its own rows."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from batchwell.v1.run_pb2 import File, Origins, Run
from batchwell.v1.service_pb2 import StreamBatchesResponse
from batchwell_server.batches.finished import Packet
from batchwell_server.batches.images import BatchImages, Decoded
from batchwell_server.batches.keys import batch_tensors
from batchwell_server.batches.weights import add_loss_weights
from batchwell_server.core.arrays import Bools, Ints, round_up, starts_of, sum_each
from batchwell_server.core.examples import KEPT, Examples, blank_values, concatenate
from batchwell_server.core.spec import Source
from batchwell_server.core.tokens import constant
from batchwell_server.layouts.layout import Layout, Rows
from batchwell_server.sources.extents import Listing
from batchwell_server.steps.deal import FILLER
from batchwell_server.steps.plan import Plan
from batchwell_server.tasks.task import Task
from batchwell_server.tensors.encodings import integers
from batchwell_server.tensors.frame import Frame
from batchwell_server.tensors.grid import Padding
from batchwell_server.windows.payload import Schema


def padding_for(task: Task[Any], layout: Layout) -> Padding:
    return Padding(
        pad_id=task.pad_id,
        left=task.padding_side == "left",
        multiple=task.spec.pad_to_multiple_of,
        # Megatron's batches all have one shape.
        width=task.spec.max_length if layout.packed or task.spec.keys == "megatron" else None,
        alignment=task.spec.align_examples,
        flat=task.spec.flatten,
    )


def row_needs(rows: Rows, task: Task[Any]) -> list[Ints]:
    """Return the number of slots that each row needs, as one array per part."""
    parts = task.slot_lengths(rows.examples)
    return [sum_each(round_up(lengths, task.spec.align_examples), rows.sizes) for lengths in parts]


def build_packet(
    plan: Plan,
    rank: int,
    groups: Sequence[Rows],
    task: Task[Any],
    listings: Sequence[Listing],
    decoded: Decoded | None = None,
) -> Packet:
    """Build the rank's packet. `groups` holds the rows that `plan.rows_of(rank)` names, window by window."""
    response = StreamBatchesResponse()
    response.run.SetInParent()
    images = BatchImages(task.images, decoded) if task.images and decoded else None
    tokens, pads = _fill(response.run, plan, rank, groups, task, listings, images)
    return Packet(response.SerializeToString(), plan.end, tokens, pads, images.pixels if images else ())


def _fill(
    packet: Run,
    plan: Plan,
    rank: int,
    groups: Sequence[Rows],
    task: Task[Any],
    listings: Sequence[Listing],
    images: BatchImages | None,
) -> tuple[int, int]:
    """Fill `packet` in place, which avoids copying it. Return its numbers of tokens and of pads."""
    packet.counters.update(plan.counts)
    packet.last = not plan.end
    if not plan.steps:
        return 0, 0
    row_windows = plan.row_windows[rank]
    packet.steps.extend(plan.steps)
    if task.avoids_filler:
        real_rows = sum_each((plan.row_windows != FILLER).sum(axis=0), plan.batch_rows)
        for step, count in zip(packet.steps, real_rows.tolist(), strict=True):
            step.real_rows = count
        row_windows, batch_rows = _without_filler(row_windows, plan.batch_rows)
        plan = replace(plan, batch_rows=batch_rows)
    filler = row_windows == FILLER
    filler_rows = sum_each(filler, plan.batch_rows)
    for step, *counts in zip(packet.steps, plan.batch_rows.tolist(), filler_rows.tolist(), strict=True):
        step.rows, step.filler_rows = counts

    _, window = plan.windows[0]
    if filler.any():
        groups = [_filler(window.facts.schema, int(filler.sum()), task.pad_id), *groups]
    rows, layout = _in_order(groups, row_windows), window.layout
    if images:
        rows = images.mend(rows, packet.steps[0])
    frame = Frame(
        examples=rows.examples,
        batch_rows=plan.batch_rows,
        filler=filler,
        padding=padding_for(task, layout),
        row_examples=rows.sizes if layout.packed else None,
        isolate=task.spec.isolate,
    )
    tensors = batch_tensors(task, frame)
    if images:
        images.add_tensors(tensors, packet, packed=frame.packed, flat=frame.padding.flat)
    for name, tensor in tensors.items():
        tensor.name = name
        packet.tensors.add().CopyFrom(tensor)
    add_loss_weights(packet, frame, task)
    sources = np.array([source for source, _ in plan.windows])[row_windows]
    packet.origins.CopyFrom(_origins(rows, filler, sources, task.spec.sources, listings))
    integers(_starts(rows, frame, task)[~np.repeat(filler, rows.sizes)], into=packet.origins.starts)
    if frame.padding.flat:
        _as_one_row(packet, sum_each(np.where(filler, 0, rows.sizes), plan.batch_rows))
    if rows.examples.references is not None:
        packet.references.extend(rows.examples.references.tolist())

    tokens = sum(int(part.lengths.sum() - filler.sum()) for part in rows.examples.parts)
    needs = row_needs(rows, task)
    return tokens, sum(frame.padding.slots(lengths, plan.batch_rows) for lengths in needs) - tokens


def _without_filler(row_windows: Ints, batch_rows: Ints) -> tuple[Ints, Ints]:
    """Remove the filler rows. A batch of only filler keeps one, since its rank must take the step too."""
    kept = row_windows != FILLER
    kept[starts_of(batch_rows)] |= sum_each(kept, batch_rows) == 0
    return row_windows[kept], sum_each(kept, batch_rows)


def _in_order(groups: Sequence[Rows], row_windows: Ints) -> Rows:
    """Merge the rows, which are grouped by window, into the order in which the rank gets them."""
    if len(groups) == 1:
        return groups[0]
    order = np.argsort(np.argsort(row_windows, kind="stable"))
    sizes = np.concatenate([group.sizes for group in groups])
    return Rows(concatenate([group.examples for group in groups]), sizes).take(order)


def _filler(schema: Schema, count: int, pad_id: int) -> Rows:
    """Make filler rows, each of one pad token with no label.

    The token is attended to, so that no softmax is taken over an empty set.
    """
    parts = tuple(
        constant([pad_id], count, trained=False).with_columns(
            **{name: np.zeros(count, dtype) for name, dtype in types.items() if name != "ids"}
        )
        for types in schema.parts
    )
    nowhere = np.zeros(count, np.int64)
    references = np.full(count, "", object) if schema.has_references else None
    values = {name: blank_values(name, count, *form) for name, form in schema.values.items()}
    return Rows(Examples(parts, nowhere, nowhere, references, values), np.ones(count, np.int64))


def _starts(rows: Rows, frame: Frame, task: Task[Any]) -> Ints:
    """Where each example's first part starts in its row of the batch."""
    lengths = round_up(rows.examples.tokens.lengths, frame.padding.alignment)
    sizes = sum_each(rows.sizes, frame.batch_rows) if frame.padding.flat else rows.sizes
    before = starts_of(lengths)
    starts = before - before[starts_of(sizes)].repeat(sizes)
    if frame.padding.left:
        needs = sum_each(task.slot_lengths(rows.examples)[0], rows.sizes)
        widths = frame.padding.widths(needs, frame.batch_rows).repeat(frame.batch_rows)
        starts += (widths - sum_each(lengths, rows.sizes)).repeat(rows.sizes)
    return starts


def _as_one_row(packet: Run, batch_examples: Ints) -> None:
    """Describe each batch as a single row, for `flatten`. That row is filler only if it holds no example."""
    packet.origins.row_examples.CopyFrom(integers(batch_examples))
    for step, examples in zip(packet.steps, batch_examples.tolist(), strict=True):
        step.rows, step.filler_rows = 1, int(not examples)


def _origins(
    rows: Rows, filler: Bools, row_sources: Ints, sources: Sequence[Source], listings: Sequence[Listing]
) -> Origins:
    names = [source.name for source in sources]
    examples = rows.examples.take(~np.repeat(filler, rows.sizes)) if filler.any() else rows.examples
    sizes = np.where(filler, 0, rows.sizes)
    assert examples.files is not None
    files, indices = np.unique(
        examples.files * len(names) + np.repeat(row_sources, sizes), return_inverse=True
    )
    return Origins(
        files=[
            File(source=names[source], name=listings[source].files[index].name)
            for index, source in (divmod(file, len(names)) for file in files.tolist())
        ],
        row_examples=integers(sizes),
        file_indices=integers(indices),
        records=integers(examples.records),
        lengths=integers(examples.tokens.lengths),
        column_names=dict.fromkeys(name for source in sources for name in source.keep),
        columns=examples.values[KEPT].tolist() if KEPT in examples.values else (),
    )
