"""However a record says what to train, that and nothing else has a loss."""

import json

import pytest

from batchwell.errors import DataError
from tests.support.records import encode_file
from tests.support.sources import save
from tests.support.templates import CHATML, TEMPLATES, call, result, say

ASK, STOP = say("user", "Why?"), "<|im_end|>"
PAIRED = {"prompt": "Why?", "response": "So."}


def sft(tmp_path, *records, template=CHATML, suffix="jsonl", options=None, **keywords):
    path = save(tmp_path / f"a.{suffix}", list(records))
    return encode_file(path, "sft", {"chat_template": template} | (options or {}), **keywords)


def part(text, **keys):
    return {"type": "text", "text": text, **keys}


@pytest.mark.parametrize(
    "keys",
    [{"weight": 0}, {"loss_weight": 0.0}, {"loss_scale": 0}, {"train": False}, {"loss": 0}, {"masked": True}],
    ids=str,
)
def test_every_spelling_works_on_a_message_a_part_and_a_call(tmp_path, keys):
    calls = [call(1, "Zno") | keys, call(2, "Zyes")]
    encoded = sft(
        tmp_path,
        {"messages": [ASK, say("assistant", "Zno", **keys), ASK, say("assistant", "Zyes")]},
        {"messages": [ASK, say("assistant", [part("Zyes"), part("Zno", **keys), part("Zyes")])]},
        {"messages": [ASK, say("assistant", "", tool_calls=calls)]},
        template=TEMPLATES["qwen2_5"],
    )
    assert encoded.trained[:2] == [f"Zyes{STOP}", f"ZyesZyes{STOP}"]
    assert encoded.trained[2].strip() == (
        f'<tool_call>\n{{"name": "weather", "arguments": {{"city": "Zyes"}}}}\n</tool_call>{STOP}'
    )
    assert encoded.suspects == {}


@pytest.mark.parametrize("train_on", ["assistant", "all"])
@pytest.mark.parametrize("name", ["qwen3", "qwen3_coder", "glm4moe", "deepseekv3", "gemma4", "lfm2_2_5"])
@pytest.mark.parametrize("weights", ["0110", "1010", "1101", "0001"])
def test_the_words_and_each_call_of_a_turn_follow_their_own_weight(tmp_path, name, weights, train_on):
    calls = [call(at, f"Zpiece{at}", f"tool{at}") | {"weight": int(weights[at])} for at in (1, 2, 3)]
    reply = say("assistant", "Zpiece0", weight=int(weights[0]), tool_calls=calls)
    results = [result(at, f"Zresult{at}") for at in (1, 2, 3)]
    record = {"messages": [ASK, reply, *results, say("assistant", "Zdone")]}
    (trained,) = sft(tmp_path, record, template=TEMPLATES[name], options={"train_on": train_on}).trained
    assert "".join(str(int(f"Zpiece{at}" in trained)) for at in range(4)) == weights
    assert "Zdone" in trained


def test_a_part_overrules_its_message_and_reasoning_is_a_part(tmp_path):
    thought = {"type": "thinking", "thinking": "Hm."}
    encoded = sft(
        tmp_path,
        {"messages": [ASK, say("assistant", [thought, part("No."), part("Yes.", train=True)], weight=0)]},
        {"messages": [ASK, say("assistant", [thought | {"weight": 0}, part("Yes.")])]},
        {"messages": [ASK, say("assistant", [part("No.", weight=0)])]},
        template=TEMPLATES["qwen3"],
    )
    assert all("Hm." in text for text in encoded.texts[:2])
    assert encoded.trained == [f"<think>\n\n</think>\n\nYes.{STOP}"] * 2 + [""]


@pytest.mark.parametrize(
    ("message", "field"),
    [
        (say("assistant", "So.", weight=3, loss_scale=2.0), "loss_scale"),
        (say("user", "And?", weight=0.5), "weight"),
        (say("assistant", "So.", weight=1, train=False), "train"),
        (say("assistant", "So.", train_detail=[{"begin_offset": 0, "train": False}]), "train_detail"),
        (say("assistant", [part("So.", weight=0.5)]), "content.weight"),
        (say("user", "And?", train=True), "train"),
    ],
)
def test_a_weight_that_is_not_followed_is_warned_of(tmp_path, message, field):
    encoded = sft(tmp_path, {"messages": [ASK, message, say("assistant", "Yes.")]})
    assert encoded.suspects == {f"messages.{field}": "weight"}


@pytest.mark.parametrize("suffix", ["jsonl", "parquet", "csv"])
@pytest.mark.parametrize(
    ("column", "off", "on", "reason"),
    [
        ("label", False, True, "undesirable"),
        ("kto_tag", False, True, "undesirable"),
        ("weight", 0, 1, "zero_weight"),
    ],
)
def test_a_record_can_ask_to_be_left_out(tmp_path, suffix, column, off, on, reason):
    records = [PAIRED | {"response": "No.", column: off}, PAIRED | {column: on}]
    encoded = sft(tmp_path, *records, suffix=suffix)
    assert (encoded.trained, encoded.group("skipped")) == ([f"So.{STOP}"], {reason: 1})
    assert encoded.group("unused") == {}
    assert len(sft(tmp_path, *records, suffix=suffix, ignore=(column,)).trained) == 2
    assert len(sft(tmp_path, *records, suffix=suffix, options={"generate": True}).texts) == 2


def test_a_label_that_may_be_a_class_leaves_nothing_out(tmp_path):
    encoded = sft(tmp_path, PAIRED | {"label": 0, "sample_weight": 0.5})
    assert (len(encoded.texts), encoded.suspects) == (1, {"label": "label", "sample_weight": "weight"})
    reviews = encode_file(save(tmp_path / "b.jsonl", [{"text": "Dull.", "label": False}]), "causal")
    assert (len(reviews.texts), reviews.group("unused"), reviews.suspects) == (1, {"label": 1}, {})


def test_a_weight_on_a_message_is_not_negative(tmp_path):
    with pytest.raises(DataError, match=r"has the weight -0\.5"):
        sft(tmp_path, {"messages": json.dumps([ASK, say("assistant", "So.", weight=-0.5)])})
