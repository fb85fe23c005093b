"""From an extent to its chunks. This runs in a worker process, on one thread."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from itertools import chain

import numpy as np

from batchwell.errors import DataError
from batchwell_server.sources.assembly import FileShape, assemble
from batchwell_server.sources.chunk import Chunk, Reading, Shape, record_error
from batchwell_server.sources.columns import Column, Field, repeats, top_columns_of
from batchwell_server.sources.computed.preparation import COMPUTING_REASONS, Preparer, top_columns_read_by
from batchwell_server.sources.content import check_unchanged
from batchwell_server.sources.extents import ChunkSizes, Extent, File
from batchwell_server.sources.extras import SKIP_ROLES, Extra, find_extras, without_misnamed
from batchwell_server.sources.faults import Fault
from batchwell_server.sources.file_kind import FileKind
from batchwell_server.sources.formats import FORMATS
from batchwell_server.sources.formats.blocks import Block, Parsed, Record, Scan, fold
from batchwell_server.sources.ignored_columns import is_ignored, remove_ignored
from batchwell_server.sources.images.files import ImageFinder
from batchwell_server.sources.limits import MAX_RECORD_BYTES
from batchwell_server.sources.pool import Reader, ReaderPool
from batchwell_server.sources.remarks import has_value
from batchwell_server.sources.shapes import Sample, detect, known_columns, possible_shapes
from batchwell_server.sources.sniff import sniff
from batchwell_server.sources.suspects import TEXT_KINDS, RecordUse, is_flag, suspect_kind

# A file's shape is detected from this many records, or from those in this many bytes.
_SAMPLE_RECORDS = 32
_SAMPLE_BYTES = 1 << 20
_SAMPLE_BLOCK_BYTES = 16 << 10
# How many unreadable records a file may begin with before it is taken to be in another format.
_MAX_FIRST_FAULTS = 10_000

_BUFFER_BYTES = 1 << 20
_NO_RECORDS = Block(lambda: Parsed([], np.zeros(0, np.int64), str), last=True)

_pool = ReaderPool()


def read_chunk(extent: Extent, index: int, reading: Reading) -> Chunk:
    """Read chunk `index` of the extent. An index past the end gives an empty chunk that is marked as last."""
    file = extent.file
    check_unchanged(file)
    form = sniff(file, reading.format, reading.encoding)
    _check_division(file, form)
    given = _given(reading)
    preparer = preparer_of(reading)
    shape = _detect(file, form, reading.shapes, given, reading.ignore, reading.on_error, preparer)
    scan = Scan(
        extent=extent,
        form=form,
        sizes=ChunkSizes(MAX_RECORD_BYTES) if file.single_chunk else reading.sizes,
        known=known_to(reading),
        needed=shape.needed | top_columns_read_by(preparer.templates.values()) | _image_top_columns(reading),
        extras=shape.extra_columns.union(
            top_columns_read_by(preparer.expressions), *map(top_columns_of, reading.keep)
        ),
        all_but=reading.ignore if reading.transform else None,
    )
    block = _read_block(scan, index)
    prepared = preparer.prepare(block.parse(), reading.ignore)
    if not shape.fields and (
        records := [one for one in prepared.parsed.records if not isinstance(one, Fault)]
    ):
        # All sampled records were filtered out, so the shape is detected from this chunk's own records.
        sample = _as_sample(scan, records, prepared.parsed, reading.ignore)
        shape = _shape_of(sample, scan, reading.shapes, given, reading.ignore, preparer)
    finder = ImageFinder(file, reading.images) if reading.images else None
    return assemble(block, prepared, shape, reading, preparer.columns, finder)


def _given(reading: Reading) -> tuple[tuple[str, Column], ...]:
    """The columns that the spec names for the roles of a shape."""
    return tuple(one for one in reading.columns.items() if one[0] != "images")


def _image_top_columns(reading: Reading) -> frozenset[Column]:
    return frozenset(
        top
        for one in reading.image_columns
        if not is_ignored(one, reading.ignore)
        for top in top_columns_of(one)
    )


def preparer_of(reading: Reading) -> Preparer:
    return _preparer(
        reading.transform, reading.where, reading.templates, reading.loss_weight, reading.image_columns
    )


_preparer = lru_cache(maxsize=1024)(Preparer)


def known_to(reading: Reading) -> frozenset[Column]:
    """As `Scan.known`."""
    known = _known(_given(reading), reading.shapes) | _image_top_columns(reading)
    return known | top_columns_read_by(preparer_of(reading).expressions)


def _check_division(file: File, form: FileKind) -> None:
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
    form: FileKind,
    shapes: tuple[Shape, ...],
    given: tuple[tuple[str, Column], ...],
    ignore: tuple[str, ...],
    on_error: str,
    preparer: Preparer,
) -> FileShape:
    known = _known(given, shapes) | top_columns_read_by(preparer.expressions)
    possible_shapes(shapes, dict(given))
    scan = Scan(
        extent=Extent(file, 0, file.size),
        form=form,
        sizes=ChunkSizes(_SAMPLE_BLOCK_BYTES),
        known=known,
        needed=known,
        all_but=ignore if preparer.transform else None,
    )
    sample = _sample(scan, ignore, on_error, preparer)
    if not sample.records and preparer.where and FORMATS[form.format].magic and not preparer.transform:
        # A columnar file's columns must be chosen before reading, so detect them from the records that
        # `where` leaves out, which have the same columns.
        preparer = preparer.without_filter()
        sample = _sample(scan, ignore, "skip", preparer)
        if not sample.records:
            return FileShape(corrected=form.corrected, needed=known)
    if not sample.records:
        return FileShape(corrected=form.corrected)
    return _shape_of(sample, scan, shapes, given, ignore, preparer)


def _shape_of(
    sample: Sample,
    scan: Scan,
    shapes: tuple[Shape, ...],
    given: tuple[tuple[str, Column], ...],
    ignore: tuple[str, ...],
    preparer: Preparer,
) -> FileShape:
    form, columns = scan.form, dict(given)
    shape, fields = detect(sample, possible_shapes(shapes, columns), columns)
    record_use = RecordUse(
        asks=shape.required not in (("text",), ("input_ids",)),
        trained=shape.trained,
        ids="input_ids" in shape.required,
        picked="text" in columns,
        pairs="chosen" in shape.required,
    )
    extras = find_extras(sample, shape, fields, columns)
    fields, extras = _without_computed(fields, extras, columns, preparer)
    if read := set(map(fold, preparer.image_columns)):
        read |= top_columns_read_by([preparer.templates.get(str(one)) for one in preparer.image_columns])
        fields = tuple(
            replace(one, attachments=tuple(name for name in one.attachments if name not in read))
            for one in fields
        )
    needed = frozenset(top for field in fields for top in field.top_columns)
    harmless = frozenset[str]()
    if FORMATS[form.format].magic and not preparer.transform:
        # A columnar file's unused columns are not read later, so their first values decide on warnings.
        kinds = {
            str(key): suspect_kind(str(key), record_use) for key in sample.keys if fold(key) not in needed
        }
        kinds = {name: kind for name, kind in kinds.items() if kind in TEXT_KINDS}
        sample = _with_columns(
            sample, scan, {*map(fold, kinds), *_top_columns(extras, ignore)}, ignore, preparer
        )
        harmless = _find_harmless(sample, fields, kinds)
    extras = without_misnamed(extras, sample, fields, shape.trained, columns)
    return FileShape(
        fields, extras, record_use, form.corrected, harmless, needed, _top_columns(extras, ignore)
    )


def _without_computed(
    fields: tuple[Field, ...], extras: tuple[Extra, ...], given: Collection[str], preparer: Preparer
) -> tuple[tuple[Field, ...], tuple[Extra, ...]]:
    """Remove the columns that an expression uses, so that one such as `system` is not also read as a role."""
    printed = {fold(name) for one in preparer.templates.values() for name in one.columns}
    weighing = set(map(fold, preparer.loss_weight.columns if preparer.loss_weight else ()))

    def free(role: str, columns: tuple[Column, ...]) -> tuple[Column, ...]:
        taken = weighing if role == "weight" else () if role in given or role in SKIP_ROLES else printed
        return tuple(name for name in columns if name not in taken)

    fields = tuple(
        one if one.required else replace(one, columns=free(one.role, one.columns)) for one in fields
    )
    extras = tuple(replace(one, columns=free(one.role, one.columns)) for one in extras)
    return tuple(one for one in fields if one.columns), extras


def _top_columns(extras: tuple[Extra, ...], ignore: tuple[str, ...]) -> frozenset[Column]:
    top_columns = (top for extra in extras for column in extra.columns for top in top_columns_of(column))
    return frozenset(top for top in top_columns if not is_ignored(top, ignore))


def _with_columns(
    sample: Sample, scan: Scan, columns: set[Column], ignore: tuple[str, ...], preparer: Preparer
) -> Sample:
    if missing := set(filter(sample.has, columns - scan.needed)):
        with suppress(DataError):
            wider = _sample(replace(scan, needed=scan.needed | missing), ignore, "skip", preparer)
            return wider if wider.records else sample
    return sample


def _find_harmless(sample: Sample, fields: tuple[Field, ...], kinds: dict[str, str]) -> frozenset[str]:
    """Of the columns in `kinds`, those that hold only flags or repeat text that is read."""
    records = list(zip(sample.records, *map(sample.values, fields), strict=True)) if kinds else []

    def is_harmless(name: str) -> bool:
        found = [(raw[name], read) for raw, *read in records if has_value(raw.get(name))]
        return bool(found) and all(is_flag(one, kinds[name]) or repeats(one, read) for one, read in found)

    return frozenset(filter(is_harmless, kinds))


@lru_cache(maxsize=64)
def _known(given: tuple[tuple[str, Column], ...], shapes: tuple[Shape, ...]) -> frozenset[Column]:
    return known_columns(dict(given), shapes)


def _sample(scan: Scan, ignore: tuple[str, ...], on_error: str, preparer: Preparer) -> Sample:
    records: list[Record] = []
    faults: list[tuple[Parsed, int, Fault]] = []
    any_readable = False
    for number, block in enumerate(FORMATS[scan.form.format].read(scan), 1):
        prepared = preparer.prepare(block.parse(), ignore)
        parsed = prepared.parsed
        for at, record in zip(parsed.numbers.tolist(), parsed.records, strict=True):
            if isinstance(record, Fault):
                faults.append((parsed, at, record))
            else:
                records.append(record)
        any_readable |= bool(records or len(prepared.filtered)) or (
            on_error == "skip" and any(fault.reason in COMPUTING_REASONS for _, _, fault in faults)
        )
        read = number * _SAMPLE_BLOCK_BYTES
        if block.last or len(records) >= _SAMPLE_RECORDS or (any_readable and read >= _SAMPLE_BYTES):
            break
        if faults and not any_readable and (on_error == "raise" or len(faults) > _MAX_FIRST_FAULTS):
            break
        if read > MAX_RECORD_BYTES:
            raise DataError(f"{scan.name} has no record in its first {read >> 20} MiB. Check its format.")
    if faults and not any_readable and (on_error == "raise" or not block.last):
        parsed, at, fault = faults[0]
        if on_error == "raise":
            raise record_error(parsed.locate(at), fault.cause)
        raise DataError(f"{parsed.locate(at)}: {fault.cause}, and no record is readable. Check the format.")
    return _as_sample(scan, records, parsed, ignore)


def _as_sample(scan: Scan, records: list[Record], parsed: Parsed, ignore: tuple[str, ...]) -> Sample:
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
