"""Read a source whole in this process, and save records in the ways that people do."""

import bz2
import csv
import gzip
import io
import json
import lzma
from collections import Counter
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from batchwell_server.core.spec import Source
from batchwell_server.sources.chunk import Reading, Shape
from batchwell_server.sources.extents import ChunkSizes
from batchwell_server.sources.listing import list_source
from batchwell_server.sources.reader import read_chunk
from batchwell_server.sources.roots import DataRoots

TEXT = (Shape(("text",)), Shape(("input_ids",), ("labels",)))
CHAT = (Shape(("messages",), ("tools", "system")), Shape(("prompt", "response"), ("system", "tools")))
PROMPT = (CHAT[0], Shape(("prompt",), ("response", "system", "tools")))
PAIR = (Shape(("chosen", "rejected"), ("prompt", "system", "tools")),)

COMPRESS = {
    "": bytes,
    ".gz": gzip.compress,
    ".bz2": bz2.compress,
    ".xz": lambda data: lzma.compress(data, preset=0),
    ".zst": lambda data: pa.compress(data, "zstd", asbytes=True),
}


def plan(
    data, shapes=TEXT, *, roots=None, chunk_bytes=256 << 10, first_parts=1, on_error="raise", **keywords
):
    """The extents and the reading. Without `roots`, `data` is a path, and its folder is the root."""
    roots = roots or DataRoots([str(Path(data).parent)])
    names = tuple(map(str, data if isinstance(data, list) else [data]))
    listing = list_source(Source(data=names, **keywords), roots, chunk_bytes)
    extents = [extent for _, extent in listing.extents(np.arange(listing.first_extents[-1]))]
    sizes = ChunkSizes(chunk_bytes, first_parts)
    return extents, Reading(shapes=shapes, sizes=sizes, on_error=on_error, **keywords)


def chunks_of(extent, reading):
    chunks = [read_chunk(extent, 0, reading)]
    while not chunks[-1].last:
        chunks.append(read_chunk(extent, len(chunks), reading))
    assert len(chunks) == 1 or not extent.file.single_chunk
    for chunk in chunks:
        skipped = sum(count for key, count in chunk.counts.items() if key.startswith("skipped."))
        assert chunk.counts["read"] == len(chunk) + skipped
    return chunks


def read_chunks(*arguments, **keywords):
    extents, reading = plan(*arguments, **keywords)
    return [chunk for extent in extents for chunk in chunks_of(extent, reading)]


def everything(data, root):
    """All that the order depends on."""
    extents, reading = plan(data, roots=DataRoots([str(root)]), chunk_bytes=3000)
    return [
        (extent.file.name, extent.file.size, extent.start, chunk.records.tolist(), chunk.columns)
        for extent in extents
        for chunk in chunks_of(extent, reading)
    ]


def records_of(chunks):
    """A dict a record, by role, with no None."""
    return [
        {role: values[index] for role, values in chunk.columns.items() if values[index] is not None}
        for chunk in chunks
        for index in range(len(chunk))
    ]


def read(*arguments, **keywords):
    return records_of(read_chunks(*arguments, **keywords))


def read_texts(*arguments, **keywords):
    return [record["text"] for record in read(*arguments, **keywords)]


def read_skipping(*arguments, **keywords):
    chunks = read_chunks(*arguments, on_error="skip", **keywords)
    return records_of(chunks), sum((chunk.counts for chunk in chunks), Counter())


def as_csv(records, **dialect):
    text = io.StringIO()
    writer = csv.DictWriter(text, list(records[0]), **dialect)
    writer.writeheader()
    writer.writerows(records)
    return text.getvalue()


def as_jsonl(records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


def as_table(records, suffix, rows=7):
    table, sink = pa.Table.from_pylist(records), io.BytesIO()
    if suffix == "parquet":
        pq.write_table(table, sink, row_group_size=rows)
    else:
        with (pa.ipc.new_file if suffix == "feather" else pa.ipc.new_stream)(sink, table.schema) as writer:
            writer.write_table(table, rows)
    return sink.getvalue()


def save(path, content):
    """Bytes and strings as they are. Records in the format and the compression that the name tells."""
    if isinstance(content, list):
        suffix, *packing = (suffix[1:] for suffix in path.suffixes)
        text = {
            "jsonl": as_jsonl,
            "json": lambda records: json.dumps(records, indent=1, ensure_ascii=False),
            "csv": as_csv,
            "tsv": lambda records: as_csv(records, delimiter="\t"),
            "txt": lambda records: "".join(record["text"] + "\n" for record in records),
        }.get(suffix)
        content = text(content).encode() if text else as_table(content, suffix)
        content = COMPRESS[path.suffix if packing else ""](content)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def documents(count, start=0):
    return [{"text": f"Document {at} says{' déjà vu' * (at % 7)}."} for at in range(start, start + count)]
