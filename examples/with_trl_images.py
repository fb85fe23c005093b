"""TRL's SFTTrainer on packed rows of images, from a Parquet file that embeds them. Run it again to resume.

python examples/with_trl_images.py HuggingFaceTB/SmolVLM-256M-Instruct runs/shapes
"""

import sys
from pathlib import Path

import torch
import trl

from batchwell import BatchDataset
from batchwell.transformers import TrainerMixin

name, output = sys.argv[1:]
args = trl.SFTConfig(
    output,
    max_steps=3,
    learning_rate=1e-4,
    logging_steps=1,
    save_steps=2,
    use_cpu=not torch.cuda.is_available(),
    bf16=torch.cuda.is_available(),
)


class SFTTrainer(TrainerMixin, trl.SFTTrainer):
    pass


shapes = BatchDataset(
    data=Path(__file__).resolve().parent / "data/shapes.parquet",
    tokenizer=name,
    processor={"do_image_splitting": False},  # One tile per image, so that a CPU can do it.
    task="sft",
    layout="pack",
    max_length=192,
    batch_size=1,
)
trainer = SFTTrainer(name, args, train_dataset=shapes)
trainer.model.model.vision_model.requires_grad_(False)
trainer.train(resume_from_checkpoint=any(Path(output).glob("checkpoint-*")))
