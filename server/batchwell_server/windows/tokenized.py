"""A chunk after its task has encoded it, and its form in the cache."""

from array import array
from collections.abc import Mapping
from dataclasses import dataclass, field

import msgspec
import numpy as np

from batchwell_server.core.arrays import Array
from batchwell_server.core.examples import Examples
from batchwell_server.core.tokens import Tokens

NO_EXAMPLES = Examples((), np.zeros(0, np.int64))

_BOOL = np.dtype(bool).str


@dataclass(frozen=True)
class TokenizedChunk:
    examples: Examples
    # These four are copied from `Chunk`.
    counts: Mapping[str, int]
    last: bool
    progress: float = 1
    size: int = 0
    # The records behind each counter, copied from `Findings.records`.
    counted: Mapping[str, "array[int]"] = field(default_factory=dict)

    @property
    def tokens(self) -> int:
        return sum(int(part.lengths.sum()) for part in self.examples.parts)


class _StoredArray(msgspec.Struct, array_like=True):
    dtype: str
    size: int
    data: memoryview


class _StoredValues(msgspec.Struct, array_like=True):
    dtype: str
    shape: list[int]
    # The raw bytes of a numeric array, or the items of an object array.
    data: bytes | list[bytes]


class _StoredChunk(msgspec.Struct, array_like=True):
    parts: list[tuple[_StoredArray, dict[str, _StoredArray]]]
    records: _StoredArray
    references: list[str] | None
    counts: dict[str, int]
    last: bool
    progress: float
    size: int
    counted: dict[str, bytes]
    values: dict[str, _StoredValues]


_decoder = msgspec.msgpack.Decoder(_StoredChunk)


def dump_chunk(chunk: TokenizedChunk) -> bytes:
    examples = chunk.examples
    parts = [
        (_dump(part.lengths.astype(np.uint32)), {name: _dump(part.flat(name)) for name in part.columns})
        for part in examples.parts
    ]
    references = None if examples.references is None else examples.references.tolist()
    return msgspec.msgpack.encode(
        _StoredChunk(
            parts,
            _dump(examples.records),
            references,
            dict(chunk.counts),
            chunk.last,
            chunk.progress,
            chunk.size,
            {key: records.tobytes() for key, records in chunk.counted.items()},
            {name: _dump_values(values) for name, values in examples.values.items()},
        )
    )


def load_chunk(data: bytes | memoryview) -> TokenizedChunk:
    stored = _decoder.decode(data)
    parts = tuple(
        Tokens.of(_load(lengths), **{name: _load(column) for name, column in columns.items()})
        for lengths, columns in stored.parts
    )
    references = None if stored.references is None else np.array(stored.references, object)
    values = {name: _load_values(one) for name, one in stored.values.items()}
    examples = Examples(parts, _load(stored.records), references=references, values=values)
    counted = {key: array("q", records) for key, records in stored.counted.items()}
    return TokenizedChunk(examples, stored.counts, stored.last, stored.progress, stored.size, counted)


def _dump(values: Array) -> _StoredArray:
    packed = np.packbits(values) if values.dtype == bool else np.ascontiguousarray(values)
    return _StoredArray(values.dtype.str, len(values), packed.view(np.uint8).data)


def _load(stored: _StoredArray) -> Array:
    if stored.dtype == _BOOL:
        return np.unpackbits(np.frombuffer(stored.data, np.uint8), count=stored.size).view(bool)
    return np.frombuffer(stored.data, stored.dtype)


def _dump_values(values: Array) -> _StoredValues:
    data = values.tolist() if values.dtype == object else values.tobytes()
    return _StoredValues(values.dtype.str, list(values.shape), data)


def _load_values(stored: _StoredValues) -> Array:
    if isinstance(stored.data, list):
        return np.array(stored.data, object)
    return np.frombuffer(stored.data, stored.dtype).reshape(stored.shape)
