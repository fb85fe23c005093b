"""Each family's batches against its own processor and its own model."""

import re

import pytest
import torch
import transformers

from batchwell import check_isolation
from batchwell._expand.buffers import large_array
from batchwell._expand.encodings import PixelBytes
from batchwell._expand.pixels import restore_pixels, restore_pixels_on_device
from batchwell.errors import SpecError
from tests.support.images import SMOLVLM, chat, in_make_test, picture, records, reference, save_parquet, text

COUNTS = [1, 0, 3, 2, 0, 0, 0, 0, 1, 1]
# `make test` has the two that differ most.
SOME = in_make_test("idefics3", "qwen2_5_vl")


def assert_equal(batch, expected, others=("labels",)):
    assert set(batch) - set(others) == set(expected)
    for key, value in expected.items():
        assert batch[key].dtype == value.dtype and torch.equal(batch[key], value), key


def expected_for(batch, processor, data):
    own = [data[origin.record] for origin in batch.info.origins]
    return reference(processor, [one["messages"] for one in own], [one["images"] for one in own])


def assert_only_replies_are_trained(batch, tokenizer, data):
    for labels, origin in zip(batch["labels"], batch.info.origins, strict=True):
        replies = [one["content"][0]["text"] for one in data[origin.record]["messages"][1::2]]
        pattern = "".join(rf"\s*{re.escape(reply)}\s*{re.escape(tokenizer.eos_token)}" for reply in replies)
        assert re.fullmatch(pattern, tokenizer.decode(labels[labels != -100]))


@pytest.mark.parametrize("name", SOME)
def test_every_key_equals_the_processors_and_only_replies_are_trained(name, tiny, dataset, folder):
    vlm, data = tiny(name), records(COUNTS)
    path = save_parquet(folder / "chats.parquet", data)
    for keywords in ({}, {"layout": "bucket", "shuffle": True}):
        batches = list(dataset(data=path, tokenizer=vlm.folder, **keywords))
        assert sorted(origin.record for batch in batches for origin in batch.info.origins) == list(range(10))
        for batch in batches:
            assert_equal(batch, expected_for(batch, vlm.processor, data))
            assert_only_replies_are_trained(batch, vlm.processor.tokenizer, data)


@pytest.mark.slow
def test_smolvlm_as_published(dataset, folder):
    processor, data = transformers.AutoProcessor.from_pretrained(SMOLVLM), records([1, 0, 2])
    data[0]["images"] = [picture(0, (640, 480), "JPEG")]
    data[2]["images"] = [picture(1, (30, 200)), picture(2, (300, 40))]
    [batch] = dataset(data=save_parquet(folder / "chats.parquet", data), tokenizer=SMOLVLM, max_length=2048)
    assert batch["pixel_values"].shape == (3, 13, 3, 512, 512)
    assert_equal(batch, expected_for(batch, processor, data))
    assert_only_replies_are_trained(batch, processor.tokenizer, data)


@pytest.mark.slow
@pytest.mark.parametrize("longest_edge", [32, 70, 96])
def test_tiles_follow_from_the_size_at_any_aspect(longest_edge, tiny, dataset, folder):
    vlm, size = tiny("idefics3"), {"longest_edge": longest_edge}
    sizes = [(70, side) for side in range(2, 72, 3)] + [(side, 70) for side in range(2, 72, 3)]
    data = [{"messages": chat(0, 1), "images": [picture(0, one)]} for one in sizes]
    processor = transformers.AutoProcessor.from_pretrained(vlm.folder, size=size)
    path = save_parquet(folder / "sizes.parquet", data)
    [batch] = dataset(data=path, tokenizer=vlm.folder, processor={"size": size}, batch_size=len(data))
    assert_equal(batch, expected_for(batch, processor, data))


@pytest.mark.parametrize(
    "keywords", [{"layout": "pack"}, pytest.param({"flatten": True}, marks=pytest.mark.slow)]
)
@pytest.mark.parametrize("name", SOME)
@torch.no_grad()
def test_a_packed_rows_logits_are_those_of_its_examples_apart(name, keywords, tiny, dataset, folder):
    vlm, data = tiny(name), records([1, 0, 3, 2, 1])
    path = save_parquet(folder / "chats.parquet", data)
    if name == "gemma3":
        with pytest.raises(SpecError, match="sliding-window layers"):
            list(dataset(data=path, tokenizer=vlm.folder, **keywords))
        return
    [batch] = dataset(data=path, tokenizer=vlm.folder, batch_size=5, **keywords)
    assert len(batch["input_ids"]) < 5
    check_isolation(vlm.model, batch)
    packed = vlm.model(**batch).logits
    for origin, (row, start, end) in zip(batch.info.origins, batch.info.spans, strict=True):
        alone = reference(vlm.processor, [data[origin.record]["messages"]], [data[origin.record]["images"]])
        torch.testing.assert_close(packed[row, start:end], vlm.model(**alone).logits[0], atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", SOME)
def test_prompts_are_the_processors_and_the_model_writes_the_same(name, tiny, dataset, folder):
    vlm, data = tiny(name), records([1, 0, 2])
    path = save_parquet(folder / "chats.parquet", data)
    [batch] = dataset(data=path, tokenizer=vlm.folder, task={"sft": {"generate": True}})
    prompts, images = [one["messages"][:1] for one in data], [one["images"] for one in data]
    expected = reference(vlm.processor, prompts, images, add_generation_prompt=True)
    assert_equal(batch, expected, others=["position_ids"])
    assert batch.info.references == ["Reply 0.", "Reply 1 again.", "Reply 2 again again."]
    written = [vlm.model.generate(**one, max_new_tokens=2, do_sample=False) for one in (batch, expected)]
    assert torch.equal(*written)


@pytest.mark.parametrize("form", ["prompt", "whole", "strings"])
@pytest.mark.parametrize("name", SOME)
def test_pairs_have_their_images_for_both_answers(name, form, tiny, dataset, folder):
    vlm, data = tiny(name), records([1, 0, 2] if form != "strings" else [1, 0, 1])
    prompts, images = [one["messages"][:1] for one in data], [one["images"] for one in data]
    answers = [[{"role": "assistant", "content": [text(words)]}] for words in ("Yes.", "Not at all.")]
    pairs = [
        {
            "prompt": {"prompt": prompt, "chosen": answers[0], "rejected": answers[1]},
            "whole": {"chosen": prompt + answers[0], "rejected": prompt + answers[1]},
            "strings": {
                "prompt": prompt[0]["content"][-1]["text"],
                "chosen": "Yes.",
                "rejected": "Not at all.",
            },
        }[form]
        | {"images": files}
        for prompt, files in zip(prompts, images, strict=True)
    ]
    [batch] = dataset(
        data=save_parquet(folder / "pairs.parquet", pairs), tokenizer=vlm.folder, task="preference"
    )
    expected = reference(vlm.processor, [one + answer for answer in answers for one in prompts], images * 2)
    assert_equal(batch, expected, others=["completion_mask"])
    for row, words in enumerate(["Yes."] * 3 + ["Not at all."] * 3):
        completion = batch["input_ids"][row][batch["completion_mask"][row] == 1]
        assert vlm.processor.tokenizer.decode(completion, skip_special_tokens=True).strip() == words


@pytest.mark.slow
def test_ids_in_the_data_get_no_bos_token(tiny, dataset, folder):
    (path := folder / "ids.jsonl").write_text('{"input_ids": [7, 8, 9]}')
    [batch] = dataset(data=path, tokenizer=tiny("llava").folder)
    assert batch["input_ids"].tolist() == [[7, 8, 9]]


def test_memory_is_used_again_only_when_no_tensor_holds_it():
    view = torch.from_numpy(large_array(3_000_017, "uint8").reshape(1, -1))[0, 5:]
    address, other = view.data_ptr() - 5, large_array(3_000_017, "uint8")
    assert other.ctypes.data != address
    del view
    assert address in [one.ctypes.data for one in [large_array(3_000_017, "uint8") for _ in range(4)]]


def test_the_lookup_for_a_device_equals_that_for_the_cpu():
    random = torch.Generator().manual_seed(0)
    for size, frames in ((6, 1), (7, 1), (6, 2), (9000, 2), (40_000, 1), (70_000, 2), (40_001, 1)):
        data, table = torch.randint(256, (3, 3, size), generator=random), torch.rand(3, 256, generator=random)
        pixels = PixelBytes(
            data.byte().numpy(), table.numpy(), [1, 1, 2, 0], [2, 2, 3, frames * size], frames
        )
        looked_up = table[torch.arange(3)[:, None], data].repeat(1, 1, frames)
        expected = torch.cat([looked_up[:1], 0 * looked_up[:1], looked_up[1:]]).view(2, 2, 3, -1)
        assert torch.equal(torch.from_numpy(restore_pixels(pixels)), expected)
        assert torch.equal(restore_pixels_on_device(pixels, torch.from_numpy), expected)


@pytest.mark.parametrize(
    ("keywords", "words"),
    [
        ({"layout": "concat"}, "would cut inside an image"),
        ({"overlong": "split"}, "would cut inside an image"),
        ({"task": "causal"}, "takes no images"),
        ({"task": {"sft": {"train_on": "each"}}}, "can't go with processor"),
        ({"dense_mask": "float32"}, "can't go with processor"),
        ({"processor": {"max_pixel": 5}}, "max_pixels"),
        ({"processor": "yes"}, "Pass True, or options"),
        ({"processor": False, "columns": {"images": "photo"}}, "only with processor=True"),
    ],
)
def test_what_cant_go_with_images_is_refused(keywords, words, dataset, folder):
    with pytest.raises(SpecError, match=words):
        list(dataset(data=save_parquet(folder / "chats.parquet", records([1])), **keywords))


def test_an_unknown_family_is_refused_by_name(tiny, dataset, folder):
    path, model = save_parquet(folder / "chats.parquet", records([1])), folder / "model"
    tiny("qwen2_5_vl").processor.tokenizer.save_pretrained(model)
    with pytest.raises(SpecError, match="has no image processor"):
        list(dataset(data=path, tokenizer=model))
    settings = '{"processor_class": "PixtralProcessor", "image_processor_type": "PixtralImageProcessor"}'
    (model / "preprocessor_config.json").write_text(settings)
    with pytest.raises(SpecError, match=r"PixtralProcessor .* not supported"):
        list(dataset(data=path, tokenizer=model))
