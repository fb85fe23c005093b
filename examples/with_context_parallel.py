"""accelerate with FSDP2 and context parallelism, on GPUs. Run it again to resume.

torchrun --nproc-per-node 4 examples/with_context_parallel.py HuggingFaceTB/SmolLM2-135M-Instruct runs/cp 2
"""

import os
import sys
from itertools import islice
from pathlib import Path

import torch
from accelerate import Accelerator, FullyShardedDataParallelPlugin, ParallelismConfig
from transformers import AutoModelForCausalLM

from batchwell import BatchDataset

name, output = sys.argv[1], Path(sys.argv[2])
cp_size = int(sys.argv[3]) if sys.argv[3:] else 2
chats = Path(__file__).resolve().parent / "data/chats.jsonl"
config = ParallelismConfig(dp_shard_size=int(os.environ["WORLD_SIZE"]) // cp_size, cp_size=cp_size)
fsdp = FullyShardedDataParallelPlugin(fsdp_version=2, auto_wrap_policy="transformer_based_wrap")
accelerator = Accelerator(parallelism_config=config, fsdp_plugin=fsdp)
model = AutoModelForCausalLM.from_pretrained(name, dtype="float32", attn_implementation="sdpa").train()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)

spec = {"data": chats, "validation_share": 0.1, "tokenizer": name, "task": "sft", "max_length": 256}
spec |= {"shift_labels": True, "position_offset": 0, "pad_to_multiple_of": 2 * cp_size}
train = BatchDataset(**spec, split="train", layout="bucket", batch_size=2, device=accelerator.device)

model, optimizer = accelerator.prepare(model, optimizer)
accelerator.register_for_checkpointing(train)
if saved := sorted(output.glob("*")):
    accelerator.load_state(saved[-1])

for epoch in range(train.state_dict()["epoch"], 2):
    train.set_epoch(epoch)
    batches = iter(train)
    while update := list(islice(batches, 2)):  # Two batches to an optimizer step.
        labels = max(sum(batch.info.loss_tokens for batch in update), 1)
        for batch in update:
            tensors = list(batch.values())
            with accelerator.maybe_context_parallel(tensors, [1] * len(tensors), set(tensors)):
                loss = model(**batch, num_items_in_batch=labels).loss
                accelerator.backward(loss * config.data_parallel_size * config.cp_size)
        optimizer.step()
        optimizer.zero_grad()
        if batch.info.step % 4 == 3:
            accelerator.save_state(output / f"{epoch:03}-{batch.info.step:09}")
accelerator.end_training()
