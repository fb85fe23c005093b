"""Plain text: one document per line, paragraph or file. All kinds of line end become "\\n"."""

from codecs import BOM_UTF8
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from batchwell_server.core.arrays import Ints
from batchwell_server.sources.faults import Fault, bad_encoding, oversized, too_large, unreadable
from batchwell_server.sources.formats.blocks import Block, Parsed, Record, Scan, cut
from batchwell_server.sources.formats.lines import each_line, read_blocks
from batchwell_server.sources.limits import MAX_RECORD_BYTES


def read_lines(scan: Scan) -> Iterator[Block]:
    def parse(lines: list[bytes], offsets: Ints, locate: Callable[[int], str]) -> Parsed:
        return Parsed([_record(line.rstrip(b"\r\n")) for line in lines], offsets, locate)

    return read_blocks(scan, parse)


def read_paragraphs(scan: Scan) -> Iterator[Block]:
    def parse(paragraphs: list[tuple[int, bytes]], before: int) -> Parsed:
        return Parsed(
            [_record(text.replace(b"\r\n", b"\n").rstrip(b"\r\n")) for _, text in paragraphs],
            before + np.arange(len(paragraphs)),
            lambda index: f"{scan.name}, line {paragraphs[index - before][0]}",
        )

    return cut(((len(text), (line, text)) for line, text in _paragraphs(scan)), scan, parse)


def read_whole(scan: Scan) -> Iterator[Block]:
    text = scan.open().read(MAX_RECORD_BYTES + len(BOM_UTF8) + 1).removeprefix(BOM_UTF8)
    if len(text) <= MAX_RECORD_BYTES:
        text = text.replace(b"\r\n", b"\n")
    records = [_record(text)] if text.strip() else []
    yield Block(
        partial(Parsed, records, np.arange(len(records)), lambda _: scan.name), last=True, size=len(text)
    )


def _paragraphs(scan: Scan) -> Iterator[tuple[int, bytes]]:
    """Each stretch of lines between blank ones, with the number of its first line."""
    first, held = 1, bytearray()
    for number, line in enumerate(each_line(scan), 1):
        if line.strip():
            held += line
            if len(held) > MAX_RECORD_BYTES:
                raise oversized(f"{scan.name}, line {first}")
            continue
        if held:
            yield first, bytes(held)
        elif number - first > MAX_RECORD_BYTES:
            raise oversized(f"{scan.name}, line {first}")
        first, held = number + 1, bytearray()
    if held:
        yield first, bytes(held)


def _record(text: bytes) -> Record | Fault:
    if len(text) > MAX_RECORD_BYTES:
        return too_large()
    if b"\0" in text:
        return unreadable(
            "the text holds a NUL byte, which is the sign of binary data or of UTF-16 "
            '(for that, pass encoding="utf-16")'
        )
    try:
        return {"text": text.removeprefix(BOM_UTF8).decode()}
    except UnicodeDecodeError:
        return bad_encoding()
