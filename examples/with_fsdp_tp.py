"""FSDP2 with tensor parallelism, for a Llama-like model. Run it again to resume, with any other TP size.

torchrun --nproc-per-node 4 examples/with_fsdp_tp.py MODEL runs/fsdp 2
"""

import os
import sys
from itertools import islice
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from transformers import AutoModelForCausalLM

from batchwell import BatchDataset

name, output = sys.argv[1], Path(sys.argv[2])
tp_size = int(sys.argv[3]) if sys.argv[3:] else 1  # It must divide the model's key and value heads.
chats = Path(__file__).resolve().parent / "data/chats.jsonl"
device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if torch.cuda.is_available() else "cpu")
dist.init_process_group("nccl" if device.type == "cuda" else "gloo", device_id=device.index)

mesh = init_device_mesh(device.type, (dist.get_world_size() // tp_size, tp_size), mesh_dim_names=("dp", "tp"))
spec = {"data": chats, "validation_share": 0.1, "tokenizer": name, "task": "sft", "max_length": 256}
train = BatchDataset(**spec, split="train", layout="pack", batch_size=2, mesh=mesh, device=device)

model = AutoModelForCausalLM.from_pretrained(name, dtype="float32").to(device).train()
columns = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "mlp.gate_proj", "mlp.up_proj")
plan = {key: ColwiseParallel() for key in columns}
plan |= {key: RowwiseParallel() for key in ("self_attn.o_proj", "mlp.down_proj")}
for layer in model.model.layers:
    if tp_size > 1:
        parallelize_module(layer, mesh["tp"], plan)
    fully_shard(layer, mesh=mesh["dp"])
fully_shard(model, mesh=mesh["dp"])
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, foreach=False)  # They lie on two meshes.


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
            loss = model(**batch, num_items_in_batch=labels).loss
            (loss * mesh["dp"].size()).backward()  # FSDP divides by the data-parallel ranks.
        optimizer.step()
        optimizer.zero_grad()
        if batch.info.step % 4 == 3:
            dcp.save(checkpoint(), checkpoint_id=output / f"{epoch:03}-{batch.info.step:09}")
dist.destroy_process_group()
