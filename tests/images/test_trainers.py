"""TRL's trainers on batches with images."""

import copy
import runpy
import shutil
import sys

import pytest
import torch
import trl
from torch.nn.functional import cross_entropy, logsigmoid

from batchwell._adapters.trainer.filler import without_filler_pairs
from batchwell.errors import SpecError
from batchwell.trl import DPOTrainer, GRPOTrainer
from tests.support.data import ROOT
from tests.support.images import SMOLVLM, in_make_test, picture, reference, save_parquet, text


@pytest.mark.slow
@pytest.mark.timeout(1200)
@pytest.mark.parametrize("name", ["idefics3", SMOLVLM])
def test_the_example_resumes_to_identical_weights(name, server, tiny, folder, tmp_path, monkeypatch):
    if name != SMOLVLM:
        tiny(name).model.save_pretrained(folder / "model")
        tiny(name).processor.save_pretrained(name := str(folder / "model"))
    examples = shutil.copytree(ROOT / "examples", folder / "examples")
    monkeypatch.setenv("BATCHWELL_ADDRESS", server.address)

    def train(output):
        monkeypatch.setattr(sys, "argv", ["", name, str(tmp_path / output)])
        names = runpy.run_path(str(examples / "with_trl_images.py"))
        return (
            names["trainer"].model.state_dict(),
            names["shapes"].stats()["delivered"],
            names["trainer"].state,
        )

    unbroken, delivered, state = train("unbroken")
    assert all(entry["grad_norm"] > 0 for entry in state.log_history[:3])
    (tmp_path / "resumed").mkdir()
    (tmp_path / "unbroken/checkpoint-2").rename(tmp_path / "resumed/checkpoint-2")
    shutil.rmtree(tmp_path / "unbroken")
    resumed, delivered_again, _ = train("resumed")
    shutil.rmtree(tmp_path / "resumed")
    assert 0 < delivered_again < delivered
    assert all(torch.equal(weights, resumed[key]) for key, weights in unbroken.items())


@pytest.mark.slow
@pytest.mark.parametrize("name", ["idefics3", "qwen2_5_vl", "gemma3"])
def test_dpo_trains_the_vision_tower(name, tiny, dataset, folder, tmp_path):
    vlm = tiny(name)
    vlm.model.save_pretrained(tmp_path / "model")
    pairs = [
        {"prompt": "What?", "chosen": "Noise.", "rejected": "A cat.", "images": [picture(at)]}
        for at in range(4)
    ]
    train = dataset(
        data=save_parquet(folder / "pairs.parquet", pairs),
        tokenizer=vlm.folder,
        task="preference",
        batch_size=2,
    )
    args = trl.DPOConfig(
        tmp_path / "run", max_steps=2, learning_rate=0.01, use_cpu=True, bf16=False, save_strategy="no"
    )
    trainer = DPOTrainer(
        str(tmp_path / "model"), args=args, train_dataset=train, processing_class=vlm.processor
    )
    trainer.train()
    before, after = vlm.model.state_dict(), trainer.model.state_dict()
    assert any(not torch.equal(before[key], after[key]) for key in before if "vis" in key)


@pytest.mark.parametrize("name", in_make_test("qwen2_5_vl"))
def test_dpo_has_the_loss_of_the_real_pairs_and_runs_the_vision_tower(name, tiny, dataset, folder, tmp_path):
    """Only one rank has an image, so both get a filler pair, and the other's holds the blank image."""
    vlm = tiny(name)
    pairs = [
        {"prompt": "What?", "chosen": "Noise." * at, "rejected": "A cat.", "images": [picture(0)] * (at == 1)}
        for at in range(1, 5)
    ]
    spec = {"data": save_parquet(folder / "pairs.parquet", pairs), "tokenizer": vlm.folder, "batch_size": 2}
    model = copy.deepcopy(vlm.model)
    with torch.no_grad():
        model.lm_head.weight *= 1.1

    def log_ratio(pair, side):
        asked = [{"role": "user", "content": [{"type": "image"}] * len(pair["images"]) + [text("What?")]}]
        answered = [*asked, {"role": "assistant", "content": [text(pair[side])]}]
        prompt = reference(vlm.processor, [asked], [pair["images"]], add_generation_prompt=True)
        inputs, start = reference(vlm.processor, [answered], [pair["images"]]), prompt["input_ids"].shape[1]
        logits = (one(**inputs).logits[0, start - 1 : -1] for one in (model, vlm.model))
        ours, theirs = (cross_entropy(one, inputs["input_ids"][0, start:], reduction="sum") for one in logits)
        return theirs - ours

    args = trl.DPOConfig(tmp_path, use_cpu=True, bf16=False, gradient_checkpointing=False)
    trainer = DPOTrainer(
        model,
        ref_model=copy.deepcopy(vlm.model),
        args=args,
        train_dataset=dataset(**spec, task="preference"),
        processing_class=vlm.processor,
    )
    for rank in range(2):
        [batch] = dataset(**spec, task="preference", rank=rank, world_size=2)
        assert batch.info.filler.tolist() == [False, False, True]
        model.zero_grad()
        (loss := trainer.compute_loss(model, without_filler_pairs(batch))).backward()
        own = [pairs[origin.record] for origin in batch.info.origins]
        margins = torch.stack([log_ratio(pair, "chosen") - log_ratio(pair, "rejected") for pair in own])
        assert loss.item() == pytest.approx(-logsigmoid(args.beta * margins).mean().item(), abs=1e-5)
        assert any(one.grad is not None for key, one in model.named_parameters() if "vis" in key)


def test_grpo_refuses_images_that_it_would_lose(dataset):
    with pytest.raises(SpecError, match="would not see their images"):
        GRPOTrainer(train_dataset=dataset(data="chats.parquet", task={"sft": {"generate": True}}))
