"""How well the orders mix real shards, and how evenly a step's work is dealt."""

import random

import numpy as np
import pyarrow as pa
import pytest

from batchwell import BatchDataset
from tests.support.data import GPT2
from tests.support.jobs import ranks
from tests.support.servers import Server
from tests.support.sources import as_table, save

SPEC = {"tokenizer": GPT2, "task": "causal", "max_length": 8, "batch_size": 512}
DOMAINS = np.repeat(np.arange(12), [150, 110, 80, 60, 50, 40, 30, 25, 20, 15, 12, 8])
RECORDS = (np.random.default_rng(0).lognormal(0, 0.4, 600) * 120).astype(int)


@pytest.fixture(scope="module")
def shards(server):
    """320 MB, nearly all of it in a column that needs no tokenizing. Every third domain compresses better."""
    rng = random.Random(0)
    for shard, (domain, count) in enumerate(zip(DOMAINS, RECORDS, strict=True)):
        repeats = 4 if domain % 3 == 1 else 2
        lines = (
            f'{{"input_ids": [1, 2], "id": "{rng.randbytes(2048 // repeats).hex() * repeats}"}}\n'
            for _ in range(count)
        )
        save(
            server.data_root / f"shards/{shard:03}.jsonl.zst",
            pa.compress("".join(lines).encode(), "zstd", asbytes=True),
        )
    return "shards"


def distances(steps):
    true = np.bincount(DOMAINS, RECORDS) / RECORDS.sum()
    return np.array(
        [np.abs(np.bincount(DOMAINS[step], minlength=12) / 512 - true).sum() / 2 for step in steps]
    )


@pytest.mark.parametrize("window", [32, 256])
def test_every_step_of_600_sorted_shards_mixes_about_as_a_perfect_shuffle_does(server, shards, window):
    batches = BatchDataset(server.address, data=shards, shuffle_window=window << 20, **SPEC)
    *steps, last = ([int(origin.file[7:10]) for origin in batch.info.origins] for batch in batches)
    assert np.bincount(np.concatenate([*steps, last])).tolist() == RECORDS.tolist()
    perfect = np.random.default_rng(0).choice(600, (2000, 512), p=RECORDS / RECORDS.sum())
    assert min(len(set(step)) for step in steps) >= 100
    assert distances(steps).max() <= 1.5 * distances(perfect).mean()


def test_under_global_a_few_large_shards_give_every_record_once_and_seeds_overlap_by_chance(
    server, folder, caplog
):
    for shard in range(6):
        save(folder / f"{shard}.jsonl.gz", [{"input_ids": [shard, n], "id": "x" * 99} for n in range(1000)])

    def first_fifth(**spec):
        batches = BatchDataset(server.address, data=folder, shuffle_window=16 << 10, **SPEC | spec)
        records = [tuple(row) for batch in batches for row in batch["input_ids"].tolist()]
        assert sorted(records) == [(shard, n) for shard in range(6) for n in range(1000)]
        return set(records[:1200])

    chance = first_fifth(order="global", seed=1) & first_fifth(order="global", seed=2)
    assert 0.12 < len(chance) / 1200 < 0.28
    shown = [message for message in caplog.messages if 'once for order="global"' in message]
    assert len(shown) >= 2 and shown[-1].endswith("100%") and not shown[0].endswith("100%")
    assert len(first_fifth(seed=1) & first_fifth(seed=2)) / 1200 > 0.85


def test_under_global_a_cache_that_is_too_small_is_warned_of(server, folder, caplog):
    save(folder / "a.jsonl.gz", [{"input_ids": [1] * 1000}] * 600)
    with Server("--memory", 1, data_root=folder) as small:
        next(iter(BatchDataset(small.address, data=".", order="global", shuffle_window=1 << 20, **SPEC)))
    assert "Give it a larger --store" in caplog.text


def test_packed_ranks_get_more_equal_attention_work_than_in_the_legacy_order(server, folder):
    lengths = np.random.default_rng(0).lognormal(4, 1, 6000).astype(int) + 2
    data = save(folder / "a.jsonl", [{"input_ids": [5] * int(length)} for length in lengths])

    def worst_over_mean(order):
        spec = SPEC | {"data": data, "layout": "concat", "max_length": 512, "batch_size": 4, "order": order}
        steps = list(zip(*ranks(server.address, 8, **spec), strict=True))[:-1]
        work = np.array(
            [[int((batch["cu_seq_lens_q"].diff() ** 2).sum()) for batch in step] for step in steps]
        )
        return np.mean(work.max(axis=1) / work.mean(axis=1))

    assert worst_over_mean("streaming") - 1 < (worst_over_mean("legacy") - 1) / 2


@pytest.mark.parametrize("row_groups", [1, 2])
def test_parquet_files_with_large_row_groups_are_read_side_by_side(server, folder, row_groups):
    """With this window, a file is ten extents by its size, and 4 to 8 are open at a time."""
    rng = random.Random(0)
    for shard in range(16):
        records = [{"input_ids": [1, 2], "id": rng.randbytes(1600).hex()} for _ in range(100)]
        save(folder / f"{shard}.parquet", as_table(records, "parquet", rows=100 // row_groups))
    batches = list(
        BatchDataset(server.address, data=folder, **SPEC | {"shuffle_window": 4096, "batch_size": 100})
    )
    assert len({origin for batch in batches for origin in batch.info.origins}) == 1600
    assert np.mean([len({origin.file for origin in batch.info.origins}) for batch in batches]) >= 4
