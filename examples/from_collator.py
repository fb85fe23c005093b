"""A hand-written collator and the BatchDataset that replaces it, side by side.

python examples/from_collator.py HuggingFaceTB/SmolLM2-135M-Instruct
"""

import json
import sys
from pathlib import Path

import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader
from transformers import AutoTokenizer

from batchwell import BatchDataset

name = sys.argv[1]
path = Path(__file__).resolve().parent / "data/preferences.jsonl"
tokenizer = AutoTokenizer.from_pretrained(name)


def collate(records):
    ids, labels = [], []
    for record in records:
        chat = [{"role": "user", "content": record["prompt"]}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
        chat.append({"role": "assistant", "content": record["chosen"]})
        whole = tokenizer.apply_chat_template(chat)["input_ids"]
        end = whole.index(tokenizer.eos_token_id, len(prompt)) + 1
        ids.append(torch.tensor(whole))
        labels.append(
            torch.tensor([-100] * len(prompt) + whole[len(prompt) : end] + [-100] * len(whole[end:]))
        )
    return {
        "input_ids": pad_sequence(ids, True, tokenizer.pad_token_id),
        "attention_mask": pad_sequence([torch.ones_like(row) for row in ids], True, 0),
        "labels": pad_sequence(labels, True, -100),
    }


records = [json.loads(line) for line in path.read_text().splitlines()]
old = DataLoader(records, batch_size=8, collate_fn=collate)

new = BatchDataset(
    data=path,
    columns={"prompt": "prompt", "response": "chosen"},
    tokenizer=name,
    task="sft",
    max_length=512,
    batch_size=8,
    shuffle=False,
)

for before, after in zip(old, new, strict=True):
    for key in before:
        assert torch.equal(before[key], after[key]), (key, after.info.origins)
print(f"All {len(old)} batches are the same.")
