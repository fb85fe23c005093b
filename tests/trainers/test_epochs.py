"""Epochs of unequal length, endless streams and changed batch shapes, in the trainers that own the loop."""

import pytest
import torch

from batchwell import BatchDataset
from tests.support.tiny_models import CHATS
from tests.support.training import EXAMPLES, shape

UNEVEN = {"layout": "pack", "max_length": 128, "shuffle_window": 1024, "batch_size": 2}
WHOLE = 'split="train", layout="pack", batch_size=2'
EVERY_STEP = {"trainer": {"save_steps=2": "save_steps=1"}, "lightning": {"train_steps=2": "train_steps=1"}}
AT_EPOCH_END = {
    "trainer": {"save_steps=2": "save_strategy='epoch'"},
    "lightning": {"every_n_train_steps=2": "save_on_train_epoch_end=True"},
}
MAX_STEPS = {
    "trainer": "num_train_epochs=2",
    "lightning": "max_epochs=2",
}
ALL = list(range(len(CHATS)))


def on_all_chats(**spec):
    return {r"\*\*spec, " + WHOLE: f"**spec | {spec | {'validation_share': None}}"}


def in_epochs(steps):
    """The steps of each epoch. An epoch must end with a step, and hold every chat once."""
    epochs, epoch = [], []
    for step in steps:
        epoch.append(step)
        if sum(map(len, epoch)) >= len(ALL):
            assert sorted(number for step in epoch for number in step) == ALL
            epochs.append(epoch)
            epoch = []
    return epochs, epoch


def assert_resumes(train, tiny, script, edits, unbroken, crash_at, ranks=1):
    """From a checkpoint just before that step."""
    output = f"crash-{crash_at}-{hash(str(edits))}"
    train(script, edits, output=output, crash_at=crash_at, ranks=ranks)
    resumed = train(script, edits, output=output, ranks=ranks)
    assert tiny.by_step(resumed) == tiny.by_step(unbroken)[crash_at:]
    assert torch.equal(resumed[0].weights, unbroken[0].weights)


@pytest.fixture(scope="module")
def uneven(examples_server, tiny):
    """A spec whose second epoch has more steps than its first, neither a multiple of the accumulation."""
    spec = {"data": EXAMPLES / "data/chats.jsonl", "tokenizer": tiny.folder, "task": "sft", **UNEVEN}
    for seed in range(100):
        dataset = BatchDataset(examples_server.address, **spec, seed=seed)
        first = dataset.count()
        dataset.set_epoch(1)
        if first % 6 == 0 and dataset.count() == first + 1:
            return on_all_chats(**UNEVEN, seed=seed) | {r"(accumulation_steps=|grad_batches=)2": r"\g<1>6"}
    raise AssertionError("No seed gives such epochs.")


@pytest.mark.parametrize("script", ["trainer", "lightning"])
def test_a_longer_second_epoch_loses_nothing_wherever_the_run_is_stopped(script, train, tiny, uneven):
    edits = uneven | EVERY_STEP[script]
    unbroken = train(script, edits, ranks=1)
    (first, second), rest = in_epochs(tiny.by_step(unbroken))
    assert len(second) == len(first) + 1 and not rest

    assert_resumes(train, tiny, script, edits, unbroken, crash_at=len(first))
    assert_resumes(train, tiny, script, edits, unbroken, crash_at=2 * len(first))
    assert_resumes(train, tiny, script, uneven | AT_EPOCH_END[script], unbroken, crash_at=len(first))


@pytest.mark.parametrize("validates", [True, False])
@pytest.mark.parametrize("saving", [EVERY_STEP, AT_EPOCH_END], ids=["every step", "at epoch end"])
def test_lightning_with_max_steps_goes_on_in_the_next_epoch(saving, validates, train, tiny):
    edits = on_all_chats(batch_size=16) | {"max_epochs=2": "max_steps=8"} | saving["lightning"]
    if not validates:
        edits |= {r"    validation=Batch.*\n": "", r"print.*": ""}
    unbroken = train("lightning", edits, ranks=1)
    epochs, rest = in_epochs(tiny.by_step(unbroken))
    assert [len(steps) for steps in (*epochs, rest)] == [3, 3, 2]
    assert_resumes(train, tiny, "lightning", edits, unbroken, crash_at=3)


@pytest.mark.parametrize("script", ["trainer", "lightning"])
def test_an_endless_stream_resumes_in_its_second_pass(script, train, tiny):
    """A pass is four whole steps. One that spanned two passes could rightly hold a chat twice."""
    edits = on_all_chats(batch_size=5, repeat=True) | {MAX_STEPS[script]: "max_steps=8", "print.*": ""}
    unbroken = train(script, edits)
    passes, rest = in_epochs(tiny.by_step(unbroken))
    assert [len(steps) for steps in passes] == [4, 4] and passes[0] != passes[1] and not rest
    assert_resumes(train, tiny, script, edits, unbroken, crash_at=6, ranks=2)


@pytest.mark.parametrize("script", ["trainer", "lightning"])
def test_a_run_goes_on_under_another_batch_shape(script, train, tiny):
    edits = {'layout="pack", ': "", "print.*": ""}
    before = train(script, edits | shape(4, 2), output="run", crash_at=2)
    after = train(script, edits | shape(5, 3), output="run", ranks=1)
    seen = [number for step in tiny.by_step(before) + tiny.by_step(after) for number in step]
    half = len(seen) // 2
    assert len(set(seen[:half])) == half == 72 and sorted(seen[:half]) == sorted(seen[half:])


def test_lightning_takes_an_interrupted_update_again(train, tiny):
    """Validation, and with it the checkpoint, comes after three batches: in the middle of the second step."""
    edits = on_all_chats(batch_size=8) | {
        "max_epochs=2": "max_epochs=1, val_check_interval=3",
        "every_n_train_steps=2": "save_on_train_epoch_end=False",
    }
    assert_resumes(train, tiny, "lightning", edits, train("lightning", edits, ranks=1), crash_at=1)


def test_lightning_cuts_an_endless_stream_into_epochs_without_losing_a_batch(train, tiny):
    edits = on_all_chats(batch_size=8, repeat=True) | {"max_epochs=2": "max_epochs=2, limit_train_batches=5"}
    [run] = train("lightning", edits, ranks=1)
    [steps], rest = in_epochs(tiny.by_step([run]))
    assert [len(step) for step in steps] == [16, 16, 8] * 2 and not rest
    _, gradient = tiny.loss(run.steps[2].weights, steps[2])
    assert (run.steps[2].gradient - gradient).norm() < 1e-4 * gradient.norm()


def test_trainer_plans_a_fraction_of_an_epoch_and_does_nothing_once_finished(train, tiny):
    edits = on_all_chats(batch_size=10) | {
        "epochs=2": "epochs=1.5, logging_steps=1",
        "print.*": "report = [entry['epoch'] for entry in trainer.state.log_history if 'loss' in entry]",
    }
    [run] = train("trainer", edits, output="run", ranks=1)
    assert run.report == [0.25, 0.5, 0.75, 1, 1.25, 1.5]
    assert not train("trainer", edits, output="run", ranks=1)[0].steps
