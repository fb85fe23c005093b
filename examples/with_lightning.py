"""Lightning. Run it again to resume.

torchrun --nproc-per-node 2 examples/with_lightning.py HuggingFaceTB/SmolLM2-135M-Instruct runs/lightning
"""

import os
import sys
from pathlib import Path

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from transformers import AutoModelForCausalLM

from batchwell import BatchDataset
from batchwell.lightning import DataModule

name, output = sys.argv[1:]
chats = Path(__file__).resolve().parent / "data/chats.jsonl"


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = AutoModelForCausalLM.from_pretrained(name, dtype="float32").train()

    def training_step(self, batch):
        return self.model(**batch).loss

    def validation_step(self, batch):
        labels = float((batch["labels"] != -100).sum())
        loss = self.model(**batch, num_items_in_batch=max(labels, 1)).loss
        self.log("validation_loss", loss, batch_size=labels, sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=1e-4)


trainer = lightning.Trainer(
    devices=int(os.environ.get("LOCAL_WORLD_SIZE", 1)),
    max_epochs=2,
    accumulate_grad_batches=2,
    callbacks=[ModelCheckpoint(output, every_n_train_steps=2, save_last=True)],
    logger=False,
)

spec = {"data": chats, "validation_share": 0.1, "tokenizer": name, "task": "sft", "max_length": 256}
data = DataModule(
    train=BatchDataset(**spec, split="train", layout="pack", batch_size=2),
    validation=BatchDataset(**spec, split="validation", batch_size=2),
)
trainer.fit(Module(), datamodule=data, ckpt_path="last")
print(f"validation loss {trainer.callback_metrics['validation_loss']:.6f}")
