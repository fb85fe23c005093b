"""Each trainer's example, on two processes."""

import pytest
import torch

from batchwell import BatchDataset
from tests.support.data import read_jsonl
from tests.support.tiny_models import CHATS
from tests.support.training import EXAMPLES, SCRIPTS, shape


def in_split(script, split, server, tiny, share=0.1):
    """The numbers of its records."""
    data = EXAMPLES / "data" / ("preferences.jsonl" if script == "trl_dpo" else "chats.jsonl")
    task = "preference" if script == "trl_dpo" else "sft"
    spec = {"tokenizer": tiny.folder, "max_length": 256, "batch_size": 8, "validation_share": share}
    dataset = BatchDataset(server.address, data=data, task=task, split=split, **spec)
    offsets = list(read_jsonl(data))
    return sorted(offsets.index(origin.record) for batch in dataset for origin in batch.info.origins)


@pytest.mark.parametrize("script", SCRIPTS)
def test_a_run_that_crashes_in_its_second_epoch_ends_with_the_same_weights(
    script, train, tiny, examples_server
):
    unbroken = train(script)
    steps, wanted = tiny.by_step(unbroken), in_split(script, "train", examples_server, tiny)
    seen = [number for step in steps for number in step]
    assert sorted(seen[: len(wanted)]) == sorted(seen[len(wanted) :]) == wanted
    assert seen[: len(wanted)] != seen[len(wanted) :]

    train(script, output="run", crash_at=len(steps) - 1)
    resumed = train(script, output="run")
    assert 0 < len(resumed[0].steps) < len(steps) / 2
    assert tiny.by_step(resumed) == steps[-len(resumed[0].steps) :]
    assert all(torch.equal(rank.weights, unbroken[0].weights) for rank in resumed)


@pytest.mark.parametrize("script", SCRIPTS)
def test_loss_and_gradients_are_those_of_the_examples_however_a_step_is_split(
    script, train, tiny, examples_server
):
    pairs = script == "trl_dpo"
    share = 0.5561
    held_out = in_split(script, "validation", examples_server, tiny, share)
    assert len(held_out) == 2 * 23 + 1, "A rank's last batch must be all filler, as for the other 33."
    edits = {
        r'(\["epoch"\], |epochs=)2': r"\g<1>1",
        '"validation_share": 0.1': f'"validation_share": {share}',
        '"validation", batch_size=2': '"validation", batch_size=23',
    }
    if "tr" in script:
        edits["save_steps=2"] = "save_strategy='no', max_grad_norm=0"
    orders = []
    for ranks, rows, accumulation in [(1, 8, 1), (2, 4, 1), (1, 4, 2)]:
        runs = train(script, edits | shape(rows, accumulation), ranks=ranks)
        orders.append(tiny.by_step(runs))
        for index, numbers in enumerate(orders[-1]):
            step = runs[0].steps[index]
            loss, gradient = tiny.loss(step.weights, numbers, pairs)
            assert (step.gradient - gradient).norm() < 1e-4 * gradient.norm()
            if script != "lightning":  # Which has the gradient weighed, not the loss.
                assert sum(sum(run.steps[index].losses) for run in runs) / ranks == pytest.approx(loss, 1e-5)
        assert runs[0].validation_loss == pytest.approx(tiny.loss(runs[0].weights, held_out, pairs)[0], 1e-5)
    assert orders[0] == orders[1] == orders[2]
    assert len(held_out) + sum(map(len, orders[0])) == len(CHATS)
