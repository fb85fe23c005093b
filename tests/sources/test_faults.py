"""Broken and oversized input names its file and its cause."""

import gzip
import os
import random
import subprocess
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from batchwell.errors import DataError, SpecError
from batchwell_server.sources import listing
from batchwell_server.sources.content import zstd
from batchwell_server.sources.limits import MAX_RECORD_BYTES
from batchwell_server.sources.reader import read_chunk
from tests.support.sources import COMPRESS, as_jsonl, documents, plan, read, read_skipping, save

LFS = "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n"


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz"])
@pytest.mark.parametrize(
    ("line", "reason", "cause"),
    [
        (b'{"text": "a', "unreadable", "not valid JSON"),
        (b'{"text": "a"} {"text": "b"}', "unreadable", "not valid JSON"),
        (b'{"text": "\xe9"}', "unreadable", "not valid UTF-8"),
        (rb'{"text": "\ud83d"}', "unreadable", "half of a surrogate pair"),
        (b'{"text": 5}', "wrong_shape", "a number, not a string"),
        (b'{"title": "a"}', "wrong_shape", 'has no "text" .*"title"'),
        (b"null", "wrong_shape", "null, not an object"),
        (b'{"text": ' + b"[" * 100_000, "too_large", "nested deeper"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_broken_line_is_named_or_counted(tmp_path, name, line, reason, cause):
    data = as_jsonl(documents(40)).encode() + b"\n" + line + b"\n" + as_jsonl(documents(5, 40)).encode()
    path = save(tmp_path / name, gzip.compress(data) if name.endswith(".gz") else data)
    with pytest.raises(DataError, match=f"{name}, line 42: .*{cause}"):
        read(path, chunk_bytes=1000)
    assert read_skipping(path, chunk_bytes=1000) == (documents(45), {"read": 46, f"skipped.{reason}": 1})


@pytest.mark.parametrize("first", ['{"text": "a', "[broken", "# comment", "{"])
def test_a_broken_first_line_can_be_skipped_too(tmp_path, first):
    path = save(tmp_path / "a.jsonl", f"{first}\n{as_jsonl(documents(5))}")
    with pytest.raises(DataError, match=r"a\.jsonl, line 1: this is not valid JSON"):
        read(path)
    assert read_skipping(path) == (documents(5), {"read": 6, "skipped.unreadable": 1})


@pytest.mark.parametrize(
    ("row", "cause"), [("a, b,2", "has 3 values"), ("a", "has 1 value"), ('"a,2', "quoting")]
)
def test_a_broken_row_of_a_table_costs_only_itself(tmp_path, row, cause):
    path = save(tmp_path / "a.csv", f'text,id\n"x\ny",1\n{row}\nz,3\n')
    with pytest.raises(DataError, match=rf"a\.csv, line 4: .*{cause}"):
        read(path)
    counts = {"read": 3, "skipped.unreadable": 1, "unused.id": 2}
    assert read_skipping(path) == ([{"text": "x\ny"}, {"text": "z"}], counts)


def test_invalid_utf8_in_parquet_names_its_row(tmp_path):
    pq.write_table(
        pa.table({"text": pa.array([b"a", b"\xff", b"c"]).view(pa.string())}), tmp_path / "a.parquet"
    )
    with pytest.raises(DataError, match=r"a\.parquet, row 2: .*not valid UTF-8"):
        read(tmp_path / "a.parquet")
    assert read_skipping(tmp_path / "a.parquet")[0] == [{"text": "a"}, {"text": "c"}]


@pytest.mark.parametrize("lost", [3, 200])
@pytest.mark.parametrize(
    "suffix", [*(f"jsonl{one}" for one in COMPRESS if one), "json", "parquet", "feather"]
)
def test_a_truncated_file_is_never_taken_for_a_whole_one(tmp_path, suffix, lost):
    path = save(tmp_path / f"a.{suffix}", documents(300))
    save(path, path.read_bytes()[:-lost])
    with pytest.raises(DataError, match=rf"a\.{suffix}.*truncated"):
        read(path, on_error="skip")


@pytest.mark.parametrize("suffix", ["jsonl", "jsonl.gz", "jsonl.zst", "json", "csv", "parquet", "arrow"])
def test_random_damage_gives_records_or_a_data_error(tmp_path, suffix):
    path, randomness = save(tmp_path / f"a.{suffix}", documents(30)), random.Random(0)
    whole, refusals = path.read_bytes(), []
    for _ in range(100):
        damaged = bytearray(whole)
        damaged[randomness.randrange(len(whole))] = randomness.randrange(256)
        try:
            assert all(isinstance(record["text"], str) for record in read(save(path, bytes(damaged))))
        except DataError as error:
            refusals.append(str(error))
    assert refusals
    assert all(path.name in refusal for refusal in refusals)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.jsonl", LFS, "Git LFS pointer.*git lfs pull"),
        ("a.parquet", LFS, "Git LFS pointer"),
        ("a.txt.gz", LFS, "Git LFS pointer"),
        ("a.parquet", b"PAR1\x15" + bytes(50) + b"\x20\0\0\0PAR1", "Parquet file is damaged"),
        ("a.parquet", "text\na\n", "does not begin as a parquet file"),
        ("a.csv", b"PK\x03\x04", "zip archive or a spreadsheet"),
        ("a.csv", "<!DOCTYPE html>\n<html>", "a web page"),
        ("a.csv", "text,text\na,b\n", 'two columns named "text"'),
        ("a.json", '[\n{"text": "a"}\n{"text": "b"},\n]', "line 3: this is not valid JSON"),
        ("a.dat", "hello", "unknown. Pass format="),
    ],
)
def test_a_file_that_is_not_what_it_seems_is_named(tmp_path, name, content, cause):
    with pytest.raises(DataError, match=f"{name}.*{cause}"):
        read(save(tmp_path / name, content), on_error="skip")


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.csv", "a.txt", "a.jsonl.gz"])
def test_an_empty_file_has_no_records(tmp_path, name):
    assert read(save(tmp_path / name, "")) == read(save(tmp_path / name, "\n\n")) == []


@pytest.mark.parametrize("keywords", [{"format": "jsnol"}, {"encoding": "utf-9"}, {"encoding": "base64"}])
def test_an_unknown_format_or_encoding_is_refused(tmp_path, keywords):
    with pytest.raises(SpecError, match=f"Unknown {next(iter(keywords))}"):
        plan(save(tmp_path / "a.jsonl", documents(1)), **keywords)


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz", "a.parquet"])
@pytest.mark.parametrize("change", ["edited", "replaced", "removed"])
def test_a_file_that_changes_during_a_run_is_named(tmp_path, name, change):
    path = save(tmp_path / name, documents(50))
    extents, reading = plan(path, chunk_bytes=200)
    read_chunk(extents[0], 0, reading)
    if change == "edited":
        save(path, path.read_bytes()[::-1])
        os.utime(path, (1, 1))
    elif change == "replaced":
        save(tmp_path / "new", path.read_bytes()).replace(path)
    else:
        path.unlink()
    with pytest.raises(DataError, match=f"{name} changed or was removed"):
        read_chunk(*((extents[1], 0) if extents[0].file.single_chunk else (extents[0], 1)), reading)


def bomb(head, filler):
    """A gzip file of a few megabytes that holds 4 GiB."""
    return gzip.compress(head) + gzip.compress(filler * ((8 << 20) // len(filler))) * 512


def test_bombs_are_refused_in_bounded_memory_and_time(tmp_path):
    save(tmp_path / "line.jsonl.gz", bomb(b'{"text": "', b"a"))
    save(tmp_path / "array.json.gz", bomb(b'[{"text": "', b"a"))
    save(tmp_path / "spaces.json.gz", bomb(b"[", b" "))
    save(tmp_path / "cell.csv.gz", bomb(b'text,id\n"', b"a" * 999 + b"\n"))
    script = """
import pathlib, resource, sys
from batchwell.errors import DataError
from tests.support.sources import read
resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
for path in pathlib.Path(sys.argv[1]).iterdir():
    try:
        read(path)
    except DataError as error:
        assert path.name in str(error) and "limit of 64 MiB" in str(error), error
    else:
        sys.exit(f"{path.name} was read")
print(pathlib.Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])
"""
    done = subprocess.run([sys.executable, "-c", script, tmp_path], capture_output=True, text=True)
    assert not done.returncode, done.stderr
    assert int(done.stdout) < 800 << 10


@pytest.mark.parametrize("name", ["a.jsonl", "a.txt.zst", "a.arrow"])
def test_a_record_above_the_limit_can_be_skipped(tmp_path, name):
    path = save(tmp_path / name, [{"text": "a"}, {"text": "b" * (MAX_RECORD_BYTES + 500_000)}, {"text": "c"}])
    assert read_skipping(path) == ([{"text": "a"}, {"text": "c"}], {"read": 3, "skipped.too_large": 1})


def test_an_archive_that_needs_a_huge_window_is_refused(tmp_path):
    with zstd.open(
        tmp_path / "a.txt.zst", "wb", options={zstd.CompressionParameter.window_log: 28}
    ) as archive:
        archive.write(b"a\n")
    with pytest.raises(DataError, match="window above the limit of 128 MiB"):
        read(tmp_path / "a.txt.zst")


def test_too_many_files_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(listing, "MAX_FILES", 3)
    for name in "abcd":
        save(tmp_path / f"{name}.txt", "a")
    with pytest.raises(DataError, match="more than 3 files"):
        plan(tmp_path)
