"""Pairs that megatron-core's own builder has written."""

import random
import struct
from collections import Counter
from itertools import islice
from pathlib import Path

import numpy as np
import pytest

from batchwell import BatchDataset, DataError
from batchwell_server.sources import places
from batchwell_server.sources.formats import megatron
from batchwell_server.sources.roots import DataRoots
from tests.support.data import GPT2, reference, write_jsonl
from tests.support.hosts import WebHost
from tests.support.jobs import sentences
from tests.support.megatron import EOD, IndexedDatasetBuilder, write_pair
from tests.support.sources import chunks_of, plan, read_chunks, records_of

SPEC = {"tokenizer": GPT2, "task": "causal", "max_length": 512, "batch_size": 16}


def documents(count, seed=0, largest=50000):
    rng = random.Random(seed)
    return [rng.choices(range(largest), k=rng.choice([2, 3, 9, 40, 300])) for _ in range(count)]


def read(*arguments, **keywords):
    return [record["input_ids"] for record in records_of(read_chunks(*arguments, **keywords))]


def examples(batches):
    for batch in batches:
        for origin, (row, start, end) in zip(batch.info.origins, batch.info.spans, strict=True):
            yield origin, batch["input_ids"][row, start:end].tolist()


@pytest.mark.parametrize("sentence", [None, 7])
@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.int16, np.uint16, np.int32, np.int64])
def test_every_document_is_read_once_however_the_file_is_divided(dtype, sentence, tmp_path, monkeypatch):
    monkeypatch.setattr(megatron, "_PAGE_ENTRIES", 8)
    stored = [[], *documents(60, largest=min(np.iinfo(dtype).max, 200_000)), [], [], [5], []]
    prefix = write_pair(tmp_path / "corpus", stored, dtype, sentence)
    for chunk_bytes in (97, 1024, 1 << 20):
        chunks = read_chunks(prefix, chunk_bytes=chunk_bytes)
        assert [record["input_ids"] for record in records_of(chunks)] == stored
        assert [number for chunk in chunks for number in chunk.records] == list(range(len(stored)))


def test_merged_pairs_and_an_empty_one_are_read(tmp_path):
    builder = IndexedDatasetBuilder(str(tmp_path / "merged.bin"), np.uint16)
    for seed in (1, 2):
        builder.add_index(write_pair(tmp_path / f"part{seed}", documents(9, seed), sentence=5))
    builder.finalize(str(tmp_path / "merged.idx"))
    assert read(tmp_path / "merged", chunk_bytes=200) == documents(9, 1) + documents(9, 2)
    assert read(write_pair(tmp_path / "empty", [])) == []


@pytest.mark.parametrize("name", ["", "*", "*.bin", "*.idx", "web.?_text_document", "**/*.bin"])
def test_pairs_are_found_by_folder_glob_or_prefix(name, tmp_path):
    (folder := tmp_path / "corpus").mkdir()
    for seed in (1, 2):
        write_pair(folder / f"web.{seed}_text_document", documents(3, seed))
    (folder / "README.md").write_text("About")
    assert read(f"{folder}/{name}", roots=DataRoots([str(tmp_path)])) == documents(3, 1) + documents(3, 2)


def test_beside_other_data_a_pair_is_read_only_when_it_is_named(tmp_path):
    (folder := tmp_path / "corpus").mkdir()
    prefix = write_pair(folder / "a", documents(3))
    write_jsonl(folder / "a.jsonl", [{"input_ids": [1, 2]}])
    assert read(folder) == [[1, 2]]
    assert read(folder, format="megatron") == documents(3)
    assert read(f"{prefix}.bin") == read(f"{prefix}.idx") == documents(3)


def test_a_remote_extent_fetches_only_its_part_of_both_files(tmp_path, monkeypatch):
    monkeypatch.setattr(megatron, "_PAGE_ENTRIES", 64)
    stored = [ids[:9] for ids in documents(6000)]
    write_pair(tmp_path / "corpus", stored)
    fetched = Counter()

    def fetch(file, start, stop):
        fetched[file.name] += stop - start
        return places.fetch(file, start, stop)

    with WebHost(tmp_path) as host:
        extents, reading = plan("corpus", roots=DataRoots([host.url]), chunk_bytes=1024)
        chunks_of(extents[0], reading)  # Which detects the shape.
        monkeypatch.setattr(megatron, "fetch", fetch)
        [chunk] = chunks_of(extents[40], reading)
    assert chunk.columns["input_ids"] == [stored[number] for number in chunk.records] and len(chunk) > 50
    assert all(0 < fetched[file.name] < file.stat().st_size / 20 for file in tmp_path.iterdir())


def overwrite(offset, data):
    return lambda old: old[:offset] + data + old[offset + len(data) :]


@pytest.mark.parametrize(
    ("suffix", "damage", "message"),
    [
        (".bin", lambda old: old[:-2], r"corpus.bin has [\d,]+ bytes, and corpus.idx describes .* truncated"),
        (".bin", lambda old: old * 2, "belongs to another pair"),
        (".bin", None, "corpus.idx has no corpus.bin beside it|Megatron's index, not the data"),
        (".idx", None, "corpus.bin has no corpus.idx beside it"),
        (".idx", lambda old: b"", "does not begin as Megatron's index does"),
        (".idx", lambda old: old[:-8], "by its header it should have"),
        (".idx", overwrite(0, b"TNTIDX"), "does not begin as"),
        (".idx", overwrite(9, b"\2"), "the version 2"),
        (".idx", overwrite(17, b"\7"), "type code is 7"),
        (".idx", overwrite(17, b"\4"), "belongs to another pair"),
        (".idx", overwrite(18, b"\xff" * 8), "by its header"),
        (".idx", overwrite(34 + 4 * 50, struct.pack("<i", 1)), "lengths after sequence .* don't fit"),
        (".idx", overwrite(34 + 4 * 100 + 8 * 50, struct.pack("<q", 1 << 50)), "corpus.idx is damaged"),
        (".idx", overwrite(34 + 4 * 100 + 8 * 50, struct.pack("<q", -4)), "corpus.idx is damaged"),
        (".idx", overwrite(34 + 12 * 100 + 8 * 50, struct.pack("<q", 3)), "corpus.idx is damaged"),
        (".idx", overwrite(34 + 12 * 100 + 8 * 100, struct.pack("<q", 99)), "don't cover its sequences"),
    ],
)
@pytest.mark.parametrize("format", ["", "megatron"])
def test_a_damaged_pair_is_a_clear_error(format, suffix, damage, message, tmp_path):
    (folder := tmp_path / "data").mkdir()
    file = Path(write_pair(folder / "corpus", documents(100)) + suffix)
    file.write_bytes(damage(file.read_bytes())) if damage else file.unlink()
    with pytest.raises(DataError, match=message):
        read(folder, roots=DataRoots([str(folder)]), chunk_bytes=1024, format=format, on_error="skip")


def test_one_shard_without_its_index_and_a_multimodal_pair_are_refused(tmp_path):
    for name in "ab":
        write_pair(tmp_path / name, documents(3))
    (tmp_path / "b.idx").unlink()
    with pytest.raises(DataError, match=r"b\.bin has no b\.idx"):
        read(tmp_path / "*.bin")
    with pytest.raises(DataError, match="multimodal"):
        read(write_pair(tmp_path / "c", documents(3), multimodal=True))


def test_shards_reach_the_ranks_token_for_token_and_resume(server, folder):
    stored = {f"{folder.name}/{seed}.bin": documents(200, seed) for seed in range(3)}
    for name, some in stored.items():
        write_pair(server.data_root / name[:-4], some, np.int32, sentence=16)
    spec = SPEC | {"data": folder, "layout": "pack", "batch_size": 2, "shuffle_window": 1 << 15}
    first = [list(islice(BatchDataset(server.address, **spec, rank=r, world_size=2), 5)) for r in (0, 1)]
    rest = BatchDataset(server.address, **spec)
    rest.load_state_dict(first[0][-1].info.state)
    seen = sorted((one.file, one.record, ids) for one, ids in examples([*first[0], *first[1], *rest]))
    assert seen == [(name, number, ids) for name, some in stored.items() for number, ids in enumerate(some)]


def test_a_pair_mixes_with_raw_text(server, folder):
    texts, stored = sentences(30), documents(30)
    mixture = {
        "old": {"data": write_pair(folder / "old", stored), "weight": 1},
        "new": {"data": write_jsonl(folder / "new.jsonl", [{"text": text} for text in texts]), "weight": 1},
    }
    seen = list(examples(islice(BatchDataset(server.address, **SPEC, mixture=mixture, repeat=True), 3)))
    encoded = [[*reference(GPT2).encode(text), EOD] for text in texts]
    assert Counter(origin.source for origin, _ in seen) == {"old": 24, "new": 24}
    assert all(ids == stored[one.record] if one.source == "old" else ids in encoded for one, ids in seen)


def test_a_new_index_for_the_same_tokens_is_not_served_from_the_cache(server, folder):
    spec = SPEC | {"data": write_pair(folder / "a", [[1, 2, 3, 4], [5, 6]]), "shuffle": False}
    assert [ids for _, ids in examples(BatchDataset(server.address, **spec))] == [[1, 2, 3, 4], [5, 6]]
    Path(write_pair(folder / "b", [[1, 2], [3, 4, 5, 6]]) + ".idx").replace(folder / "a.idx")
    assert [ids for _, ids in examples(BatchDataset(server.address, **spec))] == [[1, 2], [3, 4, 5, 6]]


def test_the_ids_of_another_tokenizer_are_refused(server, folder):
    data = write_pair(folder / "other", [[1, 2], [3, 128000]], np.int32)
    with pytest.raises(DataError, match=r"other.bin, document 1: .* 128000.* another tokenizer"):
        list(BatchDataset(server.address, **SPEC, data=data))
