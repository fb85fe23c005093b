"""What Parquet and Arrow share: record batches to blocks. pyarrow is imported only when needed."""

import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np

from batchwell.errors import DataError
from batchwell_server.core.arrays import Bools, Ints, sum_each
from batchwell_server.sources.content import Stored
from batchwell_server.sources.faults import Fault, bad_encoding, damaged, too_large
from batchwell_server.sources.formats.blocks import Block, Parsed, Record, Scan, fold
from batchwell_server.sources.formats.json_fields import decode_json, has_json
from batchwell_server.sources.limits import MAX_COPY_BYTES, MAX_RECORD_BYTES

# What a number, or any other value that is not a string, adds to a chunk's size.
_VALUE_BYTES = 4


class ColumnBatch(NamedTuple):
    # A record batch of the columns that are read.
    values: Any
    # As `Parsed.filled`.
    filled: Mapping[str, Bools]
    # The number of rows that the whole extent is expected to have.
    expected_rows: float


@contextmanager
def opened(scan: Scan, kind: str) -> Iterator[Any]:
    """Open the content as a seekable file, and turn pyarrow's errors into a `DataError`."""
    import pyarrow as pa

    try:
        if not scan.form.compression:
            yield Stored(scan.extent.file, shared=scan.is_sample)
            return
        with tempfile.TemporaryFile() as copy:
            for piece in scan.form.pieces(scan.extent.file, scan.meter):
                if copy.write(piece) and copy.tell() > MAX_COPY_BYTES:
                    raise DataError(f"{scan.name} holds more than {MAX_COPY_BYTES >> 30} GiB. Decompress it.")
            copy.seek(0)
            yield copy
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        cause = " ".join(str(error).split())[:300]
        raise damaged(scan.name, f"the {kind} file is damaged or truncated ({cause})") from None


def needed_columns(scan: Scan, names: Sequence[str]) -> list[str]:
    """At least one column, since the records must still be counted."""
    needed = [name for at, name in enumerate(names) if fold(name) in scan.needed or at in scan.needed]
    if scan.all_but is not None:
        needed = [name for name in dict.fromkeys(names) if fold(name) not in map(fold, scan.all_but)]
    return needed or list(names[:1])


def divide_columns(scan: Scan, names: Sequence[str]) -> tuple[list[str], list[str]]:
    """The columns to read, and those of which it is enough to know where they have a value."""
    needed = needed_columns(scan, names)
    if scan.extras is None:
        return needed, []
    extras = [
        name
        for at, name in enumerate(names)
        if name not in needed and (fold(name) in scan.extras or at in scan.extras)
    ]
    return needed + extras, [name for name in dict.fromkeys(names) if name not in needed + extras]


def find_filled(array: Any) -> Bools:
    """Which values are neither null nor empty. It follows no offset, so the array need not be validated."""
    import pyarrow as pa
    import pyarrow.compute as pc

    kind = array.type
    if kind in (pa.string(), pa.large_string(), pa.binary(), pa.large_binary()):
        return _or_zero(pc.binary_length(array)) > 0
    if pa.types.is_list(kind) or pa.types.is_large_list(kind):
        return _or_zero(pc.list_value_length(array)) > 0
    return np.asarray((array.indices if pa.types.is_dictionary(kind) else array).is_valid(), bool)


def read_blocks(
    scan: Scan, batches: Iterable[ColumnBatch], names: Sequence[str], first: int = 0
) -> Iterator[Block]:
    """Cut the batches into blocks by the size of the needed values.

    So the chunks depend neither on the borders of the record batches nor on how the file encodes its values.
    """

    def parse(parts: list[tuple[Any, Ints, Mapping[str, Bools]]], first: int) -> Parsed:
        records = [record for batch, sizes, _ in parts for record in _records(batch, sizes)]
        filled = _join_filled([part[2] for part in parts])
        numbered = [(at, names[at]) for at in scan.known if isinstance(at, int) and at < len(names)]
        for at, name in numbered:
            records = [
                record if isinstance(record, Fault) else {**record, at: record.get(name)}
                for record in records
            ]
        numbers = first + np.arange(len(records))
        corrected = "json" if parts and has_json(parts[0][0].schema.types) else ""
        return Parsed(
            records,
            numbers,
            lambda at: f"{scan.name}, row {at + 1}",
            names,
            filled=filled,
            corrected=corrected,
        )

    needed = needed_columns(scan, names)
    held: list[tuple[Any, Ints, Mapping[str, Bools]]] = []
    index, room, upcoming, extent_first = 0, scan.sizes.of(0), first, first
    for batch, filled, expected_rows in batches:
        sized = (one for name, one in zip(batch.schema.names, batch.columns, strict=True) if name in needed)
        sizes = sum(map(_sizes, sized), np.ones(len(batch), np.int64))
        ends, start = np.cumsum(sizes), 0
        while start < len(batch):
            if room <= 0:
                progress = (upcoming - extent_first) / expected_rows
                yield Block(partial(parse, held, first), False, progress, scan.sizes.of(index) - room)
                index += 1
                held, room, first = [], scan.sizes.of(index), upcoming
            before = int(ends[start] - sizes[start])
            stop = min(int(np.searchsorted(ends, before + room)) + 1, len(batch))
            part_filled = {name: mask[start:stop] for name, mask in filled.items()}
            held.append((batch.slice(start, stop - start), sizes[start:stop], part_filled))
            room, upcoming, start = room - int(ends[stop - 1]) + before, upcoming + stop - start, stop
    yield Block(partial(parse, held, first), last=True, size=scan.sizes.of(index) - room)


def _join_filled(parts: list[Mapping[str, Bools]]) -> Mapping[str, Bools]:
    if len(parts) < 2:
        return parts[0] if parts else {}
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def _sizes(array: Any) -> Ints:
    import pyarrow as pa
    import pyarrow.compute as pc

    kind = array.type
    if isinstance(kind, pa.BaseExtensionType):
        return _sizes(array.storage)
    if pa.types.is_dictionary(kind):
        indices = np.asarray(array.indices.cast("int64").fill_null(-1), np.int64)
        return np.append(_sizes(array.dictionary), 0)[indices]
    if pa.types.is_struct(kind):
        return sum(map(_sizes, array.flatten()), np.zeros(len(array), np.int64))
    if pa.types.is_map(kind):
        return _sizes(array.cast(pa.list_(pa.struct([kind.key_field, kind.item_field]))))
    if hasattr(kind, "value_field"):
        lengths = _or_zero(pc.list_value_length(array))
        return sum_each(_sizes(array.flatten()), lengths)
    if kind in (pa.string_view(), pa.binary_view()):
        return _sizes(array.cast(pa.large_binary()))
    if kind in (pa.string(), pa.large_string(), pa.binary(), pa.large_binary()):
        return _or_zero(pc.binary_length(array))
    return np.full(len(array), _VALUE_BYTES, np.int64)


def _or_zero(lengths: Any) -> Ints:
    return np.asarray(lengths.fill_null(0) if lengths.null_count else lengths, np.int64)


def _records(batch: Any, sizes: Ints) -> list[Record | Fault]:
    fault = too_large()
    try:
        if sizes.max() <= MAX_RECORD_BYTES:
            columns = list(map(_values, batch.columns))
            return list(map(dict, map(zip, repeat(batch.schema.names), zip(*columns, strict=True))))
    except UnicodeDecodeError:
        fault = bad_encoding()
    if len(batch) == 1:
        return [fault]
    return [record for at in range(len(batch)) for record in _records(batch.slice(at, 1), sizes[at : at + 1])]


def _values(array: Any) -> list[Any]:
    kind = str(array.type)
    values: list[Any] = array.to_pylist(maps_as_pydicts="lossy") if "map<" in kind else array.to_pylist()
    if "struct<" in kind or "binary" in kind:
        values = list(map(_clean_value, values))
    return [decode_json(one, array.type) for one in values] if has_json(kind) else values


def _clean_value(value: Any) -> Any:
    """Drop the nulls that Arrow adds for the keys of other rows' structs, and decode text stored as bytes."""
    if type(value) is dict:
        return {
            key: item if type(item) is str else _clean_value(item)
            for key, item in value.items()
            if item is not None
        }
    if type(value) is list:
        return list(map(_clean_value, value))
    if type(value) is bytes:
        try:
            return value.decode()
        except UnicodeDecodeError:
            pass  # It may be an image. It is refused only if a role needs it as text.
    return value
