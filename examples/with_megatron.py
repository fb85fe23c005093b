"""Megatron's batch and its loss, with ranks from megatron-core's parallel state.

torchrun --nproc-per-node 2 examples/with_megatron.py HuggingFaceTB/SmolLM2-135M-Instruct

Megatron's GPTModel needs a GPU, so a transformers model stands in for it, behind the same call.
"""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron.core import parallel_state
from torch.nn.parallel import DistributedDataParallel
from transformers import AutoModelForCausalLM

from batchwell import BatchDataset

name = sys.argv[1]
chats = Path(__file__).resolve().parent / "data/chats.jsonl"
dist.init_process_group("gloo")
parallel_state.initialize_model_parallel(tensor_model_parallel_size=1)
stand_in = DistributedDataParallel(AutoModelForCausalLM.from_pretrained(name, dtype="float32").train())
optimizer = torch.optim.AdamW(stand_in.parameters(), lr=1e-4)


def model(tokens, position_ids, attention_mask, labels):
    """As GPTModel: True in the mask blocks, the labels are not shifted again, and each token has a loss."""
    logits = stand_in(tokens, position_ids=position_ids, attention_mask=~attention_mask).logits
    return F.cross_entropy(logits.transpose(1, 2), labels, reduction="none")


spec = {"data": chats, "validation_share": 0.1, "tokenizer": name, "task": "sft", "max_length": 256}
train = BatchDataset(**spec, split="train", layout="pack", batch_size=2, keys="megatron", dense_mask="bool")

for batch in train:
    losses = model(batch["tokens"], batch["position_ids"], batch["attention_mask"], labels=batch["labels"])
    loss = (losses * batch["loss_mask"]).sum() / batch.info.loss_tokens
    (loss * parallel_state.get_data_parallel_world_size()).backward()
    optimizer.step()
    optimizer.zero_grad()
dist.destroy_process_group()
