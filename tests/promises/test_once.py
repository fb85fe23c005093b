"""Follow every token, with no help from `info`, through ranks, formats, resumes and other batch shapes."""

import gzip
import json
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from batchwell import BatchDataset
from tests.support.data import GPT2, write_jsonl
from tests.support.jobs import LAYOUTS, content, numbered_records, ranks, steps, trained_ids

RECORDS = numbered_records(400)
ALL_IDS = [token for record in RECORDS for token in record["input_ids"]]
SPEC = {"tokenizer": GPT2, "task": "causal", "max_length": 32, "batch_size": 2, "shuffle_window": 4096}


@pytest.fixture(scope="module", params=["streaming", "global"])
def spec(server, request):
    """A folder whose files divide in every way that there is. It is about eight windows."""
    folder = server.data_root / f"once-{request.param}"
    folder.mkdir()
    write_jsonl(folder / "a.jsonl", RECORDS[:150])
    lines = "".join(json.dumps(record) + "\n" for record in RECORDS[150:250])
    (folder / "b.jsonl.gz").write_bytes(gzip.compress(lines.encode()))
    (folder / "c.json").write_text(json.dumps(RECORDS[250:320]))
    write_jsonl(folder / "d.jsonl", RECORDS[320:322])
    write_jsonl(folder / "e.jsonl", [])
    pq.write_table(pa.Table.from_pylist(RECORDS[322:]), folder / "f.parquet", row_group_size=20)
    return SPEC | {"data": str(folder), "order": request.param}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("world_size", [1, 2, 3, 8])
def test_every_token_arrives_exactly_once(server, spec, layout, world_size):
    batches = [batch for step in steps(server.address, world_size, layout=layout, **spec) for batch in step]
    assert sorted(trained_ids(batches)) == ALL_IDS


def test_without_shuffle_rows_come_in_file_order(server, spec):
    assert trained_ids(BatchDataset(server.address, shuffle=False, **spec)) == ALL_IDS


def test_each_epoch_and_seed_has_its_own_order(server, spec):
    orders = set()
    for seed, epoch in [(0, 0), (0, 1), (1, 0), (-1, 0)]:
        dataset = BatchDataset(server.address, seed=seed, **spec)
        dataset.set_epoch(epoch)
        orders.add(tuple(trained_ids(dataset)))
    assert len(orders) == 4
    assert all(sorted(order) == ALL_IDS for order in orders)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("stop", [1, 7, 16])
def test_a_run_stopped_on_four_ranks_ends_on_three_with_nothing_lost(server, forgetful, spec, layout, stop):
    before = list(islice(steps(server.address, 4, layout=layout, **spec), stop))
    forgetful.redis.client.flushall()
    state = before[-1][0].info.state
    after = list(steps(forgetful.address, 3, state, layout=layout, **spec | {"batch_size": 5}))
    assert after[0][0].info.step == stop
    assert sorted(trained_ids(batch for step in before + after for batch in step)) == ALL_IDS


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_step_holds_the_same_examples_however_it_is_split(server, spec, layout):
    def tokens_by_step(world_size):
        job = steps(server.address, world_size, layout=layout, **spec | {"batch_size": 12 // world_size})
        return [sorted(trained_ids(step)) for step in job]

    assert tokens_by_step(1) == tokens_by_step(2) == tokens_by_step(3) == tokens_by_step(12)


@pytest.mark.parametrize("layout", ["pad", "pack", "concat"])
def test_the_order_of_rows_does_not_depend_on_the_batch_size(server, spec, layout):
    small, large = (BatchDataset(server.address, layout=layout, **spec | {"batch_size": n}) for n in (3, 8))
    assert trained_ids(small) == trained_ids(large)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_dropped_last_step_is_the_only_loss_and_is_counted(server, spec, layout):
    spec = spec | {"layout": layout, "batch_size": 13}
    filled = list(steps(server.address, 3, **spec))
    assert len(filled[-1][0]["input_ids"]) < 13
    datasets = ranks(server.address, 3, last_step="drop", **spec)
    dropped = list(zip(*datasets, strict=True))
    assert [list(map(content, step)) for step in dropped] == [list(map(content, s)) for s in filled[:-1]]
    stats = datasets[0].stats()
    assert stats["read"] == len(RECORDS) == stats["delivered"] + stats["dropped"]["last_step"]
    assert stats["cut"]["last_step_tokens"] == len(trained_ids(filled[-1]))
    assert datasets[0].count() == len(dropped)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_an_endless_stream_has_whole_steps_and_each_pass_has_every_token(server, spec, layout):
    spec = spec | {"layout": layout, "batch_size": 7, "repeat": True}
    batches = []
    for batch in BatchDataset(server.address, **spec):
        batches.append(batch)
        if batch.info.epoch == 2:
            break
    assert {len(batch["input_ids"]) for batch in batches} == {7}
    assert [batch.info.step for batch in batches] == list(range(len(batches)))
    tokens, size = trained_ids(batches), len(ALL_IDS)
    assert sorted(tokens[:size]) == sorted(tokens[size : 2 * size]) == ALL_IDS
    assert tokens[:size] != tokens[size : 2 * size]

    [resumed] = ranks(server.address, 1, batches[-9].info.state, **spec)
    assert [content(batch) for batch in islice(resumed, 8)] == [content(batch) for batch in batches[-8:]]


def test_a_file_that_has_ended_is_not_read_again_for_later_windows(server, folder):
    """Both are guessed to be equally long, and one compresses far better."""
    for name, records in (("short", numbered_records(20)), ("long", [{"input_ids": [5, 6]}] * 2000)):
        lines = "".join(json.dumps(record) + "\n" for record in records)
        (folder / f"{name}.jsonl.gz").write_bytes(gzip.compress(lines.encode()))
    before = server.metric("batchwell_cache_requests_total", layer="chunks", result="miss")
    spec = SPEC | {"data": folder, "batch_size": 100, "shuffle_window": 8192}
    assert BatchDataset(server.address, **spec).count() == 21
    misses = server.metric("batchwell_cache_requests_total", layer="chunks", result="miss") - before
    assert misses <= sum(len(gzip.decompress(file.read_bytes())) // 1024 + 1 for file in folder.iterdir())


def test_ranks_that_count_at_once_share_the_work(server, folder):
    spec = SPEC | {"data": write_jsonl(folder / "long.jsonl", numbered_records(3000))}
    datasets = ranks(server.address, 16, **spec)
    before = server.metric("batchwell_cache_requests_total", layer="chunks")
    with ThreadPoolExecutor(16) as threads:
        assert set(threads.map(BatchDataset.count, datasets)) == {-(-3000 // 32)}
    chunks = (folder / "long.jsonl").stat().st_size / 512
    assert server.metric("batchwell_cache_requests_total", layer="chunks") - before < 3 * chunks


def test_a_resume_tokenizes_only_the_windows_at_its_position(server, forgetful, folder):
    spec = SPEC | {"data": write_jsonl(folder / "long.jsonl", numbered_records(3000))}
    batches = list(BatchDataset(server.address, **spec | {"batch_size": 30}))
    forgetful.redis.client.flushall()
    before = forgetful.metric("batchwell_tokenized_tokens_total")
    [resumed] = ranks(forgetful.address, 1, batches[89].info.state, **spec | {"batch_size": 30})
    assert trained_ids(resumed) == trained_ids(batches[90:])
    tokenized = forgetful.metric("batchwell_tokenized_tokens_total") - before
    assert 0.09 < tokenized / sum(batch.info.tokens for batch in batches) < 0.15
