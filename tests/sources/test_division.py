"""However a file is cut into extents and chunks, every record comes once."""

import json
import os
import random
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from batchwell.errors import DataError
from batchwell_server.sources import content, listing, pool, reader
from batchwell_server.sources.formats import lines
from batchwell_server.sources.reader import read_chunk
from tests.support.sources import (
    COMPRESS,
    as_jsonl,
    as_table,
    chunks_of,
    documents,
    plan,
    read,
    read_chunks,
    records_of,
    save,
)

SUFFIXES = ("jsonl", "json", "csv", "tsv", "txt", "parquet", "arrow", "feather")

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=25)
awkward = st.text(st.sampled_from('ab ,;|\t\n\r"\\{}[]é語😀\u2028\x85'), max_size=60).map("x{}x".format)


@pytest.mark.parametrize("packing", COMPRESS)
@pytest.mark.parametrize("suffix", SUFFIXES)
def test_every_format_in_every_compression_gives_the_same_records(tmp_path, suffix, packing):
    path = save(tmp_path / f"data.{suffix}{packing}", documents(100))
    assert read(path) == read(path, chunk_bytes=200) == documents(100)


@pytest.mark.parametrize(
    "name", ["a.jsonl", "a.jsonl.gz", "a.json", "a.csv", "a.tsv", "a.parquet", "a.arrow"]
)
@seeded
@given(texts=st.lists(awkward, min_size=1, max_size=30), chunk_bytes=st.integers(1, 300))
def test_any_cut_gives_every_record_once(tmp_path_factory, name, texts, chunk_bytes):
    path = save(tmp_path_factory.mktemp("cut") / name, [{"id": "7", "text": text} for text in texts])
    chunks = read_chunks(path, chunk_bytes=chunk_bytes)
    assert records_of(chunks) == [{"text": text} for text in texts]
    numbers = [number for chunk in chunks for number in chunk.records]
    assert numbers == read_chunks(path)[0].records.tolist() == sorted(set(numbers))


@seeded
@given(
    parts=st.lists(st.sampled_from(["é", "word ", "\n", "\r\n", "\n\n", " \n"]), max_size=60),
    mark=st.sampled_from(["", "\ufeff"]),
    chunk_bytes=st.integers(1, 40),
)
def test_a_line_is_numbered_by_the_offset_of_its_first_byte(tmp_path_factory, parts, mark, chunk_bytes):
    path = save(tmp_path_factory.mktemp("cut") / "a.txt", mark + "".join(parts))
    expected, offset = {}, 0
    for line in path.read_bytes().splitlines(keepends=True):
        if line.decode("utf-8-sig").strip():
            expected[offset] = line.decode("utf-8-sig").rstrip("\r\n")
        offset += len(line)
    chunks = read_chunks(path, chunk_bytes=chunk_bytes)
    assert [number for chunk in chunks for number in chunk.records] == list(expected)
    assert [record["text"] for record in records_of(chunks)] == list(expected.values())


@pytest.mark.parametrize("name", ["a.jsonl.gz", "a.json", "a.csv", "a.parquet", "a.arrow"])
def test_chunks_are_the_same_in_any_order_of_asking(tmp_path, name):
    extents, reading = plan(save(tmp_path / name, documents(100)), chunk_bytes=300)
    expected = [records_of([chunk]) for chunk in chunks_of(extents[0], reading)]
    assert len(expected) > 8
    assert all(len(as_jsonl(records).encode()) > 150 for records in expected[:-1])
    for index in random.Random(0).choices(range(len(expected) + 2), k=60):
        chunk = read_chunk(extents[0], index, reading)
        assert records_of([chunk]) == [*expected, [], []][index]
        assert chunk.last == (index >= len(expected) - 1)


@pytest.mark.parametrize(
    ("name", "firsts"),
    [
        ("a.jsonl", [0, 1010, 2000, 3000]),
        ("a.jsonl.gz", [0, 1010, 2090, 3110]),
        ("a.json", [0, 17, 33, 49]),
        ("a.csv", [0, 25, 48]),
        ("a.parquet", [0, 22, 43]),
    ],
)
def test_chunk_borders_never_change(tmp_path, name, firsts):
    chunks = read_chunks(save(tmp_path / name, documents(60)), chunk_bytes=1000)
    assert [chunk.records[0] for chunk in chunks] == firsts


def test_the_borders_of_record_batches_do_not_move_chunks(tmp_path):
    paths = [
        save(tmp_path / f"{rows}.arrow", as_table(documents(200), "arrow", rows)) for rows in (1, 13, 500)
    ]
    borders = [[chunk.records.tolist() for chunk in read_chunks(path, chunk_bytes=333)] for path in paths]
    assert borders[0] == borders[1] == borders[2]


def test_a_large_parquet_file_divides_between_its_row_groups(tmp_path):
    extents, reading = plan(save(tmp_path / "a.parquet", documents(1000)), chunk_bytes=128)
    chunks = [chunks_of(extent, reading) for extent in extents]
    assert sum(any(map(len, some)) for some in chunks) > 4
    assert [number for some in chunks for chunk in some for number in chunk.records] == list(range(1000))


@pytest.fixture
def fetched(monkeypatch):
    sizes, fetch = [], content.fetch

    def counted(*arguments):
        sizes.append(len(data := fetch(*arguments)))
        return data

    monkeypatch.setattr(content, "fetch", counted)
    monkeypatch.setattr(lines, "fetch", counted)
    return sizes


def test_a_huge_line_is_not_read_again_by_each_extent_under_it(tmp_path, fetched):
    records = [{"text": "a"}, {"text": "b" * 8_000_000}, {"text": "c"}]
    assert read(save(tmp_path / "a.jsonl", records), chunk_bytes=64 << 10) == records
    assert sum(fetched) < 4 * 8_000_000


def test_extents_that_are_read_in_turn_are_read_once_and_hold_no_descriptor(tmp_path, fetched):
    records = [{"text": random.Random(at).randbytes(500).hex()} for at in range(300)]
    for number in range(8):
        save(tmp_path / f"{number}.jsonl.zst", records)
    extents, reading = plan(tmp_path, chunk_bytes=10_000)
    descriptors = len(os.listdir("/dev/fd"))
    assert all(len(read_chunk(extent, 0, reading)) for extent in extents)
    fetched.clear()
    assert all(len(read_chunk(extent, index, reading)) for index in range(1, 25) for extent in extents)
    assert len(os.listdir("/dev/fd")) <= descriptors
    assert sum(fetched) < sum(extent.file.size for extent in extents)


def test_a_full_pool_changes_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(pool, "MAX_READERS", 2)
    monkeypatch.setattr(reader, "_pool", pool.ReaderPool())
    for number in range(5):
        save(tmp_path / f"{number}.jsonl.gz", documents(40, number * 40))
    extents, reading = plan(tmp_path, chunk_bytes=200)
    expected = [records_of(chunks_of(extent, reading)[:5]) for extent in extents]
    turns = [[read_chunk(extent, index, reading) for extent in extents] for index in range(5)]
    assert list(map(records_of, zip(*turns, strict=True))) == expected
    assert len(reader._pool._returned_at) == 2


def test_among_very_many_files_one_of_another_form_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(listing, "_SNIFFED_FILES", 2)
    for name in "ab":
        save(tmp_path / f"{name}.jsonl", documents(20))
    save(tmp_path / "c.jsonl", json.dumps(documents(20), indent=1))
    with pytest.raises(DataError, match=r"c\.jsonl is not saved like the other files"):
        read(tmp_path, chunk_bytes=128)


def test_listing_local_files_imports_no_heavy_library(tmp_path):
    save(tmp_path / "a.parquet", documents(3))
    script = (
        "import sys; from batchwell_server.sources.listing import *; import batchwell_server.sources.reader\n"
        "list_source(Source(data=('.',)), DataRoots(['.']), 128)\n"
        "assert not {'pyarrow', 'fsspec', 'requests'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
