"""Each chunk of a long extent tells how much of the extent has been read. The order depends on that."""

import itertools
import json
import zlib

import numpy as np
import pytest

from tests.support.jobs import sentences
from tests.support.sources import as_jsonl, read_chunks, save

RECORDS = [{"text": text} for text in sentences(12_000, longest=60)]
COMPRESSED = ["a.jsonl.gz", "a.jsonl.zst", "a.jsonl.xz", "a.csv.gz", "a.json.zst"]


@pytest.mark.parametrize(
    "name", [*COMPRESSED, "a.csv", "a.json", "a.parquet", "a.arrow", "a.feather", "utf-16"]
)
def test_progress_is_near_the_share_of_records_that_was_read(tmp_path, name):
    if name == "utf-16":
        path = save(tmp_path / "a.jsonl", as_jsonl(RECORDS).encode(name))
    else:
        path = save(tmp_path / name, RECORDS)
    chunks = read_chunks(path, chunk_bytes=128 << 10, first_parts=4)
    shares = np.cumsum(list(map(len, chunks))) / len(RECORDS)
    assert len(chunks) > 15 and 3.5 < len(chunks[4]) / len(chunks[3]) < 4.5
    assert [chunk.progress for chunk in chunks[:-1]] == pytest.approx(shares[:-1], rel=0.2)


def test_progress_in_an_archive_is_a_fact_of_the_file(tmp_path):
    """So it is the same under every version of Python, whose readers buffer different amounts."""
    stored = save(tmp_path / "a.jsonl.gz", RECORDS).read_bytes()
    inflate = zlib.decompressobj(31).decompress
    fed = [min(start + 4096, len(stored)) for start in range(0, len(stored), 4096)]
    given = np.cumsum([len(inflate(stored[start:stop])) for start, stop in itertools.pairwise([0, *fed])])
    chunks = read_chunks(tmp_path / "a.jsonl.gz", chunk_bytes=50_000)
    assert given[-1] == sum(len(json.dumps(record)) + 1 for record in RECORDS) and len(chunks) > 30
    for chunk, following in itertools.pairwise(chunks):
        step = np.searchsorted(given, end := following.records[0])
        assert chunk.progress == end * fed[step] / given[step] / len(stored)
