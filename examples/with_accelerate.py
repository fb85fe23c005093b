"""accelerate. Run it again to resume.

torchrun --nproc-per-node 2 examples/with_accelerate.py HuggingFaceTB/SmolLM2-135M-Instruct runs/accelerate
"""

import sys
from contextlib import nullcontext
from itertools import islice
from pathlib import Path

import torch
from accelerate import Accelerator
from transformers import AutoModelForCausalLM

from batchwell import BatchDataset

name, output = sys.argv[1], Path(sys.argv[2])
chats = Path(__file__).resolve().parent / "data/chats.jsonl"
accelerator = Accelerator(cpu=not torch.cuda.is_available())
model = AutoModelForCausalLM.from_pretrained(name, dtype="float32").train()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)

spec = {"data": chats, "validation_share": 0.1, "tokenizer": name, "task": "sft", "max_length": 256}
train = BatchDataset(**spec, split="train", layout="pack", batch_size=2, device=accelerator.device)
validation = BatchDataset(**spec, split="validation", batch_size=2, device=accelerator.device)

model, optimizer = accelerator.prepare(model, optimizer)  # Not the datasets.
accelerator.register_for_checkpointing(train)
if saved := sorted(output.glob("*")):
    accelerator.load_state(saved[-1])

config = accelerator.parallelism_config
ranks = accelerator.num_processes // (config.tp_size if config else 1)  # Gradients are averaged over them.
for epoch in range(train.state_dict()["epoch"], 2):
    train.set_epoch(epoch)
    batches = iter(train)
    while update := list(islice(batches, 2)):  # Two batches to an optimizer step.
        labels = max(sum(batch.info.loss_tokens for batch in update), 1)
        for batch in update:
            accelerator.sync_gradients = batch is update[-1]  # DeepSpeed steps whenever this is true.
            with nullcontext() if accelerator.sync_gradients else accelerator.no_sync(model):
                loss = model(**batch, num_items_in_batch=labels).loss
                accelerator.backward(loss * ranks)
        optimizer.step()
        optimizer.zero_grad()
        if batch.info.step % 4 == 3:
            accelerator.save_state(output / f"{epoch:03}-{batch.info.step:09}")

model.eval()
total, labels = torch.zeros((), device=accelerator.device), 0
with torch.no_grad():
    for batch in validation:
        total += model(**batch, num_items_in_batch=1).loss
        labels += batch.info.loss_tokens
accelerator.print(f"validation loss {accelerator.reduce(total, 'mean') * ranks / labels:.6f}")
accelerator.end_training()
