"""Run whole jobs, and compare what their ranks get."""

import hashlib
import random

import torch

from batchwell import BatchDataset

# The layouts with one example a row, those that cut none, and all.
PADDED = ("pad", "bucket")
WHOLE = (*PADDED, "pack")
LAYOUTS = (*WHOLE, "concat")
_WORDS = ["the", "a", "river", "stone", "light", "quickly", "under", "seven", "walks", "green", "of", "music"]


def sentences(count, seed=0, longest=30):
    """Texts of many lengths, each of which starts with its own number."""
    rng = random.Random(seed)
    return [f"{index} {' '.join(rng.choices(_WORDS, k=rng.randint(4, longest)))}." for index in range(count)]


def numbered_records(count, longest=24, first_id=100):
    """Tokenized records in which no id comes twice, so that a token shows which record it is from."""
    rng, records = random.Random(count), []
    for _ in range(count):
        length = rng.randint(2, longest)
        records.append({"input_ids": list(range(first_id, first_id + length))})
        first_id += length
    return records


def ranks(address, world_size, state=None, **spec):
    """A fresh dataset for each rank."""
    datasets = [BatchDataset(address, rank=r, world_size=world_size, **spec) for r in range(world_size)]
    for dataset in datasets if state else ():
        dataset.load_state_dict(state)
    return datasets


def steps(address, world_size, state=None, **spec):
    """Each step's batches, one a rank. It fails unless all ranks get the same number."""
    return zip(*ranks(address, world_size, state, **spec), strict=True)


def trained_ids(batches):
    """The ids in these batches in order, but for GPT-2's pads."""
    return [token for batch in batches for token in batch["input_ids"].flatten().tolist() if token != 50256]


def content(batch):
    """A digest of every byte of a batch and of all that its info says, bar the state."""
    info = batch.info
    hasher = hashlib.sha256()
    for key, value in batch.items():
        is_tensor = isinstance(value, torch.Tensor)
        hasher.update(f"{key}={(value.dtype, list(value.shape)) if is_tensor else value}".encode())
        hasher.update(value.numpy().tobytes() if is_tensor else b"")
    facts = (info.epoch, info.step, info.tokens, info.loss_tokens, info.filler.tolist(), info.references)
    hasher.update(repr((facts, [tuple(origin) for origin in info.origins])).encode())
    return hasher.hexdigest()[:16]
