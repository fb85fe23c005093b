"""Fetch some batches of a spec, as a job would get them, and decode them."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import numpy as np

from batchwell._connect.connection import Connection
from batchwell._deliver.stats import Tally, group_counters
from batchwell._expand.encodings import Intervals, PixelBytes, absent_keys, expand_packet, read_integers
from batchwell._expand.origins import Contents
from batchwell._expand.pieces import PixelPieces
from batchwell.errors import DataError, SpecError
from batchwell.v1.run_pb2 import Step
from batchwell.v1.service_pb2 import DecodeRequest, Record, SeekRequest, StreamBatchesRequest
from batchwell.v1.spec_pb2 import Spec
from batchwell_server.cli.preview.images import ShownImage, read_images
from batchwell_server.cli.preview.rows import Row, has_label_ids, name_origin, read_rows
from batchwell_server.cli.stats.advice import explain, meaning_of
from batchwell_server.cli.terminal import count, printable

# For the histogram, batches are fetched until either limit is reached. A spec with images fetches no extra
# batches, since their images would have to be decoded.
_ENOUGH_EXAMPLES, _ENOUGH_TOKENS = 2000, 4_000_000


@dataclass(frozen=True)
class ShownBatch:
    step: Step
    # None if the job has only one rank.
    rank: int | None
    # Each key, with its type and shape or its plain value.
    tensors: dict[str, str]
    rows: list[Row]

    @property
    def title(self) -> str:
        return f"step {self.step.number}" + ("" if self.rank is None else f", rank {self.rank}")

    @property
    def padding_share(self) -> float:
        lines = [line for row in self.rows for line in row.lines]
        return sum(line.padding for line in lines) / sum(line.width for line in lines)


@dataclass(frozen=True)
class Preview:
    spec: Spec
    batches: list[ShownBatch]
    # The number of examples of each length in `input_ids`, over all the batches that were fetched.
    lengths: Counter[int]
    # The fields that nothing read, and advice. Both cover the windows that the batches come from.
    unused: list[str]
    advice: list[str]


@dataclass(frozen=True, kw_only=True)
class PreviewOptions:
    """Which batches to show."""

    epoch: int
    step: int
    steps: int
    world_size: int
    ranks: Sequence[int]


def take_sample(connection: Connection, spec: Spec, choice: PreviewOptions, *, with_lengths: bool) -> Preview:
    request = StreamBatchesRequest(spec=spec, world_size=choice.world_size, epoch=choice.epoch)
    if choice.step:
        _seek(connection, request, choice.step)
    fetched: list[tuple[dict[str, Any], Contents, int]] = []
    ranks: list[int] = []
    images: list[list[ShownImage]] = []
    lengths: Counter[int] = Counter()
    for request.rank in choice.ranks:
        wanted = len(fetched) + choice.steps
        with closing(connection.stream_batches(request)) as responses:
            pieces = PixelPieces()
            for response, _ in responses:
                if response.HasField("pixel_piece"):
                    pieces.add(response.pixel_piece)
                if not (packet := response.run).steps:
                    continue
                values, contents = expand_packet(packet, pixel_data=pieces.take()), Contents(packet)
                for index in range(min(len(packet.steps), wanted - len(fetched))):
                    tensors = {key: next(each) for key, each in values.items()}
                    for key in absent_keys(packet).get(index, ()):
                        del tensors[key]
                    fetched.append((tensors, contents, index))
                    ranks.append(request.rank)
                    images.append(read_images(packet.images, tensors))
                lengths.update(read_integers(packet.origins.lengths).tolist())
                if len(fetched) == wanted and (
                    not with_lengths or _is_enough(lengths) or spec.HasField("processor")
                ):
                    break
    if not fetched and choice.step:
        raise _too_few_steps(choice.step, choice.step)
    if not fetched:
        raise DataError(
            "This spec gives no batch. Run batchwell stats on it to see what becomes of the data."
        )

    used = [
        value.ravel()
        for tensors, _, _ in fetched
        for key, value in tensors.items()
        if key.endswith(("input_ids", "tokens")) or (key == "labels" and has_label_ids(value))
    ]
    ids = np.unique(np.concatenate(used))
    origins = list({one.origin for _, contents, index in fetched for one in contents.examples(index)})
    records = [Record(**origin._asdict()) for origin in origins]
    decoding = connection.decode(
        DecodeRequest(
            spec=spec,
            ids=ids[ids >= 0].tolist(),
            records=records,
            epoch=choice.epoch,
            position=request.position,
        )
    )
    # A server of the first release sends no notes.
    notes = {
        name_origin(origin): [f"{name}: {meaning_of('noted', name)}" for name in given.names]
        for origin, given in zip(origins, decoding.notes, strict=False)
    }
    batches = [
        ShownBatch(
            contents.step(index),
            rank if choice.world_size > 1 else None,
            _describe(tensors),
            read_rows(tensors, contents, index, decoding, notes, shown),
        )
        for (tensors, contents, index), rank, shown in zip(fetched, ranks, images, strict=True)
    ]
    batches.sort(key=lambda batch: batch.step.number)
    tally = Tally()
    for step in {batch.step.number: batch.step for batch in batches}.values():
        tally.add_counters(step.counters, step.firsts)
    advice = list(map(printable, explain(tally.counters, tally.firsts)))
    return Preview(spec, batches, lengths, list(_describe_unused(tally)), advice)


def _seek(connection: Connection, request: StreamBatchesRequest, step: int) -> None:
    """Make the request start at that step."""
    response = connection.seek(SeekRequest(start=request, step=step))
    if response.place.step < step:
        raise _too_few_steps(response.place.step, step)
    request.fingerprint.update(response.resolution.fingerprint)
    request.position = response.place.position


def _too_few_steps(steps: int, step: int) -> SpecError:
    return SpecError(
        f"This spec gives {count(steps, 'step')}, counted from 0, so it has no step {step:,}. "
        "Pass the job's --batch-size and --world-size, and a step within the epoch."
    )


def _describe_unused(tally: Tally) -> Iterator[str]:
    for name, number in group_counters(tally.counters)["unused"].items():
        share = f"{number:,} of {count(tally.counters['read'], 'record')}"
        yield printable(f"{name}: {share}, first: {tally.firsts.get(f'unused.{name}')}")


def _is_enough(lengths: Counter[int]) -> bool:
    return lengths.total() >= _ENOUGH_EXAMPLES or sum(lengths.elements()) >= _ENOUGH_TOKENS


def _describe(tensors: Mapping[str, Any]) -> dict[str, str]:
    def describe(value: Any) -> str:
        if isinstance(value, Intervals):
            return f"{value.dtype}[{len(value.firsts)},1,{value.keys},{value.keys}]"
        if isinstance(value, PixelBytes):
            return f"float32[{','.join(map(str, value.shape))}]"
        if isinstance(value, np.ndarray):
            return f"{value.dtype}[{','.join(map(str, value.shape))}]"
        return str(value)

    return {key: describe(value) for key, value in tensors.items()}
