"""Where a packet's examples came from, batch by batch."""

import itertools
import json
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from batchwell._expand.encodings import read_integers
from batchwell.errors import BatchwellError
from batchwell.v1 import run_pb2


class Origin(NamedTuple):
    source: str  # The name in the mixture, or "data".
    file: str
    record: int  # The byte offset of its line in a line-based file, else its index in the file.


class Span(NamedTuple):
    """An example's tokens are `input_ids[row, start:end]`."""

    row: int
    start: int
    end: int


class Example(NamedTuple):
    row: int
    length: int
    origin: Origin


class Contents:
    """All that a packet says about its batches, bar their tensors. It is decoded on demand."""

    def __init__(self, packet: run_pb2.Run) -> None:
        # A message holds all the memory that it was parsed into, even that of cleared fields. A copy doesn't.
        self._packet = run_pb2.Run()
        self._packet.CopyFrom(packet)
        self._steps = self._packet.steps

    @property
    def model_shifts(self) -> bool:
        return self._packet.model_shifts

    def step(self, batch: int) -> run_pb2.Step:
        return self._steps[batch]

    def references(self, batch: int) -> list[str]:
        return self._packet.references[self._rows(batch)]

    def examples(self, batch: int) -> list[Example]:
        """In the order of rows, and then from left to right."""
        origins = self.alone(batch).origins
        counts = read_integers(origins.row_examples).astype(np.int64)
        files = list(origins.files)
        columns = (origins.lengths, origins.file_indices, origins.records)
        return [
            Example(row, length, Origin(files[file].source, files[file].name, record))
            for row, length, file, record in zip(
                np.repeat(np.arange(len(counts)), counts).tolist(),
                *(read_integers(column).tolist() for column in columns),
                strict=True,
            )
        ]

    def spans(self, batch: int) -> list[Span]:
        examples, starts = self.examples(batch), read_integers(self.alone(batch).origins.starts).tolist()
        if len(starts) < len(examples):
            raise BatchwellError("This server is of a release that sends no spans. Upgrade it.")
        return [Span(one.row, start, start + one.length) for one, start in zip(examples, starts, strict=True)]

    def packed_spans(self, batch: int) -> list[Span]:
        """As `spans`, for rows that are padded at their end. It works with the first release's server."""
        if self._packet.origins.starts.data:
            return self.spans(batch)
        spans: list[Span] = []
        for row, length, _ in self.examples(batch):
            start = spans[-1].end if spans and spans[-1].row == row else 0
            spans.append(Span(row, start, start + length))
        return spans

    def columns(self, batch: int) -> dict[str, list[Any]]:
        origins = self.alone(batch).origins
        texts = origins.columns or [b""] * len(read_integers(origins.records))
        kept = [json.loads(text or b"{}") for text in texts]
        return {name: [one.get(name) for one in kept] for name in origins.column_names}

    def alone(self, batch: int) -> run_pb2.Run:
        """A packet of that batch alone."""
        origins, rows = self._packet.origins, self._rows(batch)
        examples = slice(self._example_starts[rows.start], self._example_starts[rows.stop])
        used, indices = np.unique(read_integers(origins.file_indices)[examples], return_inverse=True)
        return run_pb2.Run(
            steps=[self.step(batch)],
            references=self.references(batch),
            model_shifts=self.model_shifts,
            origins=run_pb2.Origins(
                files=[origins.files[index] for index in used.tolist()],
                row_examples=_slice(origins.row_examples, rows),
                file_indices=run_pb2.Integers(width=4, data=indices.astype("<u4").tobytes()),
                records=_slice(origins.records, examples),
                lengths=_slice(origins.lengths, examples),
                starts=_slice(origins.starts, examples),
                column_names=origins.column_names,
                columns=origins.columns[examples],
            ),
        )

    def _rows(self, batch: int) -> slice:
        return slice(self._row_starts[batch], self._row_starts[batch + 1])

    @cached_property
    def _row_starts(self) -> list[int]:
        return [0, *itertools.accumulate(step.rows for step in self._packet.steps)]

    @cached_property
    def _example_starts(self) -> list[int]:
        return [0, *itertools.accumulate(read_integers(self._packet.origins.row_examples).tolist())]


def _slice(integers: run_pb2.Integers, part: slice) -> run_pb2.Integers:
    width = integers.width
    return run_pb2.Integers(width=width, data=integers.data[part.start * width : part.stop * width])
