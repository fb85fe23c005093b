"""Loss weights reach the gradient in every trainer, as in a loss that is written out one chat at a time."""

import pytest
import torch

from batchwell import SpecError
from tests.support.data import write_jsonl
from tests.support.tiny_models import CHATS
from tests.support.training import flat, shape

RECORDS = 13


def reply_weight(number):
    """Most chats have none, so some steps have no weights at all."""
    return {3: 0.01, 4: 7}.get(number, 1)


def record_weight(number):
    return (number % 4 + 1) / 64


@pytest.fixture
def edits(tmp_path):
    """For one epoch over these chats, which are also the validation set."""
    records = [
        {"messages": [*chat[:-1], chat[-1] | {"weight": reply_weight(at)}], "votes": at % 4 + 1}
        for at, chat in enumerate(CHATS[:RECORDS])
    ]
    return {
        "chats = .*": f"chats = {write_jsonl(tmp_path / 'chats.jsonl', records)!r}",
        r'(\["epoch"\], |epochs=)2': r"\g<1>1",
        '"validation_share": 0.1, ': "",
        'split="(train|validation)", ': "",
    }


def by_hand(tiny, parameters, numbers, by_record):
    tiny.model.zero_grad()
    total = weight_sum = 0
    for number in numbers:
        losses = -tiny._log_probabilities(CHATS[number], parameters)
        weights = torch.full_like(losses, record_weight(number) if by_record else 1)
        last_reply = len(tiny.tokenizer.encode(CHATS[number][-1]["content"] + "<end>"))
        weights[-last_reply:] *= reply_weight(number)
        total, weight_sum = total + (losses * weights).sum(), weight_sum + weights.sum()
    (total / weight_sum).backward()
    return (total / weight_sum).item(), flat(one.grad for one in tiny.model.parameters())


@pytest.mark.parametrize("script", ["torch", "trainer", "trl_sft", "lightning"])
@pytest.mark.parametrize(
    ("ranks", "accumulation", "keywords"),
    [
        (1, 1, 'layout="pad"'),
        (2, 2, 'loss_weight="votes / 64", flatten=True, shift_labels=True'),
    ],
)
def test_gradients_are_those_of_a_hand_written_weighted_loss(
    script, ranks, accumulation, keywords, train, tiny, edits
):
    edits = shape(2, accumulation) | edits | {'layout="pack"': keywords}
    if script == "torch":
        edits["import BatchDataset"] = "import BatchDataset, weighted_loss"
        edits[r"model\(\*\*batch, num_items_in_batch=labels\).loss"] = (
            "weighted_loss(model(**batch).logits, batch, update)"
        )
    elif script != "lightning":
        edits["save_steps=2"] = "save_strategy='no', max_grad_norm=0"
    runs, by_record = train(script, edits, ranks=ranks), "votes" in keywords
    steps = tiny.by_step(runs)
    assert sorted(number for step in steps for number in step) == list(range(RECORDS))
    for index, numbers in enumerate(steps):
        step = runs[0].steps[index]
        loss, gradient = by_hand(tiny, step.weights, numbers, by_record)
        assert (step.gradient - gradient).norm() < 1e-4 * gradient.norm()
        if script != "lightning":  # Which has the gradient weighed, not the loss.
            assert sum(sum(run.steps[index].losses) for run in runs) / ranks == pytest.approx(loss, 1e-5)
    if "tr" in script:
        expected, _ = by_hand(tiny, runs[0].weights, range(RECORDS), by_record=False)
        assert runs[0].validation_loss == pytest.approx(expected, 1e-5)


@pytest.mark.parametrize(
    ("script", "edit", "error"),
    [
        (
            "lightning",
            {r"return self.model\(\*\*batch\).loss": "return self.model(**batch).logits.mean()"},
            "lost",
        ),
        ("trl_sft", {"save_steps=2": "loss_type='dft'"}, "together with loss_type"),
    ],
)
def test_a_loss_that_the_weights_would_not_reach_is_refused(script, edit, error, train, edits):
    with pytest.raises(SpecError, match=error):
        train(script, edits | edit | {'layout="pack"': "loss_weight=2"}, ranks=1)
