"""Fetch the first batches of a spec, as a job of one rank would get them, and decode them."""

from collections import Counter
from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import numpy as np

from batchwell._connection import Connection
from batchwell._expand import Intervals, expand_run, read_integers
from batchwell._origins import Contents
from batchwell.errors import DataError
from batchwell.v1.run_pb2 import Step
from batchwell.v1.service_pb2 import DecodeRequest, StreamBatchesRequest
from batchwell.v1.spec_pb2 import Spec
from batchwell_server.cli.preview.rows import Row, read_rows

# The histogram reads on until it has either.
_ENOUGH_EXAMPLES, _ENOUGH_TOKENS = 2000, 4_000_000


@dataclass(frozen=True)
class Batch:
    step: Step
    # Each key, with its type and shape or its plain value.
    tensors: dict[str, str]
    rows: list[Row]

    @property
    def padding_share(self) -> float:
        lines = [line for row in self.rows for line in row.lines]
        return sum(line.padding for line in lines) / sum(line.width for line in lines)


@dataclass(frozen=True)
class Sample:
    spec: Spec
    batches: list[Batch]
    # Of the examples in all the batches that were fetched, as they lie in `input_ids`.
    lengths: Counter[int]


def take_sample(connection: Connection, spec: Spec, epoch: int, count: int, *, with_lengths: bool) -> Sample:
    fetched: list[tuple[dict[str, Any], Contents, int]] = []
    lengths: Counter[int] = Counter()
    request = StreamBatchesRequest(spec=spec, world_size=1, epoch=epoch)
    with closing(connection.stream_batches(request)) as responses:
        for run in (response.run for response in responses if response.run.steps):
            values, contents = expand_run(run), Contents(run)
            for index in range(min(len(run.steps), count - len(fetched))):
                fetched.append(({key: next(each) for key, each in values.items()}, contents, index))
            lengths.update(read_integers(run.origins.lengths).tolist())
            if len(fetched) == count and (not with_lengths or _is_enough(lengths)):
                break
    if not fetched:
        raise DataError(
            "This spec gives no batch. Run batchwell stats on it to see what becomes of the data."
        )

    used = [
        tensors[key].ravel() for tensors, _, _ in fetched for key in tensors.keys() & {"input_ids", "labels"}
    ]
    ids = np.unique(np.concatenate(used))
    decoding = connection.decode(DecodeRequest(spec=spec, ids=ids[ids >= 0].tolist()))
    batches = [
        Batch(contents.step(index), _describe(tensors), read_rows(tensors, contents, index, decoding))
        for tensors, contents, index in fetched
    ]
    return Sample(spec, batches, lengths)


def _is_enough(lengths: Counter[int]) -> bool:
    return lengths.total() >= _ENOUGH_EXAMPLES or sum(lengths.elements()) >= _ENOUGH_TOKENS


def _describe(tensors: Mapping[str, Any]) -> dict[str, str]:
    def describe(value: Any) -> str:
        if isinstance(value, Intervals):
            return f"{value.dtype}[{len(value.firsts)},1,{value.keys},{value.keys}]"
        if isinstance(value, np.ndarray):
            return f"{value.dtype}[{','.join(map(str, value.shape))}]"
        return str(value)

    return {key: describe(value) for key, value in tensors.items()}
