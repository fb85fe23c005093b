"""A job keeps the files that it started with, and a resume may go on among others."""

import gzip
import json
import logging
import os
import random
import shutil
from collections import Counter
from itertools import islice

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from batchwell import BatchDataset, DataError, SpecError
from tests.support.data import GPT2
from tests.support.jobs import content
from tests.support.servers import Server
from tests.support.sources import chunks_of, plan

SPEC = {"tokenizer": GPT2, "task": "causal", "max_length": 24, "batch_size": 8, "shuffle_window": 8192}
SHARDS, IDS_PER_SHARD = 8, 5000


def records_of(shard, count=100):
    """Every id is in one record of one shard, so the ids of batches tell what came twice or never."""
    lengths = random.Random(shard)
    return [
        {"input_ids": [shard * IDS_PER_SHARD + 16 * number + at + 1 for at in range(lengths.randint(2, 15))]}
        for number in range(count)
    ]


def write(folder, kind, shard, records=None):
    path, records = folder / f"{shard}.{kind}", records_of(shard) if records is None else records
    text = "".join(json.dumps(record) + "\n" for record in records).encode()
    if kind == "parquet":
        pq.write_table(pa.Table.from_pylist(records), path, row_group_size=20)
    else:
        path.write_bytes(gzip.compress(text, mtime=0) if kind.endswith("gz") else text)
    return path


def write_all(folder, kind):
    return [write(folder, kind, shard) for shard in range(SHARDS)]


def ids_of(records):
    return Counter(token for record in records for token in record["input_ids"])


def ids_in(batches, shards=None):
    spans = (batch["input_ids"][row, start:end] for batch in batches for row, start, end in batch.info.spans)
    ids = (token for span in spans for token in span.tolist())
    return Counter(token for token in ids if shards is None or token // IDS_PER_SHARD in shards)


def all_ids(shards):
    return ids_of(record for shard in shards for record in records_of(shard))


def resumed(server, state, allow=("files",), **spec):
    dataset = BatchDataset(server.address, **spec)
    dataset.load_state_dict(state, allow=allow)
    return dataset


@pytest.mark.parametrize(
    ("kind", "keywords"),
    [
        ("jsonl.gz", {"layout": "pack"}),
        ("jsonl.gz", {"layout": "concat", "isolate": False}),
        ("jsonl.gz", {"layout": "bucket", "order": "global"}),
        ("jsonl.gz", {"layout": "pad", "shuffle": False}),
        ("jsonl", {"layout": "pack"}),
        ("jsonl", {"layout": "concat", "isolate": False, "shuffle_window": 1 << 20}),
        ("parquet", {"layout": "pad"}),
        ("parquet", {"layout": "pack", "order": "global"}),
    ],
)
def test_no_record_of_another_shard_repeats_or_goes_missing(server, folder, kind, keywords, caplog):
    paths, spec = write_all(folder, kind), SPEC | {"data": str(folder)} | keywords
    given = list(islice(dataset := BatchDataset(server.address, **spec), 9))
    changes = [
        ("removed: .*/1", paths[1].unlink),
        ("changed: .*/0", lambda: write(folder, kind, 0, records_of(0, 300)[3:])),
        ("new: .*/8", lambda: write(folder, kind, 8)),
        ("changed: .*/5", lambda: write(folder, kind, 5, records_of(5, 30))),
    ]
    for words, change in changes:
        change()
        with pytest.raises(SpecError, match=rf'{words}\.{kind}(.|\n)*allow=\["files"\]'):
            resumed(server, dataset.state_dict(), [], **spec)
        with caplog.at_level(logging.WARNING, "batchwell"):
            dataset = resumed(server, dataset.state_dict(), **spec)
        given += islice(dataset, 2)
    rest = list(resumed(server, given[-2].info.state, [], **spec))
    assert content(rest[0]) == content(given.pop())
    ids, wanted = ids_in(given + rest, others := {2, 3, 4, 6, 7}), all_ids(others)
    # Where a row has cut a single token off a record, that token has no label, as always.
    lone = {one for one in wanted - ids if one - 1 in ids or one + 1 in ids if keywords["layout"] == "concat"}
    assert ids + Counter(lone) == wanted and len(lone) < 20
    assert not ids_in(given[9:] + rest, {1, 8})
    assert caplog.text.count("The source") == 4 and "again" not in caplog.text
    assert dataset.stats()["skipped_files"] == [f"{folder.name}/1.{kind}"]

    dataset.set_epoch(1)
    fresh = BatchDataset(server.address, **spec)
    fresh.set_epoch(1)
    second = list(dataset)
    assert ids_in(second, {8}) == all_ids([8])
    assert list(map(content, second)) == list(map(content, fresh))


@pytest.mark.parametrize("remedy", ["download", "exclude"])
def test_a_truncated_shard_costs_one_decision(server, folder, remedy):
    """It is long enough for its start to be read without a fault."""
    noise = random.Random(1)
    records = [record | {"id": noise.randbytes(500).hex()} for record in records_of(3, 300)]
    write_all(folder, "jsonl.gz")
    whole = (path := write(folder, "jsonl.gz", 3, records)).read_bytes()
    path.write_bytes(whole[: len(whole) * 3 // 4])
    spec, given = SPEC | {"data": str(folder), "layout": "pack", "shuffle_window": 1 << 15}, []
    with pytest.raises(DataError, match=rf'truncated.*exclude=\["{folder.name}/3.jsonl.gz"\].*allow='):
        given.extend(BatchDataset(server.address, **spec))
    assert len(given) > 5
    if remedy == "download":
        path.write_bytes(whole)
    else:
        spec["exclude"] = f"{folder.name}/3.jsonl.gz"
    # As a trainer loads it.
    dataset = BatchDataset(server.address, allow=["files"], **spec)
    dataset.load_state_dict(given[-3].info.state)
    given[-2:] = dataset
    assert ids_in(given, others := set(range(SHARDS)) - {3}) == all_ids(others)
    if remedy == "download":
        assert ids_in(given, {3}) == ids_of(records)
    assert len(dataset.stats()["skipped_files"]) == (remedy == "exclude")


def test_a_corrected_record_of_a_single_file_is_the_only_one_that_may_come_again(server, folder):
    records = records_of(0)
    spec = SPEC | {"data": write(folder, "jsonl", 0, records), "shuffle_window": 1 << 20, "layout": "pack"}
    given = list(islice(BatchDataset(server.address, **spec), 2))
    write(folder, "jsonl", 0, records := [{"input_ids": [9001, 9002]}, *records, {"input_ids": [9003, 9004]}])
    given += resumed(server, given[-1].info.state, ["files", "max_length"], **spec | {"max_length": 40})
    assert ids_in(given) == ids_of(records)


def test_a_source_of_a_mixture_keeps_its_place_and_its_sample(server, folder):
    for name, shards in {"a": range(4), "b": range(4, 8)}.items():
        (folder / name).mkdir()
        for shard in shards:
            write(folder / name, "jsonl.gz", shard)
    mixture = {"a": {"data": folder / "a", "epochs": 0.5}, "b": {"data": folder / "b", "epochs": 2}}
    whole = list(BatchDataset(server.address, mixture=mixture, **SPEC))
    (folder / "a" / "0.jsonl.gz").unlink()
    rest = list(resumed(server, whole[29].info.state, mixture=mixture, **SPEC))
    assert ids_in(whole[:30] + rest, range(1, 8)) == ids_in(whole, range(1, 8))


def test_with_nothing_cached_only_the_open_window_comes_again(server, folder, caplog):
    paths, spec = write_all(folder, "jsonl.gz"), SPEC | {"data": str(folder)}
    given = list(islice(BatchDataset(server.address, **spec), 50))
    in_global = list(islice(BatchDataset(server.address, order="global", **spec), 50))
    for path in paths[::2]:
        path.unlink()
    with Server("--workers", 1, data_root=server.data_root) as fresh:
        given += resumed(fresh, given[-1].info.state, **spec)
        again = list(resumed(fresh, in_global[-1].info.state, order="global", **spec))
    ids, wanted = ids_in(given, range(1, SHARDS, 2)), all_ids(range(1, SHARDS, 2))
    assert ids.keys() == wanted.keys() and ids.total() < 1.2 * wanted.total()
    assert ids_in(again) == wanted
    assert "starts its window again" in caplog.text and "starts its epoch again" in caplog.text


@pytest.mark.parametrize("kind", ["jsonl", "jsonl.gz"])
def test_a_rewrite_of_the_same_size_in_a_shard_that_was_not_reached_is_refused(server, folder, kind):
    spec = SPEC | {"data": str(folder), "shuffle": False}
    last = write_all(folder, kind)[-1]
    state, before = next(iter(BatchDataset(server.address, **spec))).info.state, last.stat()
    data = bytearray(last.read_bytes())
    data[data.index(b"5", len(data) // 2) if kind == "jsonl" else 4] += 1
    last.write_bytes(data)
    os.utime(last, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(SpecError, match=f"changed: {folder.name}/7.{kind}"):
        resumed(server, state, [], **spec)


def test_a_copy_resumes_and_one_too_large_to_compare_is_named(server, folder, caplog):
    small = write(folder, "jsonl", 0)
    (large := folder / "1.jsonl").write_bytes(small.read_bytes() * ((17 << 20) // small.stat().st_size))
    spec = SPEC | {"data": str(folder), "shuffle": False, "repeat": True}
    batches = list(islice(BatchDataset(server.address, **spec), 2))
    for path in (small, large):
        shutil.copyfile(path, folder / "copy")
        (folder / "copy").replace(path)
    assert content(next(iter(resumed(server, batches[0].info.state, [], **spec)))) == content(batches[1])
    [warning] = caplog.messages
    assert "1.jsonl" in warning and "0.jsonl" not in warning


def test_a_repair_that_no_checksum_sees_costs_no_record_of_another_shard(server, folder):
    def write_large(records):
        """Checksums are of sixteen pieces of it, and the records lie between the first two."""
        write(folder, "jsonl", 0, [filler(300_000), *records, filler(6_000_000)])

    def filler(size):
        return {"input_ids": [1, 2], "id": "x" * size}

    write_all(folder, "jsonl")
    write_large([{"input_ids": [1000] * 4}] * 50)
    spec = SPEC | {"data": str(folder), "layout": "pack", "shuffle_window": 1 << 24}
    given = list(islice(BatchDataset(server.address, **spec), 9))
    write_large([{"input_ids": [10] * 6}] * 50)
    with pytest.raises(SpecError, match=r'not in size(.|\n)*allow=\["files"\]'):
        next(iter(resumed(server, given[-1].info.state, [], **spec)))
    given += resumed(server, given[-1].info.state, **spec)
    assert ids_in(given, range(1, SHARDS)) == all_ids(range(1, SHARDS))


def test_a_paused_source_keeps_its_place_after_a_resume_that_changed_nothing(server, folder, caplog):
    def spec(weight):
        mixture = {"a": {"data": paths[0], "weight": 1}, "b": {"data": folder / "[1-7].*", "weight": weight}}
        return SPEC | {"mixture": mixture, "repeat": True, "shuffle_window": 1 << 20}

    paths, allow = write_all(folder, "jsonl.gz"), ["files", "weight"]
    given = list(islice(BatchDataset(server.address, **spec(9)), 40))
    given += islice(resumed(server, given[-1].info.state, allow, **spec(0)), 1)
    paths[1].unlink()
    given += islice(resumed(server, given[-1].info.state, allow, **spec(9)), 30)
    assert max(ids_in(given, range(1, SHARDS)).values()) == 1 and "window again" not in caplog.text


def test_a_new_file_and_a_chmod_change_nothing_for_a_live_job_across_a_failover(server, folder, caplog):
    paths = write_all(folder, "jsonl.gz")
    spec = SPEC | {"data": str(folder), "repeat": True, "batch_size": 256, "prefetch": 0}
    with Server("--workers", 1, data_root=server.data_root) as first:
        live, other = (
            iter(BatchDataset(one, **spec)) for one in ([first.address, server.address], server.address)
        )
        assert content(next(live)) == content(next(other))
        write(folder, "jsonl.gz", 8)
        (folder / "test.jsonl.zst").write_bytes(b"")
        (folder / "half.parquet").write_bytes(b"PAR1")
        for path in paths:
            path.chmod(0o444)
        first.process.kill()
        after_failover = 0
        while after_failover < 10:
            batch, wanted = next(live), next(other)
            assert content(batch) == content(wanted) and batch.info.state == wanted.info.state
            after_failover += "Lost" in caplog.text
            assert not ids_in([batch], {8})


def test_the_next_epoch_and_the_count_of_a_live_job_keep_its_files(server, folder):
    paths = write_all(folder, "jsonl")
    steps = len(list(dataset := BatchDataset(server.address, data=str(folder), **SPEC)))
    write(folder, "jsonl", 8)
    dataset.set_epoch(1)
    assert dataset.count() == steps and ids_in(dataset) == all_ids(range(SHARDS))
    paths[2].unlink()
    with pytest.raises(DataError, match=r"removed: .*/2.jsonl"):
        list(dataset)


def test_a_chmod_stops_no_reader(tmp_path):
    [extent], reading = plan(path := write(tmp_path, "jsonl", 0, [{"text": "a"}]))
    path.chmod(0o400)
    assert len(chunks_of(extent, reading)[0]) == 1


@pytest.mark.parametrize("name", ["9.jsonl.gz", "9.jsonl.ZST", "9.json"])
def test_a_failed_download_is_never_passed_in_silence(server, folder, name, caplog):
    write(folder, "jsonl.gz", 0)
    (folder / name).touch()
    (folder / "empty.jsonl").touch()
    spec = SPEC | {"data": str(folder)}
    with pytest.raises(DataError, match=f"No bytes are in {folder.name}/{name}, "):
        list(BatchDataset(server.address, **spec))
    for keywords, warns in (({"on_error": "skip"}, 1), ({"order": "legacy"}, 1), ({"exclude": name}, 0)):
        caplog.clear()
        assert ids_in(dataset := BatchDataset(server.address, **spec | keywords)) == all_ids([0])
        assert dataset.stats()["skipped_files"] == [f"{folder.name}/{name}"]
        assert caplog.text.count(name) == warns


def test_exclude_takes_globs_and_refuses_one_that_matches_nothing(server, folder):
    write_all(folder, "jsonl")
    spec = SPEC | {"data": str(folder)}
    assert ids_in(BatchDataset(server.address, exclude=["[1-6].jsonl", "7.*"], **spec)) == all_ids([0])
    with pytest.raises(SpecError, match=r'exclude has "jsonl"'):
        list(BatchDataset(server.address, exclude=["jsonl"], **spec))
    with pytest.raises(DataError, match="exclude leaves no file"):
        list(BatchDataset(server.address, exclude=["*"], **spec))


def test_a_state_takes_a_few_bytes_per_file_and_a_damaged_list_is_refused(server, folder):
    for number in range(500):
        (folder / f"part-{number:05}-of-00500.jsonl").write_text(f'{{"input_ids": [1, {number}]}}\n')
    spec = SPEC | {"data": str(folder)}
    state = next(iter(BatchDataset(server.address, **spec))).info.state
    fingerprint = json.loads(state["fingerprint"])
    assert len(fingerprint["listing"]) < 20 * 500
    for text in ("", "!", fingerprint["listing"][:-8]):
        with pytest.raises(SpecError, match="list of files is damaged"):
            resumed(server, state | {"fingerprint": json.dumps(fingerprint | {"listing": text})}, **spec)
