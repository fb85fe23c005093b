"""`keys="megatron"` against megatron-core's `GPTDataset`."""

import random
from itertools import accumulate

import pytest
import torch
from torch.utils.data import default_collate

from batchwell import BatchDataset
from tests.support.data import GPT2, SMOL, write_jsonl
from tests.support.megatron import EOD, gpt_samples, write_pair
from tests.support.tasks import dataset_of, pairs

LENGTH = 16
SPEC = {"tokenizer": GPT2, "task": "causal", "keys": "megatron", "max_length": LENGTH, "shuffle": False}


def documents(spare):
    """Some are longer than a row. `spare` tokens are left over after the last whole row."""
    rng = random.Random(spare)
    lengths = [rng.randint(2, 40) for _ in range(30)]
    lengths.append((spare - sum(lengths)) % LENGTH + LENGTH)
    return [[*rng.choices(range(100), k=length - 1), EOD] for length in lengths]


@pytest.mark.parametrize("spare", [0, 1, 5])
@pytest.mark.parametrize(("isolate", "with_mask"), [(False, False), (False, True), (True, True)])
def test_every_tensor_is_that_of_gpt_dataset(isolate, with_mask, spare, server, folder):
    prefix = write_pair(folder / "first", documents(spare))
    in_order, samples = gpt_samples(prefix, LENGTH, isolate=isolate, with_mask=with_mask)
    data = write_jsonl(folder / "ids.jsonl", [{"input_ids": ids} for ids in in_order])
    more = {"layout": "concat", "isolate": isolate, "dense_mask": "bool" if with_mask else None}
    batches = list(BatchDataset(server.address, data=data, batch_size=4, **SPEC, **more))
    expected = [default_collate(samples[start : start + 4]) for start in range(0, len(samples), 4)]
    torch.testing.assert_close(list(map(dict, batches)), expected, rtol=0, atol=0)
    assert [batch.info.loss_tokens for batch in batches] == [one["loss_mask"].sum() for one in expected]


def rows_of(server, folder, **more):
    records = [{"input_ids": [11, 12, 13]}, {"input_ids": [21, 22, 23, 24, 25], "loss_mask": [0, 0, 0, 1, 1]}]
    [batch] = dataset_of(server, folder, records, **SPEC | {"max_length": 12} | more)
    assert batch.info.loss_tokens == batch["loss_mask"].sum()
    assert all(batch[key].dtype == torch.int32 for key in batch if "seqlen" in key)
    return {key: value.tolist() for key, value in batch.items()}


def test_packed_examples_come_with_their_borders(server, folder):
    assert rows_of(server, folder, layout="pack") == {
        "tokens": [[11, 12, 13, 21, 22, 23, 24, 25, 0, 0, 0, 0]],
        "labels": [[12, 13, 21, 22, 23, 24, 25, 0, 0, 0, 0, 0]],
        "loss_mask": [[1, 1, 0, 0, 0, 1, 1, 0, 0, 0, 0, 0]],
        "position_ids": [[0, 1, 2, 0, 1, 2, 3, 4, 5, 6, 7, 8]],
        "cu_seqlens": [[0, 3, *[12] * 11]],
        "max_seqlen": [9],
    }


def test_padded_rows_are_all_max_length_wide(server, folder):
    assert rows_of(server, folder, max_length=6) == {
        "tokens": [[11, 12, 13, 0, 0, 0], [21, 22, 23, 24, 25, 0]],
        "labels": [[12, 13, 0, 0, 0, 0], [22, 23, 24, 25, 0, 0]],
        "loss_mask": [[1, 1, 0, 0, 0, 0], [0, 0, 1, 1, 0, 0]],
        "position_ids": [list(range(6))] * 2,
    }


def test_a_flat_aligned_row_is_megatrons_thd_form(server, folder):
    assert rows_of(server, folder, flatten=True, align_examples=4) == {
        "tokens": [[11, 12, 13, 0, 21, 22, 23, 24, 25, 0, 0, 0]],
        "labels": [[12, 13, 0, 0, 22, 23, 24, 25, 0, 0, 0, 0]],
        "loss_mask": [[1, 1, 0, 0, 0, 0, 1, 1, 0, 0, 0, 0]],
        "position_ids": [[0, 1, 2, 3, 0, 1, 2, 3, 4, 5, 6, 7]],
        "cu_seqlens": [[0, 3, 8]],
        "cu_seqlens_padded": [[0, 4, 12]],
        "max_seqlen": [8],
    }


def test_chats_are_trained_on_the_same_tokens_as_with_the_usual_keys(server, folder):
    records = pairs(*((f"Count to {n}.", " ".join(map(str, range(n)))) for n in range(1, 8)))
    spec = {"tokenizer": SMOL, "task": "sft", "layout": "pack", "max_length": 128, "batch_size": 2}
    for rank in range(3):
        usual, megatron = (
            dataset_of(server, folder, records, **spec, keys=keys, rank=rank, world_size=3)
            for keys in (None, "megatron")
        )
        for one, other in zip(megatron, usual, strict=True):
            labels = one["labels"].masked_fill(one["loss_mask"] == 0, -100)
            assert torch.equal(labels[:, :-1], other["labels"][:, 1:]) and (labels[:, -1] == -100).all()
            assert one.info.loss_tokens == other.info.loss_tokens
            for row in range(len(labels)):
                lengths = [end - start for at, start, end in one.info.spans if at == row]
                borders = [0, *accumulate(lengths[:-1])]
                assert one["cu_seqlens"][row].tolist() == borders + [128] * (129 - len(borders))
