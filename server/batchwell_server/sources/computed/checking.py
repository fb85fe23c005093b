"""Check, before a job starts, that its transform loads, its expressions compile and their columns exist.

A column may be rare, and absent from whole files. So several files are searched before a name is reported as
misspelt.
"""

import difflib
from collections.abc import Iterator, Sequence
from contextlib import suppress

from batchwell.errors import DataError, SpecError
from batchwell_server.sources.chunk import Reading
from batchwell_server.sources.columns import Column, pick, top_columns_of
from batchwell_server.sources.computed.transforms import load_transform
from batchwell_server.sources.extents import ChunkSizes, Extent, File, Listing
from batchwell_server.sources.faults import Fault, quoted
from batchwell_server.sources.formats import FORMATS
from batchwell_server.sources.formats.blocks import Block, Record, Scan, fold
from batchwell_server.sources.ignored_columns import is_ignored
from batchwell_server.sources.reader import known_to, preparer_of
from batchwell_server.sources.sniff import sniff

# The search ends when every column has been seen, which is mostly in the first block.
_SEARCHED_FILES = 16
_SEARCHED_BYTES = 64 << 20
_BLOCK_BYTES = 16 << 10


def has_anything_to_check(reading: Reading) -> bool:
    return bool(
        reading.transform or reading.where or reading.templates or reading.loss_weight or reading.keep
    )


def files_to_search(listing: Listing) -> list[File]:
    """Up to `_SEARCHED_FILES` files, spread evenly from the first to the last."""
    count = min(len(listing.files), _SEARCHED_FILES)
    return [listing.files[at * (len(listing.files) - 1) // max(count - 1, 1)] for at in range(count)]


def check_reading(reading: Reading, files: Sequence[File], are_all: bool) -> None:
    preparer = preparer_of(reading)
    if reading.transform:
        load_transform(reading.transform)
    # The columns not yet seen, each with the keyword that names it.
    unseen: dict[Column, str] = dict.fromkeys(reading.keep, "keep")
    unseen |= {name: one.keyword for one in preparer.expressions for name in one.columns}
    for name, keyword in unseen.items():
        if is_ignored(name, reading.ignore):
            raise SpecError(f"{quoted([name])} is in ignore, and {keyword} reads it. Take it out of one.")
    names: dict[Column, None] = {}
    searched, is_whole = 0, are_all
    for file in files:
        has_ended = False
        with suppress(DataError):  # The stream will tell what is wrong with the file, if it gets there.
            for block in _blocks(file, reading, _SEARCHED_BYTES // len(files)) if unseen else ():
                parsed = preparer.transformed(block.parse(), reading.ignore).parsed
                records = [one for one in parsed.records if not isinstance(one, Fault)]
                keys = dict.fromkeys([*parsed.unread, *(key for record in records for key in record)])
                unseen = {name: unseen[name] for name in unseen if not _occurs(name, records, list(keys))}
                if not unseen:
                    return
                names |= dict.fromkeys(_names(list(keys), records[:1]) if len(names) < 1000 else ())
                searched, has_ended = searched + len(records), block.last
        is_whole &= has_ended
    guarded = {name for one in preparer.expressions for name in one.guarded if not is_whole}
    for name in (name for name in unseen if searched and name not in guarded):
        where = files[0].name + " and the other files" * (len(files) > 1)
        scope = "No record" if is_whole else f"None of {searched:,} records from the start"
        nearest = difflib.get_close_matches(str(name), list(map(str, names)), n=1)
        remedy = f'Did you mean "{nearest[0]}"?' if nearest else "Check its spelling."
        if not is_whole and unseen[name] != "keep":
            remedy += f" If the column is only rare, say what its absence means: {name} | default(false)."
        raise DataError(
            f"{scope} of {where} has the column {quoted([name])}, which {unseen[name]} reads. "
            f"The columns{' after the transform' * bool(reading.transform)}: {quoted(names)}.\n{remedy}"
        )


def _blocks(file: File, reading: Reading, limit: int) -> Iterator[Block]:
    form = sniff(file, reading.format, reading.encoding)
    known = known_to(reading)
    scan = Scan(
        extent=Extent(file, 0, file.size),
        form=form,
        sizes=ChunkSizes(16 * _BLOCK_BYTES, first_parts=16),
        known=known,
        needed=known.union(*map(top_columns_of, reading.keep)),
        all_but=reading.ignore if reading.transform else None,
    )
    for index, block in enumerate(FORMATS[form.format].read(scan)):
        yield block
        limit -= scan.sizes.of(index)
        if block.last or limit <= 0:
            return


def _occurs(name: Column, records: list[Record], keys: list[Column]) -> bool:
    """Whether the records have the column, even if it is always null."""
    has_value = any(one is not None for one in pick(records, keys, [name]))
    return has_value or fold(name) in map(fold, _names(keys, records))


def _names(keys: list[Column], records: list[Record]) -> Iterator[Column]:
    for key in keys:
        yield key
        for record in records:
            yield from (f"{key}.{inner}" for inner in (record[key] if type(record.get(key)) is dict else ()))
