"""Serializes each row of a window separately, so that another replica can fetch only its own ranks' rows.

A row starts with the number of its sections and their sizes. The sections follow in this order:

- a table with a line for each example: its file, its record, and its length in each part
- the tokens in each column of each part. Booleans take a bit each
- each of the examples' other values, and then their references. Values of varying size take two sections:
  their sizes, and their bytes

Each section is made for many rows at once, since Python's time for each row would exceed the copying.
"""

from collections.abc import Iterator, Sequence
from itertools import chain, pairwise
from typing import Any, NamedTuple

import msgspec
import numpy as np

from batchwell_server.core.arrays import Array, Ints, gather, round_up, starts_of, sum_each
from batchwell_server.core.examples import Examples
from batchwell_server.core.tokens import Tokens
from batchwell_server.layouts.layout import Rows

_NUMBER = np.dtype("<i8")
_SECTION_SIZE = np.dtype("<u4")
_BYTES_AT_ONCE = 1 << 20


class Schema(msgspec.Struct, frozen=True, array_like=True):
    """What the rows of a window have in common."""

    # For each part, the type of each column.
    parts: list[dict[str, str]]
    has_references: bool
    # For each entry of `Examples.values`: its type, and its shape for one example.
    values: dict[str, tuple[str, list[int]]] = {}


def schema_of(examples: Examples) -> Schema:
    parts = [{name: column.dtype.str for name, column in part.columns.items()} for part in examples.parts]
    values = {name: (one.dtype.str, list(one.shape[1:])) for name, one in examples.values.items()}
    return Schema(parts, examples.references is not None, values)


class _Section(NamedTuple):
    """One section of some rows: their bytes end to end, and how many are each row's."""

    data: Array
    sizes: Ints

    @classmethod
    def of(cls, values: Array, counts: Ints) -> "_Section":
        """Each row has `counts` entries along the first axis of `values`."""
        entry_bytes = values[:1].nbytes
        return cls(np.ascontiguousarray(values).reshape(-1).view(np.uint8), counts * entry_bytes)

    def read(self, dtype: np.dtype[Any] | str) -> Array:
        return np.require(self.data.view(dtype), requirements=["ALIGNED"])


def dump_rows(rows: Rows) -> Iterator[list[memoryview]]:
    """Serialize the rows a few at a time, so that they are still in the CPU's cache when they are sent."""
    count = len(rows.sizes)
    step = max(count * _BYTES_AT_ONCE // rows.examples.nbytes, 1)
    return (_dump(rows.take(np.arange(start, min(start + step, count)))) for start in range(0, count, step))


def load_rows(stored: Sequence[bytes | memoryview], schema: Schema) -> Rows:
    """Deserialize rows, keeping their order. `stored` must hold at least one."""
    sections, width = _split(stored), 2 + len(schema.parts)
    table = next(sections)
    sizes = table.sizes // (width * _NUMBER.itemsize)
    files, records, *lengths = table.read(_NUMBER).reshape(-1, width).T
    parts = []
    for part_lengths, types in zip(lengths, schema.parts, strict=True):
        row_lengths = sum_each(part_lengths, sizes)
        columns = {name: _load_column(next(sections), dtype, row_lengths) for name, dtype in types.items()}
        parts.append(Tokens.of(part_lengths, **columns))
    values = {}
    for name, (dtype, shape) in schema.values.items():
        if np.dtype(dtype) == object:
            values[name] = np.array(_load_strings(next(sections), next(sections)), object)
        else:
            values[name] = next(sections).read(dtype).reshape(len(records), *shape)
    references = None
    if schema.has_references:
        texts = _load_strings(next(sections), next(sections))
        references = np.array([text.decode() for text in texts], object)
    return Rows(Examples(tuple(parts), records, files, references, values), sizes)


def _dump(rows: Rows) -> list[memoryview]:
    examples = rows.examples
    assert examples.files is not None
    table = np.stack([examples.files, examples.records, *(part.lengths for part in examples.parts)], axis=1)
    sections = [_Section.of(table.astype(_NUMBER), rows.sizes)]
    for part in examples.parts:
        sections += (
            _dump_column(part.flat(name), sum_each(part.lengths, rows.sizes)) for name in part.columns
        )
    for values in examples.values.values():
        is_bytes = values.dtype == object
        sections += (
            _dump_strings(values.tolist(), rows.sizes) if is_bytes else [_Section.of(values, rows.sizes)]
        )
    if examples.references is not None:
        sections += _dump_strings([text.encode() for text in examples.references], rows.sizes)
    return _join(sections)


def _dump_column(values: Array, row_lengths: Ints) -> _Section:
    if values.dtype != bool:
        return _Section.of(values, row_lengths)
    # Each row starts at a new byte, so its last byte is filled up with whatever follows.
    filled = round_up(row_lengths, 8)
    bits = gather(np.append(values, [False] * 7), starts_of(row_lengths), filled)
    return _Section(np.packbits(bits), filled // 8)


def _load_column(section: _Section, dtype: str, row_lengths: Ints) -> Array:
    if np.dtype(dtype) != bool:
        return section.read(dtype)
    return gather(np.unpackbits(section.data).view(bool), 8 * starts_of(section.sizes), row_lengths)


def _dump_strings(strings: list[bytes], row_examples: Ints) -> list[_Section]:
    sizes = np.fromiter(map(len, strings), _NUMBER)
    data = np.frombuffer(b"".join(strings), np.uint8)
    return [_Section.of(sizes, row_examples), _Section(data, sum_each(sizes, row_examples))]


def _load_strings(sizes: _Section, strings: _Section) -> list[bytes]:
    return list(map(bytes, _slices(strings.data, sizes.read(_NUMBER))))


def _join(sections: list[_Section]) -> list[memoryview]:
    """Regroup the sections by row."""
    count = len(sections[0].sizes)
    header = np.stack([np.full(count, len(sections)), *(section.sizes for section in sections)], axis=1)
    sections = [_Section.of(header.astype(_SECTION_SIZE), np.ones(count, np.int64)), *sections]
    pieces = zip(*(_slices(*section) for section in sections), strict=True)
    joined = np.frombuffer(b"".join(chain.from_iterable(pieces)), np.uint8)
    return _slices(joined, np.sum([section.sizes for section in sections], axis=0))


def _split(stored: Sequence[bytes | memoryview]) -> Iterator[_Section]:
    joined = np.frombuffer(b"".join(stored), np.uint8)
    starts = starts_of(np.fromiter(map(len, stored), np.int64))
    header_bytes = (1 + int(np.frombuffer(stored[0], _SECTION_SIZE, 1)[0])) * _SECTION_SIZE.itemsize
    headers = joined[starts[:, None] + np.arange(header_bytes)].view(_SECTION_SIZE).astype(np.int64)
    starts += header_bytes
    for sizes in headers.T[1:]:
        yield _Section(gather(joined, starts, sizes), sizes)
        starts = starts + sizes


def _slices(data: Array, sizes: Ints) -> list[memoryview]:
    view, borders = data.data, [0, *sizes.cumsum().tolist()]
    return [view[start:stop] for start, stop in pairwise(borders)]
