"""Line-based files. A line belongs to the extent, and to the chunk, that holds its first byte."""

import io
import itertools
from codecs import BOM_UTF8
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from batchwell_server.core.arrays import Ints, starts_of
from batchwell_server.sources.content import joined, stored_pieces
from batchwell_server.sources.faults import oversized
from batchwell_server.sources.formats.blocks import Block, Parsed, Scan
from batchwell_server.sources.limits import MAX_RECORD_BYTES, MAX_SKIPPED_BYTES
from batchwell_server.sources.places import fetch

# Fetched with an extent, in the hope that its last line ends there.
_SPARE_BYTES = 16 << 10
# Beyond this offset, an error names the byte and not the line, since counting lines would take too long.
_COUNTED_BYTES = 512 << 20

# Gets the lines that are not blank, and their offsets. A line longer than MAX_RECORD_BYTES is truncated.
Parse = Callable[[list[bytes], Ints, Callable[[int], str]], Parsed]


def read_blocks(scan: Scan, parse: Parse) -> Iterator[Block]:
    def parse_lines(data: bytes, offset: int, first: int = 0, size: int = -1) -> Parsed:
        stream = io.BytesIO(data)
        stream.seek(first)
        lines = stream.readlines(size)
        offsets = offset + starts_of(np.fromiter(map(len, lines), np.int64, len(lines)))
        if lines and not offset:
            lines[0] = lines[0].removeprefix(BOM_UTF8) or b"\n"
        if any(map(bytes.isspace, lines)):
            kept = [index for index, line in enumerate(lines) if not line.isspace()]
            lines, offsets = [lines[index] for index in kept], offsets[kept]
        return parse(lines, offsets, partial(_locate, scan))

    if scan.extent.stop - scan.extent.start < scan.extent.file.size:
        yield Block(partial(parse_lines, *_read_range(scan)), last=True)
        return
    stream, offset = scan.open(), 0
    for index in itertools.count():
        data = stream.read(scan.sizes.of(index))
        data += b"" if data.endswith(b"\n") else stream.readline(MAX_RECORD_BYTES + 1)
        last = not stream.peek(1)
        yield Block(partial(parse_lines, data, offset), last, scan.progress(offset + len(data)), len(data))
        offset += len(data) + (0 if data.endswith(b"\n") else _skip_line(stream, scan.name))


def each_line(scan: Scan) -> Iterator[bytes]:
    """Each line with its ending, for formats whose records span lines. An oversized line is an error."""
    stream = scan.open()
    for number, line in enumerate(iter(partial(stream.readline, MAX_RECORD_BYTES + 1), b""), 1):
        if len(line) > MAX_RECORD_BYTES:
            raise oversized(f"{scan.name}, line {number}")
        yield line.removeprefix(BOM_UTF8)


def _read_range(scan: Scan) -> tuple[bytes, int, int, int]:
    """Fetch the lines that start in the extent.

    Returns the bytes, the offset of the first line in the file, its offset in those bytes, and the size of
    the lines (-1 for all the rest).
    """
    file, start, stop = scan.extent.file, scan.extent.start, scan.extent.stop
    base = max(start - 1, 0)
    data = fetch(file, base, stop + _SPARE_BYTES)
    first = data.find(b"\n", 0, stop - base - 1) + 1 if start else 0
    if start and not first:
        return b"", start, 0, -1
    if end := data.find(b"\n", stop - base - 1) + 1:
        return data, base + first, first, end - first
    rest = joined(stored_pieces(file, base + len(data))).readline(MAX_RECORD_BYTES + 1)
    return data + rest, base + first, first, -1


def _skip_line(stream: io.BufferedReader, name: str) -> int:
    passed = 0
    while piece := stream.readline(1 << 20):
        passed += len(piece)
        if piece.endswith(b"\n"):
            break
        if passed > MAX_SKIPPED_BYTES:
            raise oversized(name)
    return passed


def _locate(scan: Scan, offset: int) -> str:
    if offset > _COUNTED_BYTES:
        return f"{scan.name}, the line at byte {offset}"
    stream, line = scan.open(), 1
    while offset and (piece := stream.read(min(offset, 1 << 20))):
        line, offset = line + piece.count(b"\n"), offset - len(piece)
    return f"{scan.name}, line {line}"
