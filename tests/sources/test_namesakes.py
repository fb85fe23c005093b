"""A column that only shares its name with one that is honoured changes no token and refuses no record."""

import pytest

from tests.support.records import encode_file
from tests.support.sources import save
from tests.support.templates import TEMPLATES, say

ASK, REPLY = say("user", "Why?"), say("assistant", "Tides.")
PAIRED = {"prompt": "Why?", "response": "Tides."}
UNFINISHED = [{"messages": [ASK, REPLY]}, {"messages": [ASK, REPLY, ASK]}]


def sft(path, records, **keywords):
    return encode_file(save(path, records), "sft", {"chat_template": TEMPLATES["qwen3"]}, **keywords)


def answers(*texts):
    return [PAIRED | {"response": text} for text in texts]


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
@pytest.mark.parametrize(
    ("records", "column", "values", "kind"),
    [
        ([PAIRED] * 2, "weight", [0, 25], "weight"),
        ([PAIRED] * 2, "weight", ["0", "3 kg"], "weight"),
        ([PAIRED] * 2, "label", ["false", "half-true"], "label"),
        (answers("No, it is round.", "true"), "label", [False, True], "label"),
        ([PAIRED], "context", ["customer_support"], "content"),
        ([PAIRED | {"prompt": "The moon\npulls. Why?"}], "context", ["The moon pulls."], "content"),
        ([PAIRED], "reasoning", ["multi-hop"], "reasoning"),
        ([PAIRED] * 2, "reasoning", ["off", "on"], ""),
        ([PAIRED] * 2, "thinking", [False, True], ""),
        (UNFINISHED, "response", [200, 200], "content"),
        (UNFINISHED, "target", ["physics", "physics"], ""),
        ([PAIRED | {"prompt": "What does <image> do in SVG?"}], "has_image", [False], ""),
        ([PAIRED | {"prompt": "What does <img> do?"}], "author_photo", ["a.jpg"], "media"),
        ([PAIRED | {"prompt": "What does <video> do?"}], "author_photo", ["a.jpg"], "media"),
        ([PAIRED | {"prompt": "Is <video></video> valid?"}], "video_url", ["a.mp4"], "media"),
        ([PAIRED], "num_images", [0], ""),
        ([{"input_ids": [70, 71]}], "label", [1], ""),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_namesake_is_unused(tmp_path, suffix, records, column, values, kind):
    plain = sft(tmp_path / f"a.{suffix}", records)
    wider = [record | {column: value} for record, value in zip(records, values, strict=True)]
    encoded = sft(tmp_path / f"b.{suffix}", wider)
    assert (encoded.texts, encoded.trained) == (plain.texts, plain.trained)
    assert encoded.group("unused") == {column: len(records)}
    assert encoded.suspects == ({column: kind} if kind else {})


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
@pytest.mark.parametrize(
    ("column", "values"), [("weight", [0, 0.5]), ("sample_weight", [0, 25]), ("label", [False, True])]
)
def test_a_real_weight_or_label_still_leaves_a_record_out(tmp_path, suffix, column, values):
    records = [one | {column: value} for one, value in zip(answers("Yes.", "No."), values, strict=True)]
    (text,) = sft(tmp_path / f"a.{suffix}", records).texts
    assert "No." in text


@pytest.mark.parametrize(("column", "value"), [("label", False), ("weight", 0)])
def test_a_column_that_is_read_by_its_number_steers_nothing(tmp_path, column, value):
    path = tmp_path / "a.parquet"
    encoded = sft(path, [{"claim": "Flat?", column: value}], columns={"prompt": 0, "response": 1})
    assert (len(encoded.texts), encoded.counts) == (1, {"read": 1})
