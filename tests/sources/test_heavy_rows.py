"""Parquet files whose rows are large, as with images: an open reader must not hold its row group."""

import random
import tempfile
import tracemalloc
from functools import partial

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from batchwell_server.sources.reader import read_chunk
from tests.support.sources import plan, read_chunks


@pytest.fixture
def heavy(tmp_path):
    """One row group of 8 MB, in one page."""
    rng = random.Random(0)
    texts = [rng.randbytes(40_000).hex() for _ in range(100)]
    pq.write_table(pa.table({"text": texts}), tmp_path / "a.parquet", use_dictionary=False)
    return tmp_path / "a.parquet", texts


def test_an_open_reader_holds_little_of_its_row_group(heavy):
    [extent, *_], reading = plan(heavy[0], chunk_bytes=100_000)
    before = pa.total_allocated_bytes()
    tracemalloc.start()
    assert not read_chunk(extent, 0, reading).last
    held = tracemalloc.get_traced_memory()[0] + pa.total_allocated_bytes() - before
    tracemalloc.stop()
    assert held < 2_000_000


@pytest.mark.parametrize("disk_is_full", [False, True])
def test_every_row_comes_once(heavy, monkeypatch, disk_is_full):
    path, texts = heavy
    if disk_is_full:
        monkeypatch.setattr(tempfile, "TemporaryFile", partial(open, "/dev/full", "w+b"))
    assert [
        text for chunk in read_chunks(path, chunk_bytes=100_000) for text in chunk.columns["text"]
    ] == texts
