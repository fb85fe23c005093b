"""WebDataset: a tar archive in which neighbours of one name, such as 017.jpg and 017.json, are a record."""

import posixpath
import re
import tarfile
from collections.abc import Iterator
from itertools import groupby
from typing import Any

import numpy as np

from batchwell.errors import DataError
from batchwell_server.sources.faults import Fault, bad_encoding, damaged, too_large
from batchwell_server.sources.formats.blocks import Block, Parsed, Record, Scan, cut
from batchwell_server.sources.formats.jsonl import parse_records
from batchwell_server.sources.limits import MAX_RECORD_BYTES
from batchwell_server.sources.values import listed

_IMAGES = ("jpg", "jpeg", "png", "webp", "gif", "bmp", "tif", "tiff")
# An archive with these is a folder of data files.
_DATA_FILES = ("jsonl", "ndjson", "csv", "tsv", "parquet", "arrow", "gz", "zst", "xz", "bz2", "tar")

# The name that its members share, and their content by suffix. None: they are too large.
_Members = tuple[str, dict[str, bytes] | None]


def read(scan: Scan) -> Iterator[Block]:
    def parse(samples: list[_Members], before: int) -> Parsed:
        def locate(number: int) -> str:
            return f'{scan.name}, sample "{samples[number - before][0][:200]}"'

        return Parsed(list(map(_record, samples)), before + np.arange(len(samples)), locate)

    return cut(_samples(scan), scan, parse)


def _samples(scan: Scan) -> Iterator[tuple[int, _Members]]:
    try:
        with tarfile.open(fileobj=scan.open(), mode="r|") as archive:
            for key, members in groupby(_files(archive), lambda member: _split(member.name)[0]):
                size, contents = 0, {}
                for member in members:
                    size, suffix = size + member.size, _split(member.name)[1]
                    if suffix.rpartition(".")[2] in _DATA_FILES:
                        raise DataError(f"{scan.name} is a tar archive of data files. Unpack it.")
                    if size <= MAX_RECORD_BYTES and (stream := archive.extractfile(member)):
                        contents[suffix] = stream.read()
                yield size + 1, (key, contents if size <= MAX_RECORD_BYTES else None)
            # `tarfile` takes any header that it can't read for the end, which is really two blocks of zeros.
            if archive.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
                raise tarfile.ReadError("it has no proper end")
    except tarfile.TarError as error:
        raise damaged(scan.name, f"the tar archive is damaged or truncated ({error})") from None


def _files(archive: tarfile.TarFile) -> Iterator[tarfile.TarInfo]:
    while member := archive.next():
        archive.members.clear()  # type: ignore[attr-defined]  # It would keep them all.
        if member.isfile() and not posixpath.basename(member.name).startswith("."):
            yield member


def _split(name: str) -> tuple[str, str]:
    """
    >>> _split("v1.0/017.left.JPG")
    ('v1.0/017', 'left.jpg')
    """
    folder, base = posixpath.split(name)
    stem, _, suffix = base.partition(".")
    return posixpath.join(folder, stem), suffix.lower()


def _record(sample: _Members) -> Record | Fault:
    """The keys of its JSON, `images`, and each other member under its suffix."""
    key, contents = sample
    if contents is None:
        return too_large()
    record: Record = {}
    images: dict[str, bytes] = {}
    for suffix, content in contents.items():
        if suffix.rpartition(".")[2] in _IMAGES:
            images[f"{posixpath.basename(key)}.{suffix}".lower()] = content
        elif suffix == "json":
            [keys] = parse_records([content], np.zeros(1, np.int64), str).records
            if isinstance(keys, Fault):
                return keys
            record |= keys
        else:
            try:
                record[suffix] = content.decode() if suffix in ("txt", "cls") else content
            except UnicodeDecodeError:
                return bad_encoding()
    if images:
        # These name the members, or the files that they were made of.
        named = record.pop("image", None) or record.get("images")
        record["images"] = [images[name] for name in _in_order(list(images), named)]
    return record


def _in_order(members: list[str], named: Any) -> list[str]:
    """As the record's JSON lists them, or else by their numbers. Writers put 10 before 2.

    >>> _in_order(["7.10.png", "7.2.png"], None), _in_order(["7.a.png", "7.b.png"], ["x/7.B.png", "7.a.png"])
    (['7.2.png', '7.10.png'], ['7.b.png', '7.a.png'])
    """
    names = [posixpath.basename(str(name)).lower() for name in listed(named)]
    if set(names) == set(members):
        return names
    return sorted(members, key=lambda name: list(map(int, re.findall("[0-9]{1,18}", name))))
