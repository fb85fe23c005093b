"""Train on any spec file, from the root of the repository. Run it again to resume.

python examples/train_recipe.py examples/recipes/pretrain.yaml HuggingFaceTB/SmolLM2-135M runs/pretrain
"""

import sys
from pathlib import Path

import torch
import yaml
from transformers import AutoModelForCausalLM, TrainingArguments

from batchwell import BatchDataset
from batchwell.transformers import Trainer

recipe, name, output = sys.argv[1:]
spec = yaml.safe_load(Path(recipe).read_text(encoding="utf-8"))
dataset = BatchDataset(**spec | {"tokenizer": name})
args = TrainingArguments(
    output,
    num_train_epochs=1,
    learning_rate=3e-4,
    logging_steps=5,
    save_steps=10,
    save_total_limit=2,
    use_cpu=not torch.cuda.is_available(),
)
trainer = Trainer(AutoModelForCausalLM.from_pretrained(name, dtype="float32"), args, train_dataset=dataset)
trainer.train(resume_from_checkpoint=any(Path(output).glob("checkpoint-*")))
for source, account in dataset.stats()["sources"].items():
    print(f"{source}: {account['tokens']:,} tokens, {account['passes']:.2f} passes")
