"""TRL's DPOTrainer. Run it again to resume.

torchrun --nproc-per-node 2 examples/with_trl_dpo.py HuggingFaceTB/SmolLM2-135M-Instruct runs/dpo
"""

import sys
from pathlib import Path

import torch
import trl

from batchwell import BatchDataset
from batchwell.transformers import TrainerMixin

name, output = sys.argv[1:]
pairs = Path(__file__).resolve().parent / "data/preferences.jsonl"
args = trl.DPOConfig(
    output,
    num_train_epochs=2,
    gradient_accumulation_steps=2,
    learning_rate=1e-5,
    save_steps=2,
    save_total_limit=2,
    use_cpu=not torch.cuda.is_available(),
    bf16=torch.cuda.is_available(),
)


class DPOTrainer(TrainerMixin, trl.DPOTrainer):
    pass


task = {"preference": {"chat_template": True}}
spec = {"data": pairs, "validation_share": 0.1, "tokenizer": name, "task": task, "max_length": 256}
trainer = DPOTrainer(
    name,
    args=args,
    train_dataset=BatchDataset(**spec, split="train", batch_size=2),
    eval_dataset=BatchDataset(**spec, split="validation", batch_size=2),
)
trainer.train(resume_from_checkpoint=any(Path(output).glob("checkpoint-*")))
print(f"validation loss {trainer.evaluate()['eval_loss']:.6f}")
