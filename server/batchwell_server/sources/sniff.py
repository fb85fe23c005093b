"""Detect a file's kind: guess it from the name, and confirm it from the first bytes."""

import re
from codecs import BOM_UTF8
from dataclasses import replace
from functools import lru_cache

from batchwell.errors import DataError
from batchwell_server.sources.content import COMPRESSIONS, compression_of, encoding_of, first_piece, transcode
from batchwell_server.sources.extents import File
from batchwell_server.sources.file_kind import FileKind
from batchwell_server.sources.formats import FORMATS, json
from batchwell_server.sources.progress_meter import Meter

_HEAD_BYTES = 64 << 10

_BY_SUFFIX = {suffix: name for name, format in FORMATS.items() for suffix in format.suffixes}
_COMPRESSED = tuple(suffix for compression in COMPRESSIONS for suffix in compression.suffixes)
# A library of signatures, such as filetype, would refuse a table whose header starts with "BMI" or "ID3".
_NOT_DATA = (
    (
        rb"version https://git-lfs\.github\.com/spec/",
        "a Git LFS pointer, not the data. Run `git lfs pull` in its repository",
    ),
    (rb"MMIDIDX\0\0", "Megatron's index, not the data. Put its .bin beside it, and leave out format"),
    (rb"/annex/objects/", "a git-annex pointer, not the data. Run `git annex get` in its repository"),
    (rb"PK\x03\x04", "a zip archive or a spreadsheet. Unpack it, or save it as CSV"),
    (
        rb"\x89PNG|\xff\xd8\xff|%PDF-\d|\xd0\xcf\x11\xe0|7z\xbc\xaf|Rar!\x1a"
        rb"|\x04\x22\x4d\x18|\x93NUMPY|SQLite format 3\0",
        f"a binary file in none of the formats ({', '.join(FORMATS)}). Convert it, or leave it out",
    ),
)
_WEB_PAGE = re.compile(rb"\s*<(!doctype html|html)", re.IGNORECASE)


def guess(name: str) -> tuple[str, bool]:
    """The format that a name suggests, if any, and whether it suggests compression.

    >>> guess("c4/train.00001.JSON.gz"), guess("notes")
    (('json', True), ('', False))
    """
    name = name.lower()
    if compressed := name.endswith(_COMPRESSED):
        name = name.rpartition(".")[0]
    return _BY_SUFFIX.get(name[name.rfind(".") :], ""), compressed


@lru_cache(maxsize=4096)
def sniff(file: File, format: str, encoding: str) -> FileKind:
    """`format` and `encoding` are as in the spec."""
    if file.index:
        return FileKind(format="megatron")
    head = first_piece(file)
    if compression := compression_of(head):
        head = FileKind(format="", compression=compression).open(file, Meter()).read(_HEAD_BYTES)
    for name, candidate in FORMATS.items():
        if candidate.magic and re.match(candidate.magic, head):
            return FileKind(format=name, compression=compression)
    for magic, words in _NOT_DATA:
        if re.match(magic, head):
            raise DataError(f"{file.name} is {words}.")
    if compression_of(head):
        raise DataError(f"{file.name} is compressed twice. Decompress it once.")

    name = format or guess(file.name)[0]
    if name and FORMATS[name].magic:
        raise DataError(
            f"{file.name} does not begin as {'an' if name[0] in 'aeiou' else 'a'} {name} file does. "
            "Copy it again, or pass the right format."
        )
    encoding, overrules_mark = encoding_of(head, encoding)
    if encoding != "utf-8":
        head = b"".join(transcode([head], encoding))
    if carriage_returns := b"\n" not in head and b"\r" in head[:-1]:
        head = head.replace(b"\r", b"\n")
    head = head.removeprefix(BOM_UTF8)
    is_bin = not name and file.name.lower().endswith(".bin")
    if is_bin and (b"\0" in head or head.lstrip()[:1] not in b"{["):
        raise DataError(
            f"{file.name} has no {file.name[:-4]}.idx beside it, which says where Megatron's documents lie. "
            "Put both in one folder, or pass the file's format."
        )
    if not name and head.lstrip()[:1] not in b"{[":
        raise DataError(f"The format of {file.name} is unknown. Pass format=, one of: {', '.join(FORMATS)}.")
    name = name or "json"
    if not FORMATS[name].prose and _WEB_PAGE.match(head):
        raise DataError(f"{file.name} is a web page, not the data. Use the address of the raw file.")
    form = FileKind(
        format=name,
        compression=compression,
        encoding=encoding,
        carriage_returns=carriage_returns,
        corrected="encoding" if overrules_mark else "",
    )
    if not (refine := FORMATS[name].refine):
        return form
    refined = replace(form, format=refine(head))
    # The start of a long first line may look like a JSON document, so read on to that line's end.
    if name == "jsonl" and json.may_be_long_line(head) and json.has_lines(form.open(file, Meter())):
        return replace(form, corrected="format")
    return refined
