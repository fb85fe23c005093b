"""Parquet files whose rows are large, as with images: an open reader must not hold its row group."""

import os
import random
import tempfile
import tracemalloc
from contextlib import suppress
from functools import partial
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from batchwell_server.sources import reader
from batchwell_server.sources.formats import spill
from batchwell_server.sources.pool import ReaderPool
from batchwell_server.sources.reader import read_chunk
from tests.support.sources import chunks_of, plan, read_chunks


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


@pytest.fixture
def spilled(tmp_path, monkeypatch):
    """Gives the sizes of the temporary files that are open."""
    (folder := tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    monkeypatch.setattr(reader, "_pool", ReaderPool())
    monkeypatch.setattr(spill, "_sizes", type(spill._sizes)())

    def sizes():
        found = []
        for link in Path("/proc/self/fd").iterdir():
            with suppress(OSError):
                found += [link.stat().st_size] * os.readlink(link).startswith(str(folder))
        return found

    return sizes


def begin(path):
    [extent, *_], reading = plan(path, chunk_bytes=100_000)
    assert not read_chunk(extent, 0, reading).last
    return extent, reading


def texts_of(extent, reading):
    return [text for chunk in chunks_of(extent, reading) for text in chunk.columns["text"]]


def test_the_first_rows_of_small_pages_do_not_wait_for_their_whole_row_group(heavy, spilled):
    path, texts = heavy
    pq.write_table(pa.table({"text": texts * 3}), path, use_dictionary=False, write_batch_size=4)
    begun = begin(path)
    assert spilled() == []
    assert texts_of(*begun) == texts * 3


def test_values_that_repeat_are_not_all_decoded_at_once(heavy, spilled, monkeypatch):
    """The footer says 4 MB, and the values have 8."""
    path, texts = heavy
    pq.write_table(pa.table({"text": texts[:50] * 2}), path)
    monkeypatch.setattr(spill, "MAX_SPILL_BYTES", 6_000_000)
    begun = begin(path)
    assert spilled() == []
    assert texts_of(*begun) == texts[:50] * 2


def test_a_workers_temporary_files_have_a_limit_and_go_with_their_readers(heavy, spilled, monkeypatch):
    path, texts = heavy
    monkeypatch.setattr(spill, "MAX_SPILLED_BYTES", 20_000_000)
    for _ in range(2):
        begun = [begin(path) for _ in range(4)]
        assert len(spilled()) == 2
        assert texts_of(*begun[-1]) == texts
        reader._pool = ReaderPool()
        assert spilled() == []


def test_the_last_room_on_the_disk_is_left_to_others(heavy, spilled, monkeypatch):
    monkeypatch.setattr(spill, "_LEFT_FREE_BYTES", 1 << 60)
    begun = begin(heavy[0])
    assert spilled() == []
    assert texts_of(*begun) == heavy[1]
