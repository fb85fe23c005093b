"""JSON Lines: one record per line. Each is parsed alone, so it doesn't inherit another's keys or types."""

import json
from collections.abc import Callable, Iterator
from typing import Any

import msgspec

from batchwell_server.core.arrays import Ints
from batchwell_server.sources.faults import Fault, bad_encoding, kind_of, too_deep, too_large, unreadable
from batchwell_server.sources.formats.blocks import Block, Parsed, Record, Scan
from batchwell_server.sources.formats.lines import read_blocks
from batchwell_server.sources.limits import MAX_RECORD_BYTES

_decode = msgspec.json.Decoder(dict).decode
_DECODE_ERRORS = (msgspec.MsgspecError, ValueError, RecursionError)


def read(scan: Scan) -> Iterator[Block]:
    return read_blocks(scan, parse_records)


def parse_records(texts: list[bytes], numbers: Ints, locate: Callable[[int], str]) -> Parsed:
    records: list[Record | Fault] | None = None
    try:
        if max(map(len, texts), default=0) <= MAX_RECORD_BYTES:
            records = list(map(_decode, texts))
    except _DECODE_ERRORS:
        pass
    return Parsed(
        records or list(map(_parse, texts)),
        numbers,
        locate,
        verbatim=lambda index: _parse_leniently(texts[index], parse_float=str),
    )


def _parse(text: bytes) -> Record | Fault:
    if len(text) > MAX_RECORD_BYTES:
        return too_large()
    try:
        return _decode(text)
    except _DECODE_ERRORS:
        return _parse_leniently(text)


def _parse_leniently(text: bytes, parse_float: Callable[[str], Any] = float) -> Record | Fault:
    """Also accept what Python itself writes or reads: NaN for a missing value, and a raw tab in a string.

    msgspec refuses both. It is still tried first, because `json.loads` takes over twice as long.
    """
    try:
        line = text.decode("utf-8-sig").rstrip()
        value = json.loads(line, strict=False, parse_float=parse_float, parse_constant=lambda _: None)
        json.dumps(value, ensure_ascii=False).encode()
    except UnicodeDecodeError:
        return bad_encoding()
    except UnicodeEncodeError:
        return unreadable(r"a string holds half of a surrogate pair (an escape from \ud800 to \udfff)")
    except json.JSONDecodeError as error:
        return unreadable(
            f"this is not valid JSON ({error.msg.removesuffix(' at')} at character {error.pos + 1})"
        )
    except ValueError:
        return unreadable("a number has too many digits")
    except RecursionError:
        return too_deep()
    if isinstance(value, dict):
        return value
    if isinstance(value, list) and not any(isinstance(item, dict) for item in value):
        return dict(enumerate(value))
    if isinstance(value, str | list):
        return {0: value}
    return Fault(f"the record is {kind_of(value)}, not an object")
