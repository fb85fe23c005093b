"""A window's rows as one value each, so that another replica can fetch only those of its own ranks.

A row is a MessagePack list: a table of its examples' origins and lengths, their references, and then its
tokens in each column of each part. Whatever else must travel with an example is one more entry.
"""

from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Any

import msgspec
import numpy as np

from batchwell_server.core.arrays import Array, Ints, gather, starts_of, sum_each
from batchwell_server.core.examples import Examples
from batchwell_server.core.tokens import Tokens
from batchwell_server.layouts.layout import Rows

_TABLE_TYPE = np.dtype("<i8")


class Schema(msgspec.Struct, frozen=True, array_like=True):
    """What the rows of a window have in common."""

    # For each part, the type of each column.
    parts: list[dict[str, str]]
    has_references: bool


def schema_of(examples: Examples) -> Schema:
    parts = [{name: column.dtype.str for name, column in part.columns.items()} for part in examples.parts]
    return Schema(parts, examples.references is not None)


def dump_rows(rows: Rows) -> list[bytes]:
    examples = rows.examples
    if not len(examples):
        return []
    assert examples.files is not None
    table = np.stack([examples.files, examples.records, *(part.lengths for part in examples.parts)], axis=1)
    entries: list[Iterable[Any]] = [_split(table.astype(_TABLE_TYPE).ravel(), rows.sizes * table.shape[1])]
    references = [] if examples.references is None else examples.references.tolist()
    entries.append(references[start:stop] for start, stop in pairwise([0, *rows.sizes.cumsum().tolist()]))
    for part in examples.parts:
        lengths = sum_each(part.lengths, rows.sizes)
        entries += (_split(part.flat(name), lengths) for name in part.columns)
    return list(map(msgspec.msgpack.encode, zip(*entries, strict=True)))


def load_rows(stored: Sequence[bytes | memoryview], schema: Schema) -> Rows:
    """At least one row, in the order given."""
    tables, references, *columns = zip(*map(msgspec.msgpack.decode, stored), strict=True)
    width = 2 + len(schema.parts)
    sizes = np.fromiter(map(len, tables), np.int64) // (width * _TABLE_TYPE.itemsize)
    files, records, *lengths = np.frombuffer(b"".join(tables), _TABLE_TYPE).reshape(-1, width).T
    pieces, parts = iter(columns), []
    for part_lengths, types in zip(lengths, schema.parts, strict=True):
        row_lengths = sum_each(part_lengths, sizes)
        joined = {name: _join(next(pieces), dtype, row_lengths) for name, dtype in types.items()}
        parts.append(Tokens.of(part_lengths, **joined))
    texts = np.array([text for row in references for text in row], object) if schema.has_references else None
    return Rows(Examples(tuple(parts), records, files, texts), sizes)


def _split(values: Array, lengths: Ints) -> list[memoryview]:
    """The bytes of each row's values. Bools take a bit each, and a row's begin with a whole byte."""
    borders = pairwise([0, *lengths.cumsum().tolist()])
    if values.dtype == bool:
        return [np.packbits(values[start:stop]).data for start, stop in borders]
    view = np.ascontiguousarray(values).data
    return [view[start:stop] for start, stop in borders]


def _join(pieces: Sequence[bytes], dtype: str, lengths: Ints) -> Array:
    if np.dtype(dtype) != bool:
        return np.frombuffer(b"".join(pieces), dtype)
    unpacked = np.unpackbits(np.frombuffer(b"".join(pieces), np.uint8)).view(bool)
    return gather(unpacked, 8 * starts_of(-(-lengths // 8)), lengths)
