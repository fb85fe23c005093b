"""`train_on="each"`. tests/chat/test_corpus.py holds every template's examples to their prompts."""

import json
from pathlib import Path

import pytest
import torch
from transformers import AutoTokenizer

from batchwell import SpecError
from batchwell_server.chat.chat import Chat
from batchwell_server.tasks.each_reply import encode_pairs
from tests.support.cli import output
from tests.support.data import SMOL, write_jsonl
from tests.support.records import encode_file
from tests.support.tasks import dataset_of
from tests.support.templates import CHATML, TEMPLATES, say
from tests.support.tokenizers import KINDS, load, save_bpe

CHAT = [
    say("user", "One?"),
    say("assistant", "1", reasoning_content="Count."),
    say("user", "Two?"),
    say("assistant", "<think>\nCount on.\n</think>\n\n2"),
    say("user", "Three?"),
    say("assistant", "3"),
]


def long_chat(turns):
    return [say(role, f"{role} {turn}") for turn in range(turns) for role in ("user", "assistant")]


@pytest.fixture
def each(tmp_path):
    def each(template, messages=CHAT, **options):
        path = Path(write_jsonl(tmp_path / "chats.jsonl", [{"messages": messages}]))
        return encode_file(path, options={"train_on": "each", "chat_template": template} | options)

    return each


@pytest.mark.parametrize(
    ("name", "form"),
    [
        ("qwen3", "<think>\n{}\n</think>\n\n{}<|im_end|>"),
        # Its prompt opens the reasoning, and it prints none, not even in the last turn.
        ("deepseek_r1_distill", "{}\n</think>\n\n{}<｜end▁of▁sentence｜>"),
    ],
)
def test_the_reasoning_of_every_turn_is_trained_and_none_is_in_a_prompt(each, name, form):
    encoded = each(TEMPLATES[name])
    assert encoded.trained == [form.format(*one) for one in (("Count.", 1), ("Count on.", 2), ("", 3))]
    assert [text.count("Count") for text in encoded.texts] == [1, 1, 0]
    assert not encoded.group("noted") and not encoded.group("unused")
    assert each(TEMPLATES[name], train_on="assistant").group("noted")["reply_shortened"] == 1


def test_reasoning_that_the_prompt_has_closed_is_left_out_and_noted(each):
    encoded = each(TEMPLATES["qwen3"], template_args={"enable_thinking": False})
    assert encoded.trained == ["1<|im_end|>", "2<|im_end|>", "3<|im_end|>"]
    assert all(text.count("</think>") == 1 for text in encoded.texts)
    assert encoded.group("noted")["reasoning_off"] == 1


def test_an_opening_reply_and_one_of_weight_0_are_only_context(each):
    messages = [say("assistant", "Hello"), *long_chat(2)]
    messages[2]["weight"] = 0
    encoded = each(CHATML, messages)
    assert encoded.trained == ["assistant 1<|im_end|>"]
    assert "Hello" in encoded.texts[0] and "assistant 0" in encoded.texts[0]


def test_a_long_chat_gives_no_more_than_max_replies_and_says_so(each):
    encoded = each(CHATML, long_chat(500))
    assert encoded.trained == [f"assistant {turn}<|im_end|>" for turn in range(32)]
    assert encoded.group("noted") == {"replies_left_out": 1}
    assert len(each(CHATML, long_chat(40), max_replies=40).trained) == 40
    with pytest.raises(SpecError, match="max_replies acts only under"):
        each(CHATML, train_on="last", max_replies=3)


@pytest.mark.parametrize("kind", ["qwen", "llama2"])
def test_no_token_straddles_the_end_of_a_prompt(tmp_path, kind):
    """The second kind would also put a space before a reply that is tokenized alone."""
    template = (
        "{% for m in messages %}{{ 'Q: ' if m.role == 'user' else 'A: ' }}{{ m.content }}{{ eos_token }}"
        "{% endfor %}{% if add_generation_prompt %}{{ 'A: ' }}{% endif %}"
    )
    folder = save_bpe(tmp_path, *KINDS[kind][1])
    tokenizer, oracle = load(kind, folder), AutoTokenizer.from_pretrained(folder, chat_template=template)
    messages = [say("user", "Hi"), say("assistant", "the")]
    chat = Chat(tokenizer.vocabulary, chat_template=template, train_on="each")
    [ids] = encode_pairs(chat.render_each([], messages, max_replies=1), chat, tokenizer).tolist()
    prompt = oracle.apply_chat_template(messages[:1], add_generation_prompt=True)["input_ids"]
    whole = oracle.apply_chat_template(messages)["input_ids"]
    assert ids[: len(prompt)] == prompt != whole[: len(prompt)]
    assert "".join(oracle.convert_ids_to_tokens(ids)) == "".join(oracle.convert_ids_to_tokens(whole))


@pytest.mark.parametrize("overlong", ["truncate", "drop"])
def test_a_chat_counts_as_one_record_whatever_becomes_of_its_replies(server, folder, overlong):
    chats = [long_chat(2), long_chat(9), [say("user", "long " * 99), *long_chat(3)[1:]], long_chat(1)[:1]]
    records = [{"messages": chat, "id": number} for number, chat in enumerate(chats)]
    task = {"sft": {"train_on": "each", "system": "Hi"}}
    dataset = dataset_of(server, folder, records, tokenizer=SMOL, task=task, overlong=overlong, keep=["id"])
    assert [number for batch in dataset for number in batch.info.columns["id"]] == [0, 0, 1, 1, 1]
    stats = dataset.stats()
    assert (stats["read"], stats["delivered"], sum(stats["dropped"].values())) == (4, 2, 2)
    assert stats["cut"]["examples"] >= 6


def test_a_replys_weight_and_its_records_are_on_its_own_example(server, folder):
    messages = long_chat(3)
    messages[1]["weight"], messages[5]["loss_scale"] = 0.5, 3
    task = {"sft": {"train_on": "each"}}
    records = [{"messages": messages, "votes": 2}]
    dataset = dataset_of(
        server, folder, records, tokenizer=SMOL, task=task, batch_size=3, max_length=128, loss_weight="votes"
    )
    [batch] = dataset
    assert torch.equal(batch.info.loss_weights, (batch["labels"] != -100) * torch.tensor([[1.0], [2], [6]]))
    assert batch.info.loss_weight_sum == batch.info.loss_weights.sum() and not dataset.stats()["unused"]


def test_preview_and_stats_show_an_example_per_reply(server, folder):
    data = write_jsonl(folder / "chats.jsonl", [{"messages": long_chat(3)}])
    spec = {"data": data, "tokenizer": SMOL, "task": "sft", "option": "train_on=each", "max_length": 128}
    report = json.loads(output("stats", "--json", server=server.address, batch_size=1, **spec))
    assert (report["delivered"], report["steps"]) == (1, 3)
    shown = output("preview", server=server.address, batch_size=3, **spec)
    assert [shown.count(f"assistant {turn}") for turn in range(3)] == [3, 2, 1]
