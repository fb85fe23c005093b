"""Cuts and stops that teach the wrong thing are noted, and warned of."""

import pytest

from batchwell import BatchDataset
from tests.support.data import GPT2, SMOL, T5, read_jsonl, reference, shared
from tests.support.glm import save_glm_tokenizer
from tests.support.tasks import dataset_of, pairs
from tests.support.templates import CHATML, TEMPLATES

LONG = "word " * 80


def noted(server, folder, records, **keywords):
    list(dataset := dataset_of(server, folder, records, **keywords))
    return dataset.stats()["noted"]


def test_the_answers_of_gsm8k_that_lose_their_stop_are_counted(server, caplog):
    data, tokenizer = shared("data/as-published/gsm8k_test.jsonl"), reference(SMOL)
    chats = [
        [{"role": "user", "content": one["question"]}, {"role": "assistant", "content": one["answer"]}]
        for one in read_jsonl(data).values()
    ]
    # The stop token is the last but one, before a line break.
    expected = sum(len(ids) - 1 > 300 for ids in tokenizer.apply_chat_template(chats)["input_ids"])
    list(
        dataset := BatchDataset(
            server.address, data=data, tokenizer=SMOL, task="sft", max_length=300, batch_size=64
        )
    )
    assert dataset.stats()["noted"] == {"stop_cut": expected} == {"stop_cut": 163}
    assert "in 163 records max_length cuts off the end of a reply" in caplog.text


@pytest.mark.parametrize(
    ("task", "tokenizer"), [("sft", SMOL), ("prefix_lm", GPT2), ("seq2seq", T5), ("glm", "")]
)
def test_a_reply_that_loses_its_stop_is_noted(server, folder, task, tokenizer):
    spec = {"task": task, "tokenizer": tokenizer or save_glm_tokenizer(folder / "glm")}
    records = pairs(("Q", "A"), ("Q", LONG), (LONG, "A"))
    assert noted(server, folder, records, **spec) == {"stop_cut": 1}
    assert noted(server, folder, records, overlong="drop", **spec) == {}


def test_a_pair_that_the_cut_makes_identical_is_noted(server, folder, caplog):
    sides = [(LONG + "yes", LONG + "no"), ("yes " + LONG, "no"), ("same", "same"), ("yes", "no")]
    records = [{"prompt": "Q", "chosen": chosen, "rejected": rejected} for chosen, rejected in sides]
    assert noted(server, folder, records, tokenizer=GPT2, task="preference") == {
        "pair_identical": 1,
        "stop_cut": 2,
    }
    assert "in 1 record the chosen and the rejected answer are the same after the cut" in caplog.text


@pytest.mark.parametrize("task", ["sft", "preference"])
def test_a_stop_that_is_not_one_token_is_noted(server, folder, caplog, task):
    records = [{"prompt": "Q", "response": "A", "chosen": "A", "rejected": "B"}]
    spec = {
        "tokenizer": GPT2,
        "task": {task: {"chat_template": CHATML}},
        "ignore": ["response"] * (task != "sft"),
    }
    assert noted(server, folder, records, **spec) == {"stop_in_pieces": 1}
    assert "added_tokens" in caplog.text
    assert noted(server, folder, records, added_tokens=["<|im_start|>", "<|im_end|>"], **spec) == {}


def test_a_pair_with_no_stop_token_is_noted(server, folder):
    task = {"preference": {"chat_template": TEMPLATES["glm4moe"]}}
    records = [{"prompt": "Q", "chosen": "A", "rejected": "B"}]
    assert noted(server, folder, records, tokenizer=SMOL, task=task) == {"no_stop_token": 1}
