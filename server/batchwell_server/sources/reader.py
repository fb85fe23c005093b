"""From an extent to its chunks. This runs in a worker process, on one thread."""

from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from itertools import chain

import numpy as np

from batchwell.errors import DataError
from batchwell_server.sources.assembly import FileShape, assemble
from batchwell_server.sources.chunk import Chunk, Reading, Shape, record_error
from batchwell_server.sources.columns import Column, Field, repeats, tops_of
from batchwell_server.sources.content import check_unchanged
from batchwell_server.sources.extents import ChunkSizes, Extent, File
from batchwell_server.sources.extras import Extra, find_extras, without_namesakes
from batchwell_server.sources.faults import Fault
from batchwell_server.sources.form import Form
from batchwell_server.sources.formats import FORMATS
from batchwell_server.sources.formats.blocks import Block, Parsed, Record, Scan, fold
from batchwell_server.sources.ignoring import is_ignored, remove_ignored
from batchwell_server.sources.limits import MAX_RECORD_BYTES
from batchwell_server.sources.pool import Pool, Reader
from batchwell_server.sources.remarks import has_value
from batchwell_server.sources.shapes import Sample, detect, known_columns, possible_shapes
from batchwell_server.sources.sniff import sniff
from batchwell_server.sources.suspects import WORDY_KINDS, Setting, is_flag, suspicion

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
    form = sniff(file, reading.format, reading.encoding)
    _check_division(file, form)
    given = tuple(reading.columns.items())
    shape = _detect(file, form, reading.shapes, given, reading.ignore, reading.on_error)
    scan = Scan(
        extent=extent,
        form=form,
        sizes=ChunkSizes(MAX_RECORD_BYTES) if file.single_chunk else reading.sizes,
        known=_known(given),
        needed=shape.needed,
        extras=shape.extra_columns.union(*map(tops_of, reading.keep)),
    )
    return assemble(_read_block(scan, index), shape, reading)


def _check_division(file: File, form: Form) -> None:
    format = FORMATS[form.format]
    divides = (format.lines or format.indexed) if file.single_chunk else format.row_groups
    if file.extents > 1 and not (form.plain and divides):
        raise DataError(
            f"{file.name} is not saved like the other files with its suffix, or as its name says: it holds "
            f"{form.format}{f' in {form.compression.name}' if form.compression else ''}, as {form.encoding}. "
            "Save it as they are, or give it a suffix that fits."
        )


@lru_cache(maxsize=4096)
def _detect(
    file: File,
    form: Form,
    shapes: tuple[Shape, ...],
    given: tuple[tuple[str, Column], ...],
    ignore: tuple[str, ...],
    on_error: str,
) -> FileShape:
    known, columns = _known(given), dict(given)
    possible = possible_shapes(shapes, columns)
    scan = Scan(
        extent=Extent(file, 0, file.size),
        form=form,
        sizes=ChunkSizes(_SAMPLE_BLOCK_BYTES),
        known=known,
        needed=known,
    )
    sample = _sample(scan, ignore, on_error)
    if not sample.records:
        return FileShape(corrected=form.corrected)
    shape, fields = detect(sample, possible, columns)
    setting = Setting(
        asks=shape.required not in (("text",), ("input_ids",)),
        trained=shape.trained,
        ids="input_ids" in shape.required,
        picked="text" in columns,
    )
    extras = find_extras(sample, shape, fields, columns)
    needed = frozenset(top for field in fields for top in field.tops)
    harmless = frozenset[str]()
    if FORMATS[form.format].magic:
        # A columnar file's unused columns are never read, so their first values speak for them.
        kinds = {str(key): suspicion(str(key), setting) for key in sample.keys if fold(key) not in needed}
        kinds = {name: kind for name, kind in kinds.items() if kind in WORDY_KINDS}
        sample = _with_columns(sample, scan, {*map(fold, kinds), *_tops(extras, ignore)}, ignore)
        harmless = _find_harmless(sample, fields, kinds)
    extras = without_namesakes(extras, sample, fields, shape.trained, columns)
    return FileShape(fields, extras, setting, form.corrected, harmless, needed, _tops(extras, ignore))


def _tops(extras: tuple[Extra, ...], ignore: tuple[str, ...]) -> frozenset[Column]:
    tops = (top for extra in extras for column in extra.columns for top in tops_of(column))
    return frozenset(top for top in tops if not is_ignored(top, ignore))


def _with_columns(sample: Sample, scan: Scan, columns: set[Column], ignore: tuple[str, ...]) -> Sample:
    if missing := set(filter(sample.has, columns - scan.needed)):
        with suppress(DataError):
            return _sample(replace(scan, needed=scan.needed | missing), ignore, "skip")
    return sample


def _find_harmless(sample: Sample, fields: tuple[Field, ...], kinds: dict[str, str]) -> frozenset[str]:
    """Of the columns with these kinds of suspicion, those that are flags or only repeat what is read."""
    records = list(zip(sample.records, *map(sample.values, fields), strict=True)) if kinds else []

    def is_harmless(name: str) -> bool:
        found = [(raw[name], read) for raw, *read in records if has_value(raw.get(name))]
        return bool(found) and all(is_flag(one, kinds[name]) or repeats(one, read) for one, read in found)

    return frozenset(filter(is_harmless, kinds))


@lru_cache(maxsize=64)
def _known(given: tuple[tuple[str, Column], ...]) -> frozenset[Column]:
    return known_columns(dict(given))


def _sample(scan: Scan, ignore: tuple[str, ...], on_error: str) -> Sample:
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
    keys = list(dict.fromkeys(chain(parsed.unread, *records)))
    remove_ignored(records, keys, ignore)
    return Sample(scan.name, records, [key for key in keys if not is_ignored(key, ignore)], parsed.unread)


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
