"""From an extent to its chunks. This runs in a worker process, on one thread."""

from collections import Counter
from dataclasses import replace
from functools import lru_cache
from itertools import chain, compress
from typing import Any, cast

import numpy as np

from batchwell.errors import DataError
from batchwell_server.sources.chunk import Chunk, Reading, Shape, record_error
from batchwell_server.sources.columns import Column, Field, find_attachments, pick, read_field
from batchwell_server.sources.content import check_unchanged
from batchwell_server.sources.extents import ChunkSizes, Extent, File
from batchwell_server.sources.faults import Fault
from batchwell_server.sources.form import Form
from batchwell_server.sources.formats import FORMATS
from batchwell_server.sources.formats.blocks import Block, Parsed, Record, Scan
from batchwell_server.sources.limits import MAX_RECORD_BYTES
from batchwell_server.sources.pool import Pool, Reader
from batchwell_server.sources.shapes import Sample, detect, known_columns, possible_shapes
from batchwell_server.sources.sniff import sniff
from batchwell_server.sources.split import in_validation

# A file's shape is detected from this many records, or from those in so many bytes.
_SAMPLE_RECORDS = 32
_SAMPLE_BYTES = 1 << 20
_SAMPLE_BLOCK_BYTES = 16 << 10
# How many unreadable records a file may begin with before it is taken to be in another format.
_MAX_FIRST_FAULTS = 10_000

_BUFFER_BYTES = 1 << 20
_NO_RECORDS = Block(lambda: Parsed([], np.zeros(0, np.int64), str), last=True)

_pool = Pool()


def read_chunk(extent: Extent, index: int, reading: Reading) -> Chunk:
    """Chunk `index` of the extent. Beyond its end, that is an empty last one."""
    file = extent.file
    check_unchanged(file)
    shapes = tuple(possible_shapes(reading.shapes, reading.columns))
    form = sniff(file, reading.format, reading.encoding)
    _check_division(file, form)
    known, fields = _detect(file, form, shapes, tuple(reading.columns.items()), reading.on_error)
    scan = Scan(
        extent=extent,
        form=form,
        sizes=ChunkSizes(MAX_RECORD_BYTES) if file.single_chunk else reading.sizes,
        known=known,
        needed=frozenset(top for field in fields for top in field.tops),
    )
    return _assemble(_read_block(scan, index), fields, reading)


def _check_division(file: File, form: Form) -> None:
    format = FORMATS[form.format]
    if file.extents > 1 and not (form.plain and (format.lines if file.single_chunk else format.row_groups)):
        raise DataError(
            f"{file.name} is not saved like the other files with its suffix, or as its name says: it holds "
            f"{form.format}{f' in {form.compression.name}' if form.compression else ''}, as {form.encoding}. "
            "Save it as they are, or give it a suffix that fits."
        )


@lru_cache(maxsize=4096)
def _detect(
    file: File, form: Form, shapes: tuple[Shape, ...], given: tuple[tuple[str, Column], ...], on_error: str
) -> tuple[frozenset[Column], tuple[Field, ...]]:
    known = _known(given)
    scan = Scan(
        extent=Extent(file, 0, file.size),
        form=form,
        sizes=ChunkSizes(_SAMPLE_BLOCK_BYTES),
        known=known,
        needed=known,
    )
    sample = _sample(scan, on_error)
    return known, detect(sample, shapes, dict(given)) if sample.records else ()


@lru_cache(maxsize=64)
def _known(given: tuple[tuple[str, Column], ...]) -> frozenset[Column]:
    return known_columns(dict(given))


def _sample(scan: Scan, on_error: str) -> Sample:
    records: list[Record] = []
    faults: list[tuple[Parsed, int, Fault]] = []
    for number, block in enumerate(FORMATS[scan.form.format].read(scan), 1):
        parsed = block.parse()
        for at, record in zip(parsed.numbers.tolist(), parsed.records, strict=True):
            if isinstance(record, Fault):
                faults.append((parsed, at, record))
            else:
                records.append(record)
        read = number * _SAMPLE_BLOCK_BYTES
        if block.last or len(records) >= _SAMPLE_RECORDS or (records and read >= _SAMPLE_BYTES):
            break
        if faults and not records and (on_error == "raise" or len(faults) > _MAX_FIRST_FAULTS):
            break
        if read > MAX_RECORD_BYTES:
            raise DataError(f"{scan.name} has no record in its first {read >> 20} MiB. Check its format.")
    if faults and not records and (on_error == "raise" or not block.last):
        parsed, at, fault = faults[0]
        if on_error == "raise":
            raise record_error(parsed.locate(at), fault.cause)
        raise DataError(f"{parsed.locate(at)}: {fault.cause}, and no record is readable. Check the format.")
    records = records[:_SAMPLE_RECORDS]
    return Sample(scan.name, records, list(dict.fromkeys(chain(parsed.unread, *records))))


def _read_block(scan: Scan, index: int) -> Block:
    file = scan.extent.file
    reader = _pool.take(scan, index) or Reader(scan, FORMATS[scan.form.format].read(scan))
    for block in reader.blocks:
        reader.index += 1
        if file.single_chunk and not block.last:
            raise DataError(
                f"{file.name} is compressed, but its name doesn't say so. Give it the right suffix."
            )
        if reader.index > index:
            if not block.last:
                lookback = scan.form.compression.lookback_bytes if scan.form.compression else 0
                reader.held_bytes = _BUFFER_BYTES + min(lookback, reader.index * scan.sizes.usual)
                _pool.put(reader)
            return block
        if block.last:
            break
    return _NO_RECORDS


def _assemble(block: Block, fields: tuple[Field, ...], reading: Reading) -> Chunk:
    parsed = block.parse()
    records, faults = cast(list[Record], parsed.records), dict[int, Fault]()
    if Fault in set(map(type, records)):
        faults = {index: record for index, record in enumerate(parsed.records) if isinstance(record, Fault)}
        records = [{} if isinstance(record, Fault) else record for record in parsed.records]
    keys = set[Column]().union(*records)
    columns: dict[str, list[Any]] = {}
    for field in fields:
        values, may_be_faulty = read_field(field, records, keys)
        if may_be_faulty:
            values = _keep_fractions(values, field, records, keys, parsed)
            faults = {index: value for index, value in enumerate(values) if isinstance(value, Fault)} | faults
        faults = find_attachments(field, records, keys) | faults
        if field.required or values.count(None) < len(values):
            columns[field.role] = values

    chunk = Chunk(
        columns=columns,
        records=parsed.numbers,
        last=block.last,
        progress=block.progress,
        counts=Counter(read=len(records)),
        on_error=reading.on_error,
        locate=parsed.locate,
    )
    if not faults and not reading.split:
        return chunk
    kept = [True] * len(records)
    for index in range(len(records)):
        if fault := faults.get(index):
            chunk.reject(index, fault.reason, fault.cause)
            kept[index] = False
        elif reading.split and in_validation(columns, index, reading.validation_share) == (
            reading.split == "train"
        ):
            chunk.counts["skipped.other_split"] += 1
            kept[index] = False
    columns = {role: list(compress(values, kept)) for role, values in columns.items()}
    return replace(chunk, columns=columns, records=parsed.numbers[np.array(kept, bool)])


def _keep_fractions(
    values: list[Any], field: Field, records: list[Record], keys: set[Column], parsed: Parsed
) -> list[Any]:
    """An answer written as the number 2.50 stays "2.50"."""
    if not parsed.verbatim:
        return values
    for column in (*field.columns, *field.context):
        for index, value in enumerate(pick(records, keys, [column])):
            if type(value) is float and isinstance(values[index], str):
                values[index] = read_field(field, [cast(Record, parsed.verbatim(index))], keys)[0][0]
    return values
