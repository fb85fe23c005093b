"""Read a batch's tensors as its model would. Nothing here knows a task's name."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from batchwell._expand.encodings import Intervals
from batchwell._expand.origins import Contents, Example, Origin
from batchwell.v1.service_pb2 import DecodeResponse
from batchwell_server.cli.preview.images import ShownImage, with_images
from batchwell_server.cli.preview.pieces import Piece, read_pieces
from batchwell_server.cli.terminal import printable
from batchwell_server.core.arrays import Ints
from batchwell_server.tensors.grid import IGNORED_LABEL

Tensors = Mapping[str, Any]


@dataclass(frozen=True)
class Segment:
    """The columns of a line that one example, or one stretch of padding, takes up."""

    columns: range
    # Padding has no origin and no pieces.
    origin: str = ""
    pieces: Sequence[Piece] = ()
    # Remarks about its record that the user should look at.
    notes: Sequence[str] = ()

    @property
    def trained(self) -> int:
        return sum(len(piece.ids) for piece in self.pieces if piece.has_label)


@dataclass(frozen=True, kw_only=True)
class Line:
    """One row of one tensor."""

    # Tells the lines of one row apart, such as "chosen" and "rejected".
    name: str
    segments: Sequence[Segment]
    # `[1,L]`, or `[2,L]` for a model with two rows of positions.
    positions: Ints
    # `[2,L]`: for each query, the start and the stop of the range of keys that it attends to.
    visible_keys: Ints

    @property
    def width(self) -> int:
        return self.segments[-1].columns.stop

    @property
    def padding(self) -> int:
        return sum(len(segment.columns) for segment in self.segments if not segment.pieces)


@dataclass(frozen=True)
class Row:
    # A row has several lines for an encoder's input and its labels, a preference pair, or texts to embed.
    lines: Sequence[Line]
    # If the row is a prompt to generate from: the answer that the data has for it.
    reference: str
    # The batch's values for the row as a whole, such as its class or its margin, as text and by key.
    values: Mapping[str, str]


def read_rows(
    tensors: Tensors,
    contents: Contents,
    batch: int,
    decoding: DecodeResponse,
    notes: Mapping[str, Sequence[str]],
    images: Sequence[ShownImage] = (),
) -> list[Row]:
    """Decode the rows of one batch. The keys of `notes` come from `name_origin`."""
    if "tokens" in tensors:
        tensors = _from_megatron(tensors)
    count, references = contents.step(batch).rows, contents.references(batch)
    rows, spans = [], contents.packed_spans(batch)
    for row, group in itertools.groupby(contents.examples(batch), lambda example: example.row):
        examples = list(group)
        starts = [span.start for span in spans if span.row == row]
        lines = [
            # Origins give only the length of a row's first line.
            _with_images(
                _read_input(own, index, name, examples, starts, decoding, has_lengths=not number),
                index,
                images,
            )
            for number, (name, own, index) in enumerate(_lines_of(tensors, row, count, decoding))
        ]
        if decoding.separate_labels and "labels" in tensors:
            lines.append(_read_labels(tensors["labels"][row], examples[0].origin, decoding))
        # Notes are shown once per row, with its first line.
        noted = [replace(one, notes=notes.get(one.origin, ())) for one in lines[0].segments]
        lines[0] = replace(lines[0], segments=noted)
        rows.append(
            Row(lines, references[row] if references else "", _values_of(tensors, row, count, decoding))
        )
    return rows


def _with_images(line: Line, row: int, images: Sequence[ShownImage]) -> Line:
    own = [image for image in images if image.row == row]
    return replace(
        line, segments=[replace(one, pieces=with_images(one.pieces, own)) for one in line.segments]
    )


def _from_megatron(tensors: Tensors) -> Tensors:
    """Rename Megatron's tensors to the keys that `read_rows` knows. The labels stay shifted."""
    renamed = {
        "input_ids": tensors["tokens"],
        "labels": np.where(tensors["loss_mask"] > 0, tensors["labels"], IGNORED_LABEL),
        "position_ids": tensors["position_ids"],
        "seq_idx": (tensors["position_ids"] == tensors["position_ids"][:, :1]).cumsum(axis=1),
    }
    return renamed | {key: tensors[key] for key in tensors.keys() & {"attention_mask"}}


def _lines_of(
    tensors: Tensors, row: int, count: int, decoding: DecodeResponse
) -> Iterator[tuple[str, Tensors, int]]:
    """Yield each line's name, its tensors under their usual keys, and its row index in those tensors."""
    for prefix in (key.removesuffix("input_ids") for key in tensors if key.endswith("input_ids")):
        own = {key.removeprefix(prefix): value for key, value in tensors.items() if key.startswith(prefix)}
        if len(own["input_ids"]) == 2 * count:
            yield from (("chosen", own, row), ("rejected", own, count + row))
        else:
            yield "input" if decoding.separate_labels else prefix.removesuffix("_"), own, row


def _values_of(tensors: Tensors, row: int, count: int, decoding: DecodeResponse) -> dict[str, str]:
    values, names = {}, decoding.label_names
    for key, value in tensors.items():
        if not isinstance(value, np.ndarray) or len(value) != count or key.startswith("cu_"):
            continue
        if key == "labels" and value.ndim == 2 and value.dtype.kind == "f":
            values[key] = ", ".join(names[index] for index in np.flatnonzero(value[row])) or "none"
        elif value.ndim == 1:
            values[key] = (
                names[value[row]] if key == "labels" and value.dtype.kind == "i" else str(value[row])
            )
    return values


def _read_input(
    tensors: Tensors,
    index: int,
    name: str,
    examples: Sequence[Example],
    starts: Sequence[int],
    decoding: DecodeResponse,
    *,
    has_lengths: bool,
) -> Line:
    ids, labels = tensors["input_ids"][index], _labels(tensors, index, decoding)
    visible_keys = _visible_keys(tensors, index, decoding)
    lengths = [example.length for example in examples]
    if not has_lengths:
        # The last token sees all of its example.
        lengths = [int((visible_keys[1] - visible_keys[0]).max())]
    if decoding.left_padding:
        starts = [len(ids) - lengths[0]]
    segments = [
        _segment(range(start, start + length), example.origin, ids, labels, decoding)
        for example, start, length in zip(examples, starts, lengths, strict=True)
    ]
    positions = tensors.get("position_ids")
    if positions is not None and "mm_token_type_ids" in tensors:
        positions = positions[0]  # Qwen's further planes are for the rows and columns of images.
    positions = np.arange(len(ids)) if positions is None else positions[index]
    padded = list(_with_padding(segments, len(ids)))
    return Line(name=name, segments=padded, positions=np.atleast_2d(positions), visible_keys=visible_keys)


def _read_labels(labels: Ints, origin: Origin, decoding: DecodeResponse) -> Line:
    """Make a line of the labels. The model builds its decoder's input from them, and reads it causally."""
    segment = _segment(range(np.count_nonzero(labels != IGNORED_LABEL)), origin, labels, labels, decoding)
    columns = np.arange(len(labels))
    return Line(
        name="labels",
        segments=list(_with_padding([segment], len(labels))),
        positions=columns[None],
        visible_keys=np.stack([0 * columns, columns + 1]),
    )


def _segment(columns: range, origin: Origin, ids: Ints, labels: Ints, decoding: DecodeResponse) -> Segment:
    pieces = read_pieces(ids[columns].tolist(), labels[columns].tolist(), columns.start, decoding)
    return Segment(columns, name_origin(origin), pieces)


def has_label_ids(labels: Ints) -> bool:
    """Whether there is a label per token, as opposed to labels for the whole row."""
    return labels.ndim == 2 and labels.dtype.kind == "i"


def name_origin(origin: Origin) -> str:
    source = "" if origin.source == "data" else f"{origin.source}: "
    return printable(f"{source}{origin.file} @{origin.record}")


def _with_padding(segments: Sequence[Segment], width: int) -> Iterator[Segment]:
    stops = [0, *(segment.columns.stop for segment in segments)]
    for stop, segment in zip(stops, segments, strict=False):
        if before := range(stop, segment.columns.start):
            yield Segment(before)
        yield segment
    if after := range(segments[-1].columns.stop, width):
        yield Segment(after)


def _labels(tensors: Tensors, index: int, decoding: DecodeResponse) -> Ints:
    """Return the labels of one row of `input_ids`, with `IGNORED_LABEL` where no loss is computed."""
    labels: Ints = np.full_like(tensors["input_ids"][index], IGNORED_LABEL)
    if "completion_mask" in tensors:
        labels = np.where(tensors["completion_mask"][index], tensors["input_ids"][index], labels)
    elif "labels" in tensors and not decoding.separate_labels and has_label_ids(tensors["labels"]):
        labels = tensors["labels"][index].copy()
    if decoding.model_shifts:
        labels[0] = IGNORED_LABEL
    return labels


def _visible_keys(tensors: Tensors, index: int, decoding: DecodeResponse) -> Ints:
    """The keys that each query sees: from a 4D mask, or else derived from a 2D mask or the segments."""
    mask = tensors.get("attention_mask")
    if isinstance(mask, Intervals):
        return np.stack([mask.firsts[index].ravel(), mask.stops[index].ravel()])
    columns = np.arange(tensors["input_ids"].shape[1])
    if mask is None:
        segments = tensors["seq_idx"][index]
        firsts, stops = np.searchsorted(segments, segments), np.searchsorted(segments, segments, "right")
    else:
        real = np.flatnonzero(mask[index])
        firsts, stops = np.full_like(columns, real[0]), np.full_like(columns, real[-1] + 1)
    if tensors.get("is_causal", decoding.decoder):
        stops = np.clip(columns + 1, firsts, stops)
    return np.stack([firsts, stops])
