"""Cuts, ranks and resumes, with images."""

from itertools import islice

import pytest
import torch

from batchwell.errors import SpecError
from tests.support.images import in_make_test, opened, records, save_parquet


def same(ones, others):
    return len(ones) == len(others) and all(
        one.keys() == other.keys()
        and all(torch.equal(torch.as_tensor(one[key]), torch.as_tensor(other[key])) for key in one)
        for one, other in zip(ones, others, strict=True)
    )


def test_only_text_after_the_last_image_is_cut(dataset, folder):
    path = save_parquet(folder / "chats.parquet", records([1, 3]))
    [whole] = dataset(data=path)
    length = int(whole["attention_mask"][0].sum()) - 3
    [cut] = (cutting := dataset(data=path, max_length=length))
    assert torch.equal(cut["input_ids"], whole["input_ids"][:1, :length])
    assert cutting.stats()["dropped"] == {"overlong": 1}
    last = int(whole["mm_token_type_ids"][1].nonzero().max())
    for max_length, rows in ((last, 1), (last + 2, 2)):
        [batch] = dataset(data=path, max_length=max_length)
        assert len(batch["input_ids"]) == rows
        assert batch["mm_token_type_ids"].sum() * 4 == len(batch["pixel_values"])


@pytest.mark.parametrize("layout", ["pad", "pack"])
@pytest.mark.parametrize("name", in_make_test("qwen2_5_vl"))
def test_in_a_step_all_ranks_have_an_image_or_none_has(name, layout, tiny, dataset, folder):
    layout = "bucket" if (name, layout) == ("gemma3", "pack") else layout
    vlm, counts = tiny(name), [1, 1, 0, 0, 0, 0, 0, 0, 1, 0, 0, 0, 1]
    path = save_parquet(folder / "chats.parquet", records(counts))
    spec = {"data": path, "tokenizer": vlm.folder, "layout": layout, "batch_size": 2, "max_length": 256}
    steps = list(zip(*(dataset(**spec, rank=rank, world_size=2) for rank in range(2)), strict=True))
    assert sorted(one.record for step in steps for batch in step for one in batch.info.origins) == list(
        range(13)
    )
    for step in steps:
        any_image = any(counts[one.record] for batch in step for one in batch.info.origins)
        assert ["pixel_values" in batch for batch in step] == [any_image] * 2
        assert len({len(batch["input_ids"]) for batch in step}) == 1
        assert sum(int((batch["labels"][:, 1:] != -100).sum()) for batch in step) == step[0].info.loss_tokens
        for batch in step:
            with torch.no_grad():
                assert vlm.model(**batch).logits.isfinite().all()
    if layout == "pad":
        # Two images need no further row, one does, and the last step has filler anyway.
        assert [len(step[0]["input_ids"]) for step in steps] == [2, 2, 3, 1]


@pytest.mark.slow
def test_ranks_get_about_equal_image_work(dataset, folder):
    path = save_parquet(folder / "chats.parquet", records([3, 0, 1, 0] * 16))
    ranks = [dataset(data=path, batch_size=8, rank=rank, world_size=4) for rank in range(4)]
    for step in zip(*ranks, strict=True):
        patches = [len(batch["pixel_values"]) for batch in step]
        assert max(patches) < 1.25 * min(patches)


@pytest.mark.parametrize(
    "layout", ["pack", *(pytest.param(one, marks=pytest.mark.slow) for one in ("pad", "bucket"))]
)
def test_a_resume_is_exact_and_elastic(layout, server, tiny, dataset, folder):
    path = save_parquet(folder / "chats.parquet", data := records([1, 2, 0, 1] * 8), row_group_size=4)
    spec = {"data": path, "layout": layout, "shuffle": True, "batch_size": 2, "shuffle_window": 200_000}
    whole = list(dataset(**spec))
    first = dataset(**spec)
    assert same(list(islice(first, 2)), whole[:2])
    server.redis.client.flushall()
    (resumed := dataset(**spec)).load_state_dict(state := first.state_dict())
    assert same(list(resumed), whole[2:])

    ranks = [dataset(**spec | {"batch_size": 1}, rank=rank, world_size=2) for rank in range(2)]
    for rank in ranks:
        rank.load_state_dict(state)
    for step, expected in zip(zip(*ranks, strict=True), whole[2:], strict=True):
        assert {one for batch in step for one in batch.info.origins} == set(expected.info.origins)
        for batch in step:
            if images := [opened(one) for at in batch.info.origins for one in data[at.record]["images"]]:
                pixels = tiny("qwen2_5_vl").processor.image_processor(images, return_tensors="pt")
                assert torch.equal(batch["pixel_values"], pixels["pixel_values"])

    with pytest.raises(SpecError, match=r'allow=\["processor"\]'):
        (other := dataset(**spec, processor={"max_pixels": 4000})).load_state_dict(state)
        list(other)
