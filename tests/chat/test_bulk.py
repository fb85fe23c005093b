"""Conversations that are rendered together come out as each does alone, or are left to be rendered alone."""

import random
from unittest.mock import patch

import pytest

from batchwell_server.chat.plans import RenderPlanner
from tests.support.data import read_jsonl, shared
from tests.support.templates import CHATML, TEMPLATES, chat_of, marked, say
from tests.support.tokenizers import random_texts

# What templates search for, and what replies start and end with.
MARKS = ["<think>", "<think>\n", "</think>", "<think", "<|im_end|>", "<|im_start|>assistant\n", "<s>", ">"]
ROLES = [["user", "assistant"], ["system", "user", "assistant"], ["user", "assistant"] * 2, ["assistant"]]


def random_records(count):
    rng = random.Random(0)
    texts = [text.strip() for text in random_texts(0, 100)]

    def message(role):
        head, tail = (rng.choice([*MARKS, " ", "\n"]) if rng.random() < 0.1 else "" for _ in range(2))
        return say(role, head + rng.choice(texts) + tail)

    for _ in range(count):
        messages = list(map(message, rng.choice(ROLES)))
        messages[-1] |= rng.choice([{}, {}, {}, {"weight": 0}, {"reasoning_content": rng.choice(texts)}])
        first = rng.choice([0, 0, len(messages) - 1])
        yield messages[:first], messages[first:], None, None, None


def share_in_bulk(chat, records):
    rendered = chat.render_most(records)
    with patch.object(RenderPlanner, "trace", return_value=None):  # Jinja alone is the oracle.
        for index, one in rendered.items():
            assert one == chat.render(*records[index]), records[index]
    return len(rendered) / len(records)


@pytest.mark.parametrize(
    "name", ["smollm2", "llama3_1", "qwen3", "qwen3_training", "gemma3", "mistral", "phi3", "olmo3_think"]
)
def test_bulk_equals_one_by_one_on_random_unicode(name):
    assert share_in_bulk(chat_of(TEMPLATES[name]), list(random_records(400))) > 0.2


@pytest.mark.parametrize("options", [{"train_on": "last"}, {"train_on": "all"}, {"system": "Be brief.\n"}])
def test_bulk_follows_the_options(options):
    assert share_in_bulk(chat_of(CHATML, **options), list(random_records(400))) > 0.2


@pytest.mark.parametrize("name", ["smollm2", "qwen3", "qwen3_training"])
def test_bulk_equals_one_by_one_on_real_chats_and_serves_nearly_all(name):
    chats = [record["messages"] for record in read_jsonl(shared("data/bench/chats.jsonl")).values()][::8]
    assert share_in_bulk(chat_of(TEMPLATES[name]), [([], chat, None, None, None) for chat in chats]) > 0.95


@pytest.mark.parametrize(
    ("source", "before", "reply", "expected"),
    [
        (CHATML + "{{ 'Well,' if add_generation_prompt }}", "q", "Well,yes", "Well,⟦yes<|im_end|>⟧\n"),
        (
            "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}{{ '</s>--' if not m.name }}{% endfor %}",
            "q",
            "yes--",
            "⟦yes⟧--",
        ),
        (
            "{% for m in messages %}{% if m.name %}({{ messages[0].content }}){% endif %}"
            "{{ m.role }}: {{ m.content }}</s>{% endfor %}",
            "my assistant: Bo",
            "yes",
            "(my assistant: ⟦Bo)assistant: yes</s>⟧",
        ),
    ],
    ids=["a header that goes on in the reply", "a separator in the reply", "a header in an earlier text"],
)
def test_a_text_that_moves_the_edge_of_a_reply_is_rendered_alone(source, before, reply, expected):
    record = ([], [say("user", before), say("assistant", reply, name="Bo")], None, None, None)
    assert marked(chat_of(source).render(*record)).endswith(expected)
    assert chat_of(source).render_most([record] * 2) == {}
