"""Each chunk of a long extent tells how much of the extent has been read. The order depends on that."""

import gzip
import itertools
import lzma
import zlib

import numpy as np
import pytest

from batchwell_server.sources.content import compression_of
from tests.support.jobs import sentences
from tests.support.sources import COMPRESS, as_jsonl, read, read_chunks, save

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


def content_of(stored):
    """All that can be decompressed of a gzip file that is cut off."""
    size = 0
    while stored:
        size += len((member := zlib.decompressobj(31)).decompress(stored))
        stored = member.unused_data
    return size


@pytest.mark.parametrize("members", [1, 400])
def test_progress_in_an_archive_is_a_fact_of_the_file(tmp_path, members):
    """So it is the same under every version of Python, whose readers buffer different amounts."""
    parts = (as_jsonl(RECORDS[start : start + 4000 // members]) for start in range(0, 4000, 4000 // members))
    stored = b"".join(gzip.compress(part.encode()) for part in parts)
    chunks = read_chunks(save(tmp_path / "a.jsonl.gz", stored), chunk_bytes=50_000)
    fed = [*range(4096, len(stored), 4096), len(stored)]
    given = [content_of(stored[:stop]) for stop in fed]
    assert len(chunks) > 10 and sum(chunk.size for chunk in chunks) == given[-1]
    for chunk, following in itertools.pairwise(chunks):
        step = np.searchsorted(given, end := following.records[0])
        # The ratio is taken at the end of the step, or of a member in it.
        assert chunk.progress >= end * fed[step] / given[step] / len(stored) * (1 - 1e-12)
        assert chunk.progress <= (fed[step] if members > 1 else end * fed[step] / given[step] + 1e-6) / len(
            stored
        )


def test_zeros_may_follow_the_members_of_a_gzip_file(tmp_path):
    members = [
        gzip.compress(as_jsonl([record]).encode()) + bytes(5000 * (n % 2))
        for n, record in enumerate(RECORDS[:9])
    ]
    assert read(save(tmp_path / "a.jsonl.gz", b"".join(members) + bytes(9))) == RECORDS[:9]


def test_a_reader_is_charged_the_memory_that_its_archive_states():
    heads = [lzma.compress(b"a", preset=preset) for preset in (0, 6)] + [COMPRESS[".zst"](bytes(9 << 20))]
    assert [compression_of(head).lookback_bytes for head in heads] == [256 << 10, 8 << 20, 512 << 10]
