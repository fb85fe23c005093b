"""The checkpoints that the adapters wrote in a release resume in every later one, in the same order.

`trainer_state.json` and `lightning.json` are what Trainer and Lightning saved in the middle of a second
epoch, of a model whose weights don't matter. Never rewrite them.
"""

import hashlib
import json
import shutil

import lightning
import torch
from transformers import TrainingArguments

from batchwell import BatchDataset
from batchwell.lightning import DataModule
from batchwell.transformers import Trainer
from tests.support.data import GPT2
from tests.support.stored import STORED

SPEC = {"data": "text", "tokenizer": GPT2, "task": "causal", "layout": "pack", "max_length": 64}
SPEC |= {"batch_size": 4, "shuffle_window": 2048}
EPOCHS, ACCUMULATION = 3, 2
# The batches after the checkpoints in a run that was never stopped, and the optimizer steps of that run.
REST, UPDATES = (22, "5322c2b8bfc06c52"), 21


class Recorder(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.zeros(())), []

    def forward(self, input_ids, **_):
        self.seen.append(input_ids.tolist())
        return {"loss": self.weight * 0}

    def training_step(self, batch):
        return self(**batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


def summary(seen):
    return len(seen), hashlib.sha256(json.dumps(seen).encode()).hexdigest()[:16]


def test_a_released_checkpoint_of_trainer_resumes(copy, tmp_path):
    model = Recorder()
    shutil.copy(STORED / "trainer_state.json", tmp_path)
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    args = TrainingArguments(
        tmp_path,
        num_train_epochs=EPOCHS,
        gradient_accumulation_steps=ACCUMULATION,
        save_strategy="no",
        use_cpu=True,
    )
    trainer = Trainer(model, args, train_dataset=BatchDataset(copy.address, **SPEC))
    trainer.train(resume_from_checkpoint=str(tmp_path))
    assert summary(model.seen) == REST
    assert trainer.state.global_step == trainer.state.max_steps == UPDATES


def resume_lightning(data, tmp_path):
    model, saved = Recorder(), json.loads((STORED / "lightning.json").read_text())
    torch.save(saved | {"state_dict": model.state_dict(), "callbacks": {}}, tmp_path / "last.ckpt")
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=EPOCHS,
        accumulate_grad_batches=ACCUMULATION,
        enable_checkpointing=False,
        logger=False,
    )
    trainer.fit(model, datamodule=data, ckpt_path=tmp_path / "last.ckpt")
    return summary(model.seen), trainer.global_step


def test_a_released_checkpoint_of_lightning_resumes(copy, tmp_path, caplog):
    assert resume_lightning(DataModule(BatchDataset(copy.address, **SPEC)), tmp_path) == (REST, UPDATES)
    assert "no position" not in caplog.text


class Renamed(DataModule):
    pass


def test_a_position_that_lightning_does_not_find_is_in_the_log(copy, tmp_path, caplog):
    resume_lightning(Renamed(BatchDataset(copy.address, **SPEC)), tmp_path)
    assert "no position of a Renamed" in caplog.text
