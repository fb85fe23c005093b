"""Where a run's examples came from, batch by batch."""

import itertools
from functools import cached_property
from typing import NamedTuple

import numpy as np

from batchwell._expand import read_integers
from batchwell.v1 import run_pb2


class Origin(NamedTuple):
    source: str  # The name in the mixture, or "data".
    file: str
    record: int  # The byte offset of its line in a line-based file, else its index in the file.


class Example(NamedTuple):
    row: int
    length: int
    origin: Origin


class Contents:
    """All that a run says about its batches, bar their tensors. It is decoded on demand."""

    def __init__(self, run: run_pb2.Run) -> None:
        # A copy, so that holding it does not hold the run's tensors.
        self._run = run_pb2.Run(steps=run.steps, origins=run.origins, references=run.references)

    def step(self, batch: int) -> run_pb2.Step:
        return self._run.steps[batch]

    def references(self, batch: int) -> list[str]:
        return self._run.references[self._rows(batch)]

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

    def alone(self, batch: int) -> run_pb2.Run:
        """A run of that batch alone."""
        origins, rows = self._run.origins, self._rows(batch)
        examples = slice(self._example_starts[rows.start], self._example_starts[rows.stop])
        used, indices = np.unique(read_integers(origins.file_indices)[examples], return_inverse=True)
        return run_pb2.Run(
            steps=[self.step(batch)],
            references=self.references(batch),
            origins=run_pb2.Origins(
                files=[origins.files[index] for index in used.tolist()],
                row_examples=_slice(origins.row_examples, rows),
                file_indices=run_pb2.Integers(width=4, data=indices.astype("<u4").tobytes()),
                records=_slice(origins.records, examples),
                lengths=_slice(origins.lengths, examples),
            ),
        )

    def _rows(self, batch: int) -> slice:
        return slice(self._row_starts[batch], self._row_starts[batch + 1])

    @cached_property
    def _row_starts(self) -> list[int]:
        return [0, *itertools.accumulate(step.rows for step in self._run.steps)]

    @cached_property
    def _example_starts(self) -> list[int]:
        return [0, *itertools.accumulate(read_integers(self._run.origins.row_examples).tolist())]


def _slice(integers: run_pb2.Integers, part: slice) -> run_pb2.Integers:
    width = integers.width
    return run_pb2.Integers(width=width, data=integers.data[part.start * width : part.stop * width])
