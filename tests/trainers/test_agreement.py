"""Real processes that do not read one stream, or not each its own share."""

import importlib
import os
from unittest import mock

import pytest
import torch.distributed as dist
from torch.utils.data import DataLoader
from tqdm import tqdm

from batchwell import BatchDataset, SpecError
from batchwell._ranks import agreement
from tests.support.data import write_jsonl

PROCESSES = 4


def first_batch(dataset):
    """The error, or ""."""
    try:
        next(iter(dataset))
    except (SpecError, dist.DistError) as error:
        return str(error)
    return ""


def closed_store():
    host = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    return dist.TCPStore("127.0.0.1", host.port)


def set_ups(folder, tokenizer):
    """Each process's errors, by set-up. The last process is the odd one, and comes last."""
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    is_odd = rank == PROCESSES - 1
    spec = {"data": folder, "tokenizer": tokenizer, "task": "causal", "max_length": 8, "batch_size": 1}

    def attempt(dataset, before_odd=lambda: None):
        if is_odd:
            dist.barrier()
            before_odd()
        error = first_batch(dataset)
        if not is_odd:
            dist.barrier()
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

    def loader(**more):
        return DataLoader(BatchDataset(**spec, **more), batch_size=None)

    def after_a_look(looked_at, trained, then=lambda: None):
        if rank == 0:
            first_batch(looked_at)
        dist.barrier()
        then()
        return first_batch(trained)

    errors["a look at another loader"] = after_a_look(loader(seed=1), loader())
    train, state = loader(), next(iter(BatchDataset(**spec, rank=0, world_size=1))).info.state
    errors["a look before a resume"] = after_a_look(
        train, train, lambda: train.dataset.load_state_dict(state)
    )
    tasks = [BatchDataset(**spec, seed=seed) for seed in range(2)]
    errors["tasks in any order"] = "".join(map(first_batch, tasks[:: -1 if is_odd else 1]))
    errors["a bar on one rank"] = attempt(tqdm(BatchDataset(**spec, seed=int(is_odd)), disable=not is_odd))
    errors["two jobs"] = attempt(BatchDataset(**spec, seed=rank // 2, rank=rank % 2, world_size=2))
    errors["seed in a pair"] = attempt(BatchDataset(**spec, seed=int(is_odd), rank=rank // 2, world_size=2))
    pair = BatchDataset(**spec, rank=rank // 2, world_size=2)
    errors["epoch in a pair"] = attempt(pair, lambda: pair.set_epoch(1))

    # Each machine counts only the restarts that it has caused.
    for epoch, restarts in enumerate([(0, 0), (0, 1), (1, 1)]):
        importlib.reload(agreement)
        os.environ["TORCHELASTIC_RESTART_COUNT"] = str(restarts[rank // 2])
        dist.barrier()
        (restarted := BatchDataset(**spec)).set_epoch(epoch)
        errors["restarts"] = attempt(restarted)

    with mock.patch.object(dist.distributed_c10d, "_get_default_store", closed_store):
        errors["the store's process has ended"] = attempt(BatchDataset(**spec))
    with mock.patch.dict(os.environ, BATCHWELL_CHECK_RANKS="0"):
        return errors | {"turned off": attempt(BatchDataset(**spec, seed=rank))}


@pytest.fixture(scope="module")
def errors(launch, tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("texts")
    write_jsonl(folder / "a.jsonl", [{"text": f"number {number}"} for number in range(20)])
    return launch(PROCESSES, set_ups, folder, tiny.folder)


@pytest.mark.parametrize(
    "set_up",
    [
        "right",
        "pairs that share a model",
        "each alone",
        "a worker",
        "a look at another loader",
        "a look before a resume",
        "tasks in any order",
        "two jobs",
        "restarts",
        "the store's process has ended",
        "turned off",
    ],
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
        ("seed in a pair", "seed is 1 here"),
        ("epoch in a pair", "epoch is 1 here and 0 there"),
        ("a bar on one rank", "seed is 1 here"),
        ("share", "read as rank 0 of 4"),
        ("files", "b.jsonl"),
        ("files in a worker", "c.jsonl"),
    ],
)
def test_the_process_that_differs_says_how(set_up, words, errors):
    *others, odd = (own[set_up] for own in errors)
    assert words in odd.partition("Examples would repeat")[0] and not any(others)


def test_a_trainer_that_only_one_process_resumes_from_another_line_is_refused(train):
    short = {"num_train_epochs=2": "max_steps=2", "print.*": ""}
    calls = """if args.process_index:
    trainer.train_dataset.seek(2)
    trainer.train()
else:
    trainer.train()"""
    with pytest.raises(SpecError, match="step is"):
        train("trainer", short | {r"trainer\.train\(.*": calls})
