"""Every template that ships with `trl`, against `transformers`, its tagged twin and unique words."""

import json
import re
from datetime import datetime
from types import SimpleNamespace

import pytest
from transformers.utils import chat_template_utils

from batchwell_server.chat.messages import Rejected
from batchwell_server.tasks.each_reply import encode_pairs
from tests.support.templates import (
    TEMPLATES,
    call,
    chat_of,
    forms_of,
    is_tagged,
    result,
    say,
    tokenizers,
    untagged,
)

CITY = {"type": "object", "properties": {"city": {"type": "string", "description": "Zread8"}}, "required": []}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Zread9", "parameters": CITY}}]


def ask(number):
    return say("user", f"Zread{number} é?")


def answer(number, **fields):
    return say("assistant", f"Zsaid{number} ü.", **fields)


def calling(*numbers, content="", **fields):
    return say("assistant", content, tool_calls=[call(n, f"Zsaid{n}") for n in numbers], **fields)


# "Zread" is never trained and "Zsaid" always. "Zmused" is trained wherever the template prints it.
CONVERSATIONS = {
    "single": [ask(1), answer(1)],
    "multi": [ask(1), answer(1), ask(2), answer(2), ask(3), answer(3)],
    "system": [say("system", "Zread0"), ask(1), answer(1), ask(2), answer(2)],
    "reasoning": [ask(1), answer(1, reasoning_content="Zmused1"), ask(2), answer(2, thinking="Zmused2")],
    "inline reasoning": [ask(1), answer(1), ask(2), say("assistant", "<think>\nZmused2\n</think>\n\nZsaid2")],
    "two replies in a row": [ask(1), answer(1), answer(2), ask(2), answer(3), ask(3)],
    "tool": [ask(1), calling(1), result(1, "Zread2"), answer(2), ask(3), answer(3)],
    "tool call last": [ask(1), calling(1, reasoning="Zmused1")],
    "two tools": [
        ask(1),
        calling(1, 2, content="Zmused1"),
        result(1, "Zread2"),
        result(2, "Zread3"),
        answer(3),
    ],
    "two rounds of tools": [
        *(say("system", "Zread0"), ask(1), calling(1, reasoning_content="Zmused1"), result(1, "Zread2")),
        *(calling(2), result(2, "Zread3"), answer(3, reasoning_content="Zmused2")),
    ],
}

# These tag a reply only after its reasoning, as their default prompt closes the reasoning. Their tags are
# honoured. For their originals the reasoning is trained, as it is the assistant's own words.
REASONING_UNTAGGED = {
    f"{name}_training" for name in ("laguna", "laguna_v2", "minicpmv4_7", "qwen3_5_nothink")
}


@pytest.fixture(autouse=True)
def fixed_date(monkeypatch):
    monkeypatch.setattr(chat_template_utils, "datetime", SimpleNamespace(now=lambda: datetime(2025, 1, 1)))


# One template for each way in which a generation prompt treats reasoning.
REASONING_KINDS = ("qwen3", "qwen3_8", "deepseek_r1_distill", "deepseekv4_1_flash", "laguna_v4")


def tools_of(messages):
    return TOOLS if any("tool_calls" in message for message in messages) else None


def apply(source, messages, prompt=False, masks=False, like=None):
    """What `transformers` gives for the first form that it prints in full, or None if there is none.

    The start of a conversation takes the form and the tools of the whole, which is `like`.
    """
    reference, _ = tokenizers()
    words = re.findall(r"Zread\d|Zsaid\d", json.dumps(like or messages))
    given = {"tools": tools_of(like or messages), "chat_template": source, "add_generation_prompt": prompt}
    for form in forms_of(like or messages):
        try:
            text = reference.apply_chat_template(form, tokenize=False, **given)
        except Exception:
            continue
        if all(word in text for word in words) and not re.search(r"\{'(city': 'Z|type': 'text)", text):
            return reference.apply_chat_template(
                form[: len(messages)], return_assistant_tokens_mask=masks, **given
            )
    return None


def encode(source, messages):
    chat, (_, tokenizer) = chat_of(source), tokenizers()
    rendered = chat.render([], messages, None, tools_of(messages))
    assert_true_notes(source, messages, rendered)
    tokens = chat.encode([rendered], tokenizer)
    return tokens.tolist()[0], tokens.tolist("trained")[0]


def assert_true_notes(source, messages, rendered):
    """Only GLM's templates have no stop token, and a reply is shortened where one of its words is missing."""
    trained = "".join(rendered.text[start:stop] for start, stop in rendered.spans)
    is_shortened = any(word not in trained for word in re.findall(r"Zmused\d", json.dumps(messages)))
    lacks_stop = "[gMASK]" in source and messages[-1]["role"] == "assistant" and trained[-2:] != "|>"
    assert rendered.notes == ["reply_shortened"] * is_shortened + ["no_stop_token"] * lacks_stop


def decode(ids, mask, chosen=True):
    kept = [token for token, bit in zip(ids, mask, strict=True) if bit == chosen]
    return tokenizers()[0].backend_tokenizer.decode(kept, skip_special_tokens=False)


def assert_same_spans(ids, trained, tagged):
    """Tags often take in the line break after the stop token, so white space doesn't count."""
    assert ids == tagged["input_ids"]
    differs = [ours != theirs for ours, theirs in zip(trained, tagged["assistant_masks"], strict=True)]
    assert not decode(ids, differs).strip(), decode(ids, trained)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=() if name in REASONING_KINDS else pytest.mark.slow)
        for name in TEMPLATES
        if not name.endswith("_training")
    ],
)
def test_each_reply_follows_its_prompt(name):
    """Under train_on="each". What is trained is the reply's own words, and its reasoning is closed."""
    source = TEMPLATES[name]
    chat, (_, tokenizer) = chat_of(source, train_on="each"), tokenizers()
    for title in ("system", "reasoning", "inline reasoning", "two rounds of tools"):
        messages, tools = CONVERSATIONS[title], tools_of(CONVERSATIONS[title])
        if apply(source, messages) is None:
            continue
        pairs = chat.render_each([], messages, None, tools, max_replies=9)
        tokens = encode_pairs(pairs, chat, tokenizer)
        replies = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
        for index, ids, trained in zip(replies, tokens.tolist(), tokens.tolist("trained"), strict=True):
            prompt = apply(source, messages[:index], prompt=True, like=messages)["input_ids"]
            assert ids[: len(prompt)] == prompt and not any(trained[: len(prompt)]), title
            written, own = decode(ids, trained), json.dumps(messages[index])
            assert set(re.findall(r"Zsaid\d|Zread", written)) == set(re.findall(r"Zsaid\d", own)), title
            assert set(re.findall(r"Zmused\d", written)) <= set(re.findall(r"Zmused\d", own)), title
            if decode(prompt, [True] * len(prompt)).rstrip().endswith("<think>"):
                assert written.count("</think>") == 1 and "<think>" not in written, title
                assert ("Zmused" in written) == ("Zmused" in own), title


def test_the_corpus_is_there():
    assert len(TEMPLATES) > 150
    assert sum(f"{name}_training" in TEMPLATES for name in TEMPLATES) > 70


@pytest.mark.parametrize("name", [name for name in TEMPLATES if not name.endswith("_training")])
def test_a_template_and_its_twin_give_the_right_ids_and_spans(name):
    source, twin = TEMPLATES[name], TEMPLATES.get(f"{name}_training")
    assert apply(source, CONVERSATIONS["single"])
    for title, messages in CONVERSATIONS.items():
        expected = apply(source, messages)
        if expected is None:
            with pytest.raises(Rejected):
                encode(source, messages)
        else:
            ids, trained = encode(source, messages)
            assert ids == expected["input_ids"], title
            assert "Zread" not in decode(ids, trained), title
            assert not re.search("Zsaid|Zmused", decode(ids, trained, chosen=False)), title

        tagged = twin and apply(twin, messages, masks=True)
        if not tagged:
            continue
        assert encode(twin, messages) == (tagged["input_ids"], tagged["assistant_masks"]), title
        if f"{name}_training" in REASONING_UNTAGGED and "Zmused" in json.dumps(messages):
            continue
        # Some twins print another text. Without its tags, such a twin is a template to trace like any other.
        same_text = expected and expected["input_ids"] == tagged["input_ids"]
        assert_same_spans(*encode(source if same_text else untagged(twin), messages), tagged)

    _, tokenizer = tokenizers()
    prompt = CONVERSATIONS["multi"][:3]
    rendered = chat_of(source).render_prompt(prompt)
    assert tokenizer.encode([rendered.text]).tolist() == [apply(source, prompt, prompt=True)["input_ids"]]


@pytest.mark.parametrize("name", ["mistral_v2", "lfm2_2_5", "qwen3_8_v2"])
def test_tracing_finds_what_a_template_tags_itself(name):
    assert is_tagged(TEMPLATES[name])
    ids, trained = encode(TEMPLATES[name], CONVERSATIONS["multi"])
    tagged = {"input_ids": ids, "assistant_masks": trained}
    assert_same_spans(*encode(untagged(TEMPLATES[name]), CONVERSATIONS["multi"]), tagged)
