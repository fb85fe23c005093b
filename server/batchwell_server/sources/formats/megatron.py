"""Megatron's indexed datasets: a `.bin` of token ids end to end, and an `.idx` with their offsets.

A record is a document, which may be stored as several sequences. It belongs to the extent that holds its
first byte. Both files are read in ranges, since an index alone can take gigabytes.
"""

import struct
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import pairwise

import numpy as np

from batchwell.errors import DataError
from batchwell_server.core.arrays import Array, Ints
from batchwell_server.sources.extents import File
from batchwell_server.sources.faults import Fault, too_large
from batchwell_server.sources.formats.blocks import Block, Parsed, Record, Scan
from batchwell_server.sources.limits import MAX_RECORD_BYTES
from batchwell_server.sources.places import fetch

_MAGIC = b"MMIDIDX\0\0"

# The magic, the version, the type of the ids, the sequences, and the documents plus one.
_HEADER = struct.Struct("<9sQBQQ")
_ID_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_PAGE_ENTRIES = 4096
_KEPT_PAGES = 512


@dataclass(frozen=True)
class _IndexArray:
    """One of the arrays of an index. It is read in pages, which are cached."""

    file: File
    offset: int
    length: int
    dtype: str

    def read(self, start: int, stop: int) -> Ints:
        first = start // _PAGE_ENTRIES
        pages = [_page(self, number) for number in range(first, max(-(-stop // _PAGE_ENTRIES), first + 1))]
        skipped = first * _PAGE_ENTRIES
        return np.concatenate(pages, dtype=np.int64)[start - skipped : stop - skipped]

    def count_below(self, value: int, largest: int) -> int:
        """Count the entries below `value`. The entries rise from 0 to about `largest`.

        They rise almost evenly, so an interpolation search needs far fewer fetches than a binary search.
        Every third step bisects, which bounds the worst case.
        """
        low, high, low_value, high_value, guesses = 0, self.length, 0, largest, 0
        while low < high:
            guesses += 1
            share = (value - low_value) / max(high_value - low_value, 1) if guesses % 3 else 0.5
            number = min(max(low + int((high - low) * share), low), high - 1) // _PAGE_ENTRIES
            page, start = _page(self, number), number * _PAGE_ENTRIES
            if page[0] >= value:
                high, high_value = start, int(page[0])
            elif page[-1] < value:
                low, low_value = start + len(page), int(page[-1])
            else:
                return start + int(page.searchsorted(value))
        return low


@lru_cache(maxsize=_KEPT_PAGES)
def _page(table: _IndexArray, number: int) -> Array:
    start, width = min(number * _PAGE_ENTRIES, table.length), np.dtype(table.dtype).itemsize
    stop = min(start + _PAGE_ENTRIES, table.length)
    return np.frombuffer(
        fetch(table.file, table.offset + start * width, table.offset + stop * width), table.dtype
    )


@dataclass(frozen=True)
class Index:
    tokens: File
    id_type: np.dtype[np.generic]
    # Of each sequence: its tokens, and its first byte in the `.bin`.
    lengths: _IndexArray
    offsets: _IndexArray
    # The first sequence of each document, and at the end the number of sequences.
    first_sequences: _IndexArray

    @property
    def documents(self) -> int:
        return self.first_sequences.length - 1

    def documents_before(self, byte: int) -> int:
        """How many start before this byte of the `.bin`. Empty ones at its very end count as inside it."""
        if byte >= self.tokens.size:
            return self.documents
        sequences = self.offsets.count_below(byte, self.tokens.size)
        return min(self.first_sequences.count_below(sequences, self.offsets.length), self.documents)

    def borders(self, first: int, stop: int) -> Ints:
        """The byte at which each of these documents starts, and then the one at which the last ends."""
        sequences, total = self.first_sequences.read(first, stop + 1), self.offsets.length
        low, high = int(sequences[0]), int(sequences[-1])
        if low < 0 or high > total or (np.diff(sequences) < 0).any():
            raise _damaged(self.offsets.file, f"its documents after number {first:,} are out of order")
        offsets = self.offsets.read(low, min(high + 1, total))
        if high == total:
            offsets = np.append(offsets, self.tokens.size)
        sizes = self.lengths.read(low, high) * self.id_type.itemsize
        inside = (
            offsets[0] >= 0 and offsets[-1] <= self.tokens.size and not offsets[0] % self.id_type.itemsize
        )
        if not inside or (sizes < 0).any() or (np.diff(offsets) != sizes).any():
            raise _damaged(self.offsets.file, f"the lengths after sequence {low:,} don't fit their offsets")
        borders: Ints = offsets[sequences - low]
        return borders


@lru_cache(maxsize=4096)
def open_index(tokens: File) -> Index:
    """Open the index and check its header and both ends, which catches most mismatched pairs."""
    file = tokens.index
    assert file is not None
    head = fetch(file, 0, _HEADER.size)
    if len(head) < _HEADER.size or not head.startswith(_MAGIC):
        raise DataError(
            f"{file.name} does not begin as Megatron's index does (with MMIDIDX). Copy it again, or write "
            "the pair with Megatron's IndexedDatasetBuilder."
        )
    _, version, code, sequences, borders = _HEADER.unpack(head)
    if version != 1:
        raise _damaged(file, f"it has the version {version}, and only 1 exists")
    if code not in _ID_TYPES:
        raise _damaged(file, f"its type code is {code}, which is no type of integers")
    size = _HEADER.size + 12 * sequences + 8 * borders
    if sequences and file.size == size + sequences:
        raise DataError(
            f"{file.name} is of a multimodal dataset, so some of its sequences are not text. Write one of "
            "text alone."
        )
    if file.size != size or not borders:
        raise _damaged(file, f"it has {file.size:,} bytes, and by its header it should have {size:,}")
    index = Index(
        tokens,
        np.dtype(_ID_TYPES[code]),
        lengths=_IndexArray(file, _HEADER.size, sequences, "<i4"),
        offsets=_IndexArray(file, _HEADER.size + 4 * sequences, sequences, "<i8"),
        first_sequences=_IndexArray(file, _HEADER.size + 12 * sequences, borders, "<i8"),
    )
    _check_ends(index, file)
    return index


def _check_ends(index: Index, file: File) -> None:
    def ends(table: _IndexArray) -> tuple[int, int]:
        last = table.length - 1
        return (int(table.read(0, 1)[0]), int(table.read(last, last + 1)[0])) if table.length else (0, 0)

    (first_offset, last_offset), (_, last_length) = ends(index.offsets), ends(index.lengths)
    if first_offset or ends(index.first_sequences) != (0, index.offsets.length):
        raise _damaged(file, "its documents don't cover its sequences (was end_document called after each?)")
    if (size := last_offset + last_length * index.id_type.itemsize) != index.tokens.size:
        raise DataError(
            f"{index.tokens.name} has {index.tokens.size:,} bytes, and {file.name} describes {size:,}. One "
            "of them is truncated or belongs to another pair. Copy both again."
        )


def read(scan: Scan) -> Iterator[Block]:
    extent, index = scan.extent, open_index(scan.extent.file)
    first = index.documents_before(extent.start) if extent.start else 0
    start, number = extent.start, 0
    while True:
        stop = min(start + scan.sizes.of(number), extent.stop)
        following = index.documents_before(stop)
        if following < first:
            raise _damaged(index.offsets.file, f"its offsets near document {first:,} are out of order")
        parse = partial(_parse, index, first, following)
        yield Block(
            parse, stop == extent.stop, (stop - extent.start) / max(extent.size, 1) or 1, stop - start
        )
        if stop == extent.stop:
            return
        first, start, number = following, stop, number + 1


def _parse(index: Index, first: int, stop: int) -> Parsed:
    file, borders = index.tokens, index.borders(first, stop)
    # Only the last document can be too large, since all the others end inside the block.
    is_too_large = first < stop and borders[-1] - borders[-2] > MAX_RECORD_BYTES
    borders = borders[:-1] if is_too_large else borders
    ids = np.frombuffer(fetch(file, int(borders[0]), int(borders[-1])), index.id_type)
    edges = ((borders - borders[0]) // index.id_type.itemsize).tolist()
    records: list[Record | Fault] = [{"input_ids": ids[start:end].tolist()} for start, end in pairwise(edges)]
    if is_too_large:
        records.append(too_large())
    return Parsed(records, np.arange(first, stop), lambda number: f"{file.name}, document {number}")


def _damaged(file: File, cause: str) -> DataError:
    return DataError(f"{file.name} is damaged: {cause}. Copy it again, or write the pair again.")
