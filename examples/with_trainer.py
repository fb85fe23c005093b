"""transformers' Trainer. Run it again to resume.

torchrun --nproc-per-node 2 examples/with_trainer.py HuggingFaceTB/SmolLM2-135M-Instruct runs/trainer
"""

import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, TrainingArguments

from batchwell import BatchDataset
from batchwell.transformers import Trainer

name, output = sys.argv[1:]
chats = Path(__file__).resolve().parent / "data/chats.jsonl"
model = AutoModelForCausalLM.from_pretrained(name, dtype="float32")
args = TrainingArguments(
    output,
    num_train_epochs=2,
    gradient_accumulation_steps=2,
    learning_rate=1e-4,
    save_steps=2,
    save_total_limit=2,
    use_cpu=not torch.cuda.is_available(),
)

spec = {"data": chats, "validation_share": 0.1, "tokenizer": name, "task": "sft", "max_length": 256}
trainer = Trainer(
    model,
    args,
    train_dataset=BatchDataset(**spec, split="train", layout="pack", batch_size=2),
    eval_dataset=BatchDataset(**spec, split="validation", batch_size=2),
)
trainer.train(resume_from_checkpoint=any(Path(output).glob("checkpoint-*")))
print(f"validation loss {trainer.evaluate()['eval_loss']:.6f}")
