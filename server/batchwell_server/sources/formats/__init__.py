"""The file formats. A new one is a module that turns a `Scan` into `Block`s, and a line in this table."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from batchwell_server.sources.formats import (
    arrow,
    delimited,
    json,
    jsonl,
    megatron,
    parquet,
    text,
    webdataset,
)
from batchwell_server.sources.formats.blocks import Block, Scan


@dataclass(frozen=True)
class Format:
    read: Callable[[Scan], Iterator[Block]]
    suffixes: tuple[str, ...] = ()
    # A pattern for how every file of a binary format begins. A format with none is read as text.
    magic: bytes = b""
    # For formats that often have each other's suffix: gives the real format, from a file's first bytes.
    refine: Callable[[bytes], str] | None = None
    # Whether any text file can be read this way.
    prose: bool = False
    # Where its files can be divided into extents: between lines, or between row groups. With neither, a file
    # is one extent.
    lines: bool = False
    row_groups: bool = False
    # Whether a second file has each record's offset, so that a file can be divided anywhere.
    indexed: bool = False


FORMATS = {
    "jsonl": Format(jsonl.read, (".jsonl", ".ndjson", ".jsonlines", ".jl"), refine=json.refine, lines=True),
    "json": Format(json.read, (".json",), refine=json.refine),
    "parquet": Format(parquet.read, (".parquet", ".pq", ".parq"), magic=rb"PAR1[\x00-\x19]", row_groups=True),
    "arrow": Format(arrow.read, (".arrow", ".arrows", ".feather", ".ipc"), magic=rb"ARROW1\0\0|\xff{4}"),
    "megatron": Format(megatron.read, indexed=True),
    # It has no suffix here, so that an archive in a folder of other data files is not read with them.
    "webdataset": Format(webdataset.read, magic=rb"(?s).{257}ustar(\0|  \0)"),
    "csv": Format(delimited.read_csv, (".csv",)),
    "tsv": Format(delimited.read_tsv, (".tsv", ".tab")),
    "text": Format(text.read_lines, (".txt", ".text"), prose=True, lines=True),
    "paragraphs": Format(text.read_paragraphs, prose=True),
    "whole_file": Format(text.read_whole, prose=True),
}
