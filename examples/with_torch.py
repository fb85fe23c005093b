"""Plain PyTorch, with DDP and torch.distributed.checkpoint. Run it again to resume.

torchrun --nproc-per-node 2 examples/with_torch.py HuggingFaceTB/SmolLM2-135M-Instruct runs/torch
"""

import os
import sys
from contextlib import nullcontext
from itertools import islice
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.nn.parallel import DistributedDataParallel
from transformers import AutoModelForCausalLM

from batchwell import BatchDataset

name, output = sys.argv[1], Path(sys.argv[2])
chats = Path(__file__).resolve().parent / "data/chats.jsonl"
device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if torch.cuda.is_available() else "cpu")
dist.init_process_group("nccl" if device.type == "cuda" else "gloo", device_id=device.index)
model = DistributedDataParallel(
    AutoModelForCausalLM.from_pretrained(name, dtype="float32").to(device).train()
)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)

spec = {"data": chats, "validation_share": 0.1, "tokenizer": name, "task": "sft", "max_length": 256}
train = BatchDataset(**spec, split="train", layout="pack", batch_size=2, device=device)
validation = BatchDataset(**spec, split="validation", batch_size=2, device=device)


def checkpoint():
    weights, moments = get_state_dict(model, optimizer)
    return {"model": weights, "optimizer": moments, "data": train}


if saved := sorted(output.glob("*/.metadata")):  # The file that a save writes last.
    dcp.load(state := checkpoint(), checkpoint_id=saved[-1].parent)
    set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])

for epoch in range(train.state_dict()["epoch"], 2):
    train.set_epoch(epoch)
    batches = iter(train)
    while update := list(islice(batches, 2)):  # Two batches to an optimizer step.
        labels = max(sum(batch.info.loss_tokens for batch in update), 1)
        for batch in update:
            with nullcontext() if batch is update[-1] else model.no_sync():
                loss = model(**batch, num_items_in_batch=labels).loss
                (loss * dist.get_world_size()).backward()  # DDP divides by the ranks.
        optimizer.step()
        optimizer.zero_grad()
        if batch.info.step % 4 == 3:
            dcp.save(checkpoint(), checkpoint_id=output / f"{epoch:03}-{batch.info.step:09}")

model.eval()
total, labels = torch.zeros((), device=device), 0
with torch.no_grad():
    for batch in validation:
        total += model(**batch, num_items_in_batch=1).loss
        labels += batch.info.loss_tokens
dist.all_reduce(total)
print(f"validation loss {total / labels:.6f}")
dist.destroy_process_group()
