"""Run by either release: print what its client gets from a server. It imports nothing else of this checkout.

Reads `[address, {name: [keywords, state or None]}]` as JSON from stdin.
"""

import hashlib
import json
import sys
from itertools import islice

import torch

import batchwell

STEPS = 40


def describe(batch):
    tensors = {
        key: (str(torch.as_tensor(value).dtype), torch.as_tensor(value).tolist())
        for key, value in batch.items()
    }
    info = batch.info
    facts = (tensors, info.tokens, info.loss_tokens, info.filler.tolist(), info.origins, info.references)
    return [hashlib.sha256(repr(facts).encode()).hexdigest()[:16], info.state]


def run(address, keywords, state):
    try:
        dataset = batchwell.BatchDataset(address, timeout=5, **keywords)
        if state:
            dataset.load_state_dict(state)
        batches = list(map(describe, islice(dataset, STEPS - (state["step"] if state else 0))))
        return {"batches": batches, "count": None if keywords.get("repeat") else dataset.count()}
    except batchwell.BatchwellError as error:
        return {"error": f"{type(error).__name__}: {error}"}


if __name__ == "__main__":
    address, jobs = json.load(sys.stdin)
    print(
        json.dumps(
            {"from": batchwell.__file__, "jobs": {name: run(address, *job) for name, job in jobs.items()}}
        )
    )
