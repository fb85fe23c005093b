"""TRL's trainers on batches with images."""

import runpy
import shutil
import sys

import pytest
import torch
import trl

from batchwell.trl import DPOTrainer
from tests.support.data import ROOT
from tests.support.images import SMOLVLM, picture, save_parquet

pytestmark = pytest.mark.slow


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
