"""Stream a JSON document: an array of records, an array under a key like "data", or concatenated objects.

ijson is faster, but can't replace this. It yields values without their bytes, whose sizes decide the chunk
borders and so the order of a saved run. It also fails the whole file on NaN, a raw tab or one byte that is
not UTF-8, which here cost at most one record.
"""

import io
import json
import re
from codecs import BOM_UTF8
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np

from batchwell.errors import DataError
from batchwell_server.sources.faults import oversized, too_deep
from batchwell_server.sources.formats.blocks import Block, Parsed, Scan, cut, fold
from batchwell_server.sources.formats.jsonl import parse_records
from batchwell_server.sources.limits import MAX_RECORD_BYTES
from batchwell_server.sources.roles import COMMON_ROLES

_WRAPPERS = ("data", "dataset", "records", "rows", "items", "examples", "instances", "samples", "results")
_ROLE_NAMES = {name for role in COMMON_ROLES.values() for name in (*role.names, *role.aliases)}
_PIECE_BYTES = 64 << 10
# An error this close to the end of the buffer may come from a token or an escape that is cut off.
_TOKEN_BYTES = 16

_MAX_PASSED_KEYS = 1000

_NO_VALUE = re.compile(rb'null|""|\[\s*\]|\{\s*\}')
_SPACE = re.compile(r"[ \t\r\n]*")
_find_end = json.JSONDecoder(strict=False, parse_int=len, parse_float=len).raw_decode


class _Cursor:
    """Steps over JSON values. Bytes are held as Latin-1, so that they come back exactly as they were."""

    def __init__(self, stream: io.BufferedIOBase, name: str) -> None:
        self._stream, self._name = stream, name
        self._text = stream.read(_PIECE_BYTES).removeprefix(BOM_UTF8).decode("latin-1")
        self._at, self._line = 0, 1

    def peek(self) -> str:
        """The next character that is not a space. Empty at the end."""
        for _ in range(MAX_RECORD_BYTES // _PIECE_BYTES):
            self._at = _SPACE.match(self._text, self._at).end()  # type: ignore[union-attr]
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]
        raise oversized(self._place(self._at))

    def take(self, character: str) -> bool:
        found = self.peek() == character
        self._at += found
        return found

    def expect(self, character: str) -> None:
        if not self.take(character):
            raise self._broken(f"Expecting '{character}'", self._at)

    def value(self) -> bytes:
        self.peek()
        while True:
            try:
                end = _find_end(self._text, self._at)[1]
                if end + _TOKEN_BYTES < len(self._text) or not self._read_more():
                    start, self._at = self._at, end
                    return self._text[start:end].encode("latin-1")
            except json.JSONDecodeError as error:
                at = len(self._text) if error.msg.startswith("Unterminated") else error.pos
                if at + _TOKEN_BYTES < len(self._text) or not self._read_more():
                    raise self._broken(error.msg.removesuffix(" at"), at) from None
            except RecursionError:
                raise DataError(f"{self._place(self._at)}: {too_deep().cause}. Flatten it.") from None

    def _read_more(self) -> bool:
        held = len(self._text) - self._at
        if held > MAX_RECORD_BYTES + _TOKEN_BYTES:
            raise oversized(self._place(self._at))
        piece = self._stream.read(max(min(held, MAX_RECORD_BYTES - held), _PIECE_BYTES))
        if piece:
            self._line += self._text.count("\n", 0, self._at)
            self._text, self._at = self._text[self._at :] + piece.decode("latin-1"), 0
        return bool(piece)

    def _place(self, at: int) -> str:
        line = self._line + self._text.count("\n", 0, at)
        return f"{self._name}, line {line}"

    def _broken(self, cause: str, at: int) -> DataError:
        cause = "the file ends too early, so it may be truncated" if at >= len(self._text) else cause
        return DataError(
            f"{self._place(at)}: this is not valid JSON ({cause}). Fix the file: in a JSON document, "
            "the records after a break can't be found."
        )


def read(scan: Scan) -> Iterator[Block]:
    def parse(texts: list[bytes], before: int) -> Parsed:
        numbers = before + np.arange(len(texts))
        return parse_records(texts, numbers, lambda index: f"{scan.name}, record {index + 1}")

    def parse_with(block: Block, keys: list[str]) -> Parsed:
        return replace(block.parse(), beside=keys)

    beside: dict[str, None] = {}
    for block in cut(((len(text), text) for text in _records(scan, beside)), scan, parse):
        yield replace(block, parse=partial(parse_with, block, list(beside)))
        beside.clear()


def refine(head: bytes) -> str:
    """Tell "jsonl" from "json" by the start of a file, whatever its name says."""
    lines = [line for line in map(bytes.strip, head.split(b"\n", 64)) if line][:8]
    if not lines or lines[0][:1] not in b"{[" or (len(lines) > 1 and _is_whole(lines[0])):
        return "jsonl"
    whole = list(map(_is_whole, lines))
    if len(lines) > 1 and 2 * sum(whole) > len(lines):
        return "jsonl"
    if lines[0].startswith(b"[") or _is_wrapped(head):
        return "json"
    # The first record is not one whole line: it is cut off by the head's end, broken, or spread over lines.
    spread = len(lines) > 1 and not all(whole[1:]) and not lines[1].startswith(b"{")
    return "json" if spread or lines[0].endswith((b"{", b"[")) else "jsonl"


def may_be_long_line(head: bytes) -> bool:
    """Whether `refine` chose "json" without having seen the end of the first line."""
    head = head.strip()
    return b"\n" not in head and (head.startswith(b"[") or _is_wrapped(head))


def has_lines(stream: io.BufferedReader) -> bool:
    """Whether the first line is a whole value, and another follows."""
    lines = filter(None, map(bytes.strip, iter(partial(stream.readline, MAX_RECORD_BYTES + 1), b"")))
    first = next(lines, b"").removeprefix(BOM_UTF8)
    return len(first) <= MAX_RECORD_BYTES and any(lines) and _is_whole(first)


def _is_whole(line: bytes) -> bool:
    with suppress(ValueError, RecursionError):
        return line[:1] in b"{[" and _find_end(line.decode("latin-1"))[1] == len(line)
    return False


def _is_wrapped(head: bytes) -> bool:
    with suppress(DataError):
        cursor = _Cursor(io.BytesIO(head), "")
        return (
            cursor.take("{")
            and _seek_records(cursor, {}, first=True)
            and cursor.take("[")
            and cursor.peek() in "{]"
        )
    return False


def _seek_records(cursor: _Cursor, passed: dict[str, None], first: bool = False) -> bool:
    """Advance through an object to its next array of records, and return False if the object ends first.

    With `first`, also return False at a key which shows that the object is itself a record. Other keys that
    have a value are added to `passed`.
    """
    while not cursor.take("}"):
        key = cursor.value().decode(errors="replace").strip('"')
        cursor.expect(":")
        if first and fold(key) in _ROLE_NAMES:
            return False
        if fold(key) in _WRAPPERS and cursor.peek() == "[":
            return True
        if not _NO_VALUE.fullmatch(cursor.value()) and len(passed) < _MAX_PASSED_KEYS:
            passed[key] = None
        cursor.take(",")
    return False


def _records(scan: Scan, beside: dict[str, None]) -> Iterator[bytes]:
    # If the spec names a column such as "data", that key is a column and not a wrapper.
    wrapped = scan.known.isdisjoint(_WRAPPERS) and _is_wrapped(scan.open().read(_PIECE_BYTES))
    cursor = _Cursor(scan.open(), scan.name)
    while start := cursor.peek():
        if start == "[":
            yield from _elements(cursor)
        elif wrapped:
            cursor.expect("{")
            while _seek_records(cursor, beside):
                yield from _elements(cursor)
                cursor.take(",")
        else:
            yield cursor.value()
        cursor.take(",")


def _elements(cursor: _Cursor) -> Iterator[bytes]:
    cursor.expect("[")
    while not cursor.take("]"):
        yield cursor.value()
        if cursor.peek() != "]":
            cursor.expect(",")
