"""Fine-tune a small pretrained model on 80 chats, and show what it has learnt. `make demo` runs this."""

import argparse
from itertools import islice
from pathlib import Path

import torch
from rich.console import Console
from rich.progress import Progress, TextColumn
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.utils import logging

from batchwell import BatchDataset, check_isolation

QUESTION = "Why do cats purr?"

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder")
parser.add_argument("--steps", type=int, default=24)
options = parser.parse_args()
console = Console(highlight=False, markup=False)
device = "cuda" if torch.cuda.is_available() else "cpu"

# With no address, this starts a private server, which caches in its own memory.
batches = BatchDataset(
    data=Path(__file__).resolve().parent / "data/chats.jsonl",
    tokenizer=options.model,
    task="sft",
    layout="pack",
    max_length=256,
    batch_size=1,
    repeat=True,
    device=device,
)

console.print(f"Loading {options.model} (the first run downloads it).")
logging.set_verbosity_error()
logging.disable_progress_bar()
model = AutoModelForCausalLM.from_pretrained(options.model, dtype="float32").to(device)
tokenizer = AutoTokenizer.from_pretrained(options.model)


def answer():
    chat = [{"role": "user", "content": QUESTION}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt").to(device)
    [ids] = model.eval().generate(**prompt, max_new_tokens=32, do_sample=False)
    return tokenizer.decode(ids[prompt["input_ids"].shape[1] :], skip_special_tokens=True)


console.print(f"\nQuestion: {QUESTION}\nBefore:   {answer()}\n")

optimizer = torch.optim.AdamW(model.train().parameters(), lr=1e-4, fused=True)
losses = []
with Progress(
    *Progress.get_default_columns(), TextColumn("{task.fields[loss]}"), console=console
) as progress:
    bar = progress.add_task("Training", total=options.steps, loss="")
    for batch in islice(batches, options.steps):
        if not losses:
            check_isolation(model, batch)
        loss = model(**batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

        losses.append(loss.item())
        progress.update(bar, advance=1, loss=f"loss {losses[-1]:.2f}")
        if len(losses) % 4 == 0:
            console.print(f"steps {len(losses) - 3:>2} to {len(losses):>2}: loss {sum(losses[-4:]) / 4:.2f}")

console.print(f"\nQuestion: {QUESTION}\nAfter:    {answer()}\n")
stats = batches.stats()
console.print(f"{stats['delivered']} chats came in {stats['batches']} packed batches.")
