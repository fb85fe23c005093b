"""Real processes that do not read one stream, or not each its own share."""

import os

import pytest
import torch.distributed as dist
from torch.utils.data import DataLoader

from batchwell import BatchDataset, SpecError
from tests.support.data import write_jsonl

PROCESSES = 4


def first_batch(dataset):
    """The error, or ""."""
    try:
        next(iter(dataset))
    except SpecError as error:
        return str(error)
    return ""


def set_ups(folder, tokenizer):
    """Each process's errors, by set-up. The last process is the odd one, and comes last."""
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    is_odd = rank == PROCESSES - 1
    spec = {"data": folder, "tokenizer": tokenizer, "task": "causal", "max_length": 8, "batch_size": 1}

    def attempt(dataset, before_odd=lambda: None):
        error = "" if is_odd else first_batch(dataset)
        dist.barrier()
        if is_odd:
            before_odd()
            error = first_batch(dataset)
        dist.barrier()
        return error

    state = list(BatchDataset(**spec, rank=0, world_size=1))[PROCESSES].info.state
    resumed, later = BatchDataset(**spec), BatchDataset(**spec)
    errors = {
        "right": attempt(BatchDataset(**spec)),
        "pairs that share a model": attempt(BatchDataset(**spec, rank=rank // 2, world_size=2)),
        "each alone": attempt(BatchDataset(**spec, seed=rank, rank=0, world_size=1)),
        "seed": attempt(BatchDataset(**spec, seed=int(is_odd))),
        "batch_size": attempt(BatchDataset(**spec | {"batch_size": 1 + is_odd})),
        "position": attempt(resumed, lambda: resumed.load_state_dict(state)),
        "epoch": attempt(later, lambda: later.set_epoch(1)),
        "share": attempt(BatchDataset(**spec, rank=0 if is_odd else rank, world_size=PROCESSES)),
        "files": attempt(BatchDataset(**spec), lambda: write_jsonl(folder / "b.jsonl", [{"text": "late"}])),
        "a worker": attempt(DataLoader(BatchDataset(**spec), batch_size=None, num_workers=1)),
        "files in a worker": attempt(
            DataLoader(BatchDataset(**spec), batch_size=None, num_workers=1),
            lambda: write_jsonl(folder / "c.jsonl", [{"text": "later"}]),
        ),
    }
    os.environ["BATCHWELL_CHECK_RANKS"] = "0"
    return errors | {"turned off": attempt(BatchDataset(**spec, seed=rank))}


@pytest.fixture(scope="module")
def errors(launch, tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("texts")
    write_jsonl(folder / "a.jsonl", [{"text": f"number {number}"} for number in range(20)])
    return launch(PROCESSES, set_ups, folder, tiny.folder)


@pytest.mark.parametrize(
    "set_up", ["right", "pairs that share a model", "each alone", "a worker", "turned off"]
)
def test_a_sound_set_up_passes(set_up, errors):
    assert [own[set_up] for own in errors] == [""] * PROCESSES


@pytest.mark.parametrize(
    ("set_up", "words"),
    [
        ("seed", "seed is 1 here"),
        ("batch_size", "batch_size is 2 here and 1 there"),
        ("position", "step is 5 here and 0 there"),
        ("epoch", "epoch is 1 here and 0 there"),
        ("share", "read as rank 0 of 4"),
        ("files", "b.jsonl"),
        ("files in a worker", "c.jsonl"),
    ],
)
def test_the_process_that_differs_says_how(set_up, words, errors):
    *others, odd = (own[set_up] for own in errors)
    assert words in odd.partition("Examples would repeat")[0] and not any(others)
