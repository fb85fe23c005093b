"""Serializes each row of a window separately, so that another replica can fetch only its own ranks' rows.

A row is a MessagePack list of four items: a table of its examples' origins and lengths, their references, the
row's tokens in each column of each part, and the examples' other values.
"""

from collections.abc import Iterator, Sequence
from itertools import chain

import msgspec
import numpy as np

from batchwell_server.core.arrays import Array, Ints, gather, starts_of, sum_each
from batchwell_server.core.examples import Examples
from batchwell_server.core.tokens import Tokens
from batchwell_server.layouts.layout import Rows

_TABLE_TYPE = np.dtype("<i8")
_BYTES_AT_ONCE = 512 << 10
_decoder = msgspec.msgpack.Decoder(tuple[memoryview, list[str], list[list[memoryview]], list[list[bytes]]])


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


def dump_rows(rows: Rows) -> Iterator[list[bytes]]:
    """Serialize the rows a few at a time, so that they are still in the CPU's cache when they are sent."""
    count = len(rows.sizes)
    step = max(count * _BYTES_AT_ONCE // rows.examples.nbytes, 1)
    return (_dump(rows.take(np.arange(start, min(start + step, count)))) for start in range(0, count, step))


def _dump(rows: Rows) -> list[bytes]:
    examples = rows.examples
    assert examples.files is not None
    table = np.stack([examples.files, examples.records, *(part.lengths for part in examples.parts)], axis=1)
    tables, each_row = table.astype(_TABLE_TYPE), _slices(rows.starts, rows.sizes)
    references = [] if examples.references is None else examples.references.tolist()
    columns = [_pieces(part, name, rows.sizes, each_row) for part in examples.parts for name in part.columns]
    values = [[_value_pieces(one[row]) for row in each_row] for one in examples.values.values()]
    stored = zip(
        (tables[row].data for row in each_row),
        map(references.__getitem__, each_row),
        zip(*columns, strict=True),
        zip(*values, strict=True) if values else [()] * len(each_row),
        strict=True,
    )
    return list(map(msgspec.msgpack.encode, stored))


def load_rows(stored: Sequence[bytes | memoryview], schema: Schema) -> Rows:
    """Deserialize rows, keeping their order. `stored` must hold at least one."""
    tables, references, row_columns, row_values = zip(*map(_decoder.decode, stored), strict=True)
    width = 2 + len(schema.parts)
    sizes = np.fromiter(map(len, tables), np.int64) // (width * _TABLE_TYPE.itemsize)
    files, records, *lengths = np.frombuffer(b"".join(tables), _TABLE_TYPE).reshape(-1, width).T
    columns, parts = zip(*row_columns, strict=True), []
    for part_lengths, types in zip(lengths, schema.parts, strict=True):
        row_lengths = sum_each(part_lengths, sizes)
        joined = {name: _join(next(columns), dtype, row_lengths) for name, dtype in types.items()}
        parts.append(Tokens.of(part_lengths, **joined))
    texts = np.array(list(chain(*references)), object) if schema.has_references else None
    values = {
        name: _join_values(list(chain(*pieces)), dtype, [len(records), *shape])
        for (name, (dtype, shape)), *pieces in zip(schema.values.items(), *row_values, strict=True)
    }
    return Rows(Examples(tuple(parts), records, files, texts, values), sizes)


def _value_pieces(values: Array) -> list[bytes]:
    pieces: list[bytes] = values.tolist() if values.dtype == object else [values.tobytes()]
    return pieces


def _join_values(pieces: list[bytes], dtype: str, shape: list[int]) -> Array:
    if np.dtype(dtype) == object:
        return np.array(pieces, object)
    return np.frombuffer(b"".join(pieces), dtype).reshape(shape)


def _slices(starts: Ints, lengths: Ints) -> list[slice]:
    return list(map(slice, starts.tolist(), (starts + lengths).tolist()))


def _pieces(part: Tokens, name: str, sizes: Ints, each_row: list[slice]) -> list[list[memoryview]]:
    """Return each row's values in one column.

    A row gets one view per example, because copying is the main cost of serializing. Booleans are packed into
    bits instead.
    """
    if part.columns[name].dtype == bool:
        flags, lengths = part.flat(name), sum_each(part.lengths, sizes)
        return [[np.packbits(flags[row]).data] for row in _slices(starts_of(lengths), lengths)]
    column = np.ascontiguousarray(part.columns[name]).data
    views = list(map(column.__getitem__, _slices(part.starts, part.lengths)))
    return list(map(views.__getitem__, each_row))


def _join(pieces: Sequence[list[memoryview]], dtype: str, lengths: Ints) -> Array:
    joined = b"".join(chain.from_iterable(pieces))
    if np.dtype(dtype) != bool:
        return np.frombuffer(joined, dtype)
    # Booleans are stored as one bit each, and each row starts at a new byte.
    return gather(
        np.unpackbits(np.frombuffer(joined, np.uint8)).view(bool), 8 * starts_of(-(-lengths // 8)), lengths
    )
