"""A job of a few steps, for tests of the client."""

import json
from dataclasses import replace

import torch

from batchwell._state import State
from tests.support.data import GPT2


def write_job(folder, records=40, extra_lines=()):
    """Record i has i + 2 tokens, its eos included."""
    lines = [json.dumps({"text": "a" + " a" * index}) for index in range(records)]
    (folder / "text.jsonl").write_text("\n".join([*lines, *extra_lines]) + "\n")
    return {
        "data": folder / "text.jsonl",
        "tokenizer": GPT2,
        "task": "causal",
        "max_length": 64,
        "batch_size": 6,
    }


def without_earlier_epochs(state):
    """Their accounts are the only part of a state that depends on how it was reached."""
    read = State.from_dict(state)
    return replace(read, ledger=replace(read.ledger, earlier={})).to_dict()


def plain(batches):
    """Batches as values that compare."""
    return [
        {
            "tensors": {key: torch.as_tensor(value).tolist() for key, value in batch.items()},
            "origins": batch.info.origins,
            "state": without_earlier_epochs(batch.info.state),
        }
        for batch in batches
    ]


def epoch_of(dataset, epoch):
    dataset.set_epoch(epoch)
    return plain(dataset)
