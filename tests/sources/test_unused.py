"""Whatever has a value and is not read is counted, and what looks as if it matters is suspected."""

import gzip
import json
from unittest.mock import patch

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from batchwell.errors import DataError
from batchwell_server.sources import content
from tests.support.records import encode_file
from tests.support.sources import CHAT, as_jsonl, read, read_chunks, read_skipping, read_texts, save
from tests.support.templates import CHATML, TEMPLATES, call, say

ASK, REPLY = say("user", "Why is it so?"), say("assistant", "Because of the moon.")
TALK, PAIRED = {"messages": [ASK, REPLY]}, {"prompt": "Why is it so?", "response": "Because of the moon."}
TOOL = {"type": "function", "function": {"name": "weather", "description": "Tells the weather"}}


def sft(path, records, template=CHATML, options=None, **keywords):
    return encode_file(save(path, records), "sft", {"chat_template": template} | (options or {}), **keywords)


@pytest.mark.parametrize("suffix", ["jsonl", "json", "csv", "parquet", "arrow"])
def test_each_column_is_counted_where_it_has_a_value(tmp_path, suffix):
    records = [
        {"text": "T", "id": at, "url": "u" * (at % 4 == 3), "tags": ["t"] * (at > 17), "none": None}
        for at in range(20)
    ]
    chunks = read_chunks(save(tmp_path / f"a.{suffix}", records), chunk_bytes=256 << 10)
    (chunk,) = chunks
    assert chunk.counts == {"read": 20, "unused.id": 20, "unused.url": 5, "unused.tags": 2}
    firsts = {key: chunk.records.tolist().index(first) for key, (first,) in chunk.findings.records.items()}
    assert firsts == {"unused.id": 0, "unused.url": 3, "unused.tags": 18}


@pytest.mark.parametrize(
    ("column", "kind"),
    [
        *(
            (name, "")
            for name in ("id", "url", "source", "category", "score", "prompt_id", "image_id", "rejected")
        ),
        *((name, "weight") for name in ("lossMask", "token_weights", "is_trainable")),
        *((name, "reasoning") for name in ("rationale", "deepseek_reasoning", "CoT")),
        *((name, "content") for name in ("passage", "retrieved_docs", "input", "evidence")),
        *((name, "media") for name in ("img", "audio_file", "video_url")),
        *((name, "misspelt") for name in ("sytem", "tool", "respnse")),
        ("is_correct", "label"),
    ],
)
def test_only_a_column_that_looks_as_if_it_matters_is_suspected(tmp_path, column, kind):
    encoded = sft(tmp_path / "a.jsonl", [TALK | {column: "Something else."}])
    assert encoded.group("unused") == {column: 1}
    assert encoded.suspects == ({column: kind} if kind else {})


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
def test_a_column_that_only_repeats_what_is_read_changes_nothing(tmp_path, suffix):
    repeated = {"context": "is it so", "reasoning": "the moon", "documents": ["Why is it"]}
    plain = sft(tmp_path / f"a.{suffix}", [PAIRED], TEMPLATES["qwen3"])
    encoded = sft(tmp_path / f"b.{suffix}", [PAIRED | repeated], TEMPLATES["qwen3"])
    assert (encoded.texts, encoded.suspects, encoded.group("corrected")) == (plain.texts, {}, {})
    assert encoded.group("unused") == dict.fromkeys(repeated, 1)
    assert (
        sft(
            tmp_path / f"c.{suffix}",
            [TALK | {"prompt": ASK["content"], "response": "the moon", "rationale": "Because"}],
        ).suspects
        == {}
    )


@pytest.mark.parametrize(
    ("record", "suspects"),
    [
        ({"question": "Q", "passage": "P", "context": "C", "answer": "A"}, {"passage": "content"}),
        (PAIRED | {"Prompt": "Another."}, {"Prompt": "content"}),
        (TALK | {"response": "Another."}, {"response": "content"}),
        ({"messages": [say("system", "One."), ASK, REPLY], "system": "Two."}, {"system": "content"}),
        (TALK | {"documents": [{"text": "A page."}]}, {"documents": "content"}),
        (TALK | {"chat_template_kwargs": {"think": False}}, {"chat_template_kwargs.think": "argument"}),
        ({"conversations": [ASK, REPLY | {"refusal": "I won't."}]}, {"conversations.refusal": "content"}),
        ({"input_ids": [5, 6, 7], "attention_mask": [1, 1, 2]}, {"attention_mask": "weight"}),
    ],
    ids=lambda value: next(iter(value)),
)
def test_what_loses_to_another_field_or_to_the_template_is_suspected(tmp_path, record, suspects):
    assert sft(tmp_path / "a.jsonl", [record]).suspects == suspects


def test_a_key_of_template_args_that_is_never_read_is_suspected(tmp_path):
    options = {"template_args": {"enable_thinking": False, "enable_thinkng": False}}
    encoded = sft(tmp_path / "a.jsonl", [TALK] * 3, TEMPLATES["qwen3"], options)
    assert encoded.group("unused") == {"template_args.enable_thinkng": 3}
    assert encoded.suspects == {"template_args.enable_thinkng": "argument"}


def test_a_key_of_a_message_is_used_if_the_template_prints_it(tmp_path):
    records = [{"messages": [ASK | {"name": "Ann"}, REPLY]}] * 2
    assert sft(tmp_path / "a.jsonl", records).group("unused") == {"messages.name": 2}
    assert (
        sft(tmp_path / "a.jsonl", records, CHATML.replace("m.role", "m.name or m.role")).group("unused") == {}
    )


@pytest.mark.parametrize("as_text", [False, True])
def test_an_ignored_field_is_neither_read_nor_counted(tmp_path, as_text):
    messages = [ASK, say("assistant", "So.", loss=0, tool_calls=[call(1, "Oslo") | {"train": False}])]
    record = {
        "messages": json.dumps(messages) if as_text else messages,
        "Tools": [TOOL],
        "id": 1,
        "image": "a",
    }
    ignore = ("messages.loss", "messages.tool_calls.train", "messages.tool_calls.id", "tools", "id", "image")
    encoded = sft(tmp_path / "a.jsonl", [record], TEMPLATES["qwen2_5"], ignore=ignore)
    assert "So." in encoded.trained[0] and "Oslo" in encoded.trained[0] and "Tells" not in encoded.texts[0]
    assert encoded.counts == {"read": 1}


def test_the_keys_beside_a_documents_records_are_counted_once(tmp_path):
    document = {"versión": 2, "none": [], "data": [PAIRED] * 9, "system": "Be brief.", "url": None}
    path = save(tmp_path / "a.json", json.dumps(document, indent=1, ensure_ascii=False))
    counts = {"read": 9, "unused.versión": 1, "unused.system": 1, "suspect.content.system": 1}
    assert read_skipping(path, CHAT)[1] == read_skipping(path, CHAT, chunk_bytes=100)[1] == counts
    assert read_skipping(path, CHAT, ignore=("system", "versión"))[1] == {"read": 9}


def test_keys_that_never_repeat_make_few_counters(tmp_path):
    (chunk,) = read_chunks(save(tmp_path / "a.jsonl", [{"text": "T", f"k{at}": 1} for at in range(500)]))
    assert len(chunk.counts) == 102 and chunk.counts["unused.(other fields)"] == 400


def test_the_columns_of_a_table_with_no_header_or_a_name_twice_are_counted(tmp_path):
    assert read_skipping(save(tmp_path / "a.csv", "a,b,c\n"), columns={"text": 1})[1] == {
        "read": 1,
        "unused.0": 1,
        "unused.2": 1,
    }
    counts = read_skipping(save(tmp_path / "b.csv", ",text,note,note\n0,T,x,\n"))[1]
    assert counts == {"read": 1, "unused.(no name)": 1, "unused.note": 1}
    path = save(tmp_path / "c.parquet", [{"a": "x", "b": "T"}])
    assert read_skipping(path, columns={"text": 1})[1] == {"read": 1, "unused.a": 1}


@pytest.mark.parametrize("suffix", ["parquet", "arrow"])
def test_further_columns_move_no_border_of_a_chunk(tmp_path, suffix):
    def borders(name, **more):
        path = save(tmp_path / f"{name}.{suffix}", [PAIRED | more] * 6)
        return [len(chunk) for chunk in read_chunks(path, CHAT, chunk_bytes=100) if len(chunk)]

    assert borders("a") == borders("b", context="c" * 500, label=True, html="h" * 500) == [3, 3]


def test_a_large_column_of_parquet_is_counted_from_the_footer(tmp_path):
    rng = np.random.default_rng(0)
    pictures = [rng.bytes(50_000) if at % 2 else None for at in range(100)]
    table = pa.table(
        {"text": ["T"] * 100, "scan": pictures, "html": [rng.bytes(9999).hex() for _ in pictures]}
    )
    pq.write_table(table, tmp_path / "a.parquet")
    fetched = []

    def fetch(*arguments, real=content.fetch, **keywords):
        fetched.append(data := real(*arguments, **keywords))
        return data

    with patch.object(content, "fetch", fetch):
        counts = read_skipping(tmp_path / "a.parquet")[1]
    assert counts == {"read": 100, "unused.scan": 50, "unused.html": 100}
    assert 0 < sum(map(len, fetched)) < (tmp_path / "a.parquet").stat().st_size / 10


def test_a_context_does_not_move_a_record_to_the_other_split(tmp_path):
    def held_out(name, **more):
        path = save(tmp_path / name, [{"prompt": f"Q{at}", "response": f"{at}"} | more for at in range(40)])
        return [one["response"] for one in read(path, CHAT, split="validation", validation_share=0.5)]

    assert held_out("a.jsonl") == held_out("b.jsonl", context="A page.") != []


@pytest.mark.parametrize(("name", "format"), [("a.jsonl", ""), ("a.json", "jsonl"), ("a.jsonl.gz", "jsonl")])
def test_a_long_first_line_is_read_like_a_short_one(tmp_path, name, format):
    long = "x" * 70_000
    wrapped = as_jsonl([{"data": [{"text": long}], "text": "T"}] * 2).encode()
    bare = as_jsonl([[ASK | {"content": long}, REPLY]] * 2).encode()
    pack = gzip.compress if name.endswith(".gz") else bytes
    assert read_texts(save(tmp_path / name, pack(wrapped)), format=format) == ["T", "T"]
    assert [
        len(one["messages"]) for one in read(save(tmp_path / f"b{name}", pack(bare)), CHAT, format=format)
    ] == [2, 2]


@pytest.mark.parametrize("start", ["ÿþ", "þÿ", "ï»¿"])
def test_a_stated_encoding_wins_over_letters_that_look_like_a_mark(tmp_path, start):
    path = save(tmp_path / "a.txt", f"{start} café\nthé\n".encode("cp1252"))
    assert read_texts(path, encoding="cp1252") == [f"{start} café", "thé"]


def test_a_damaged_byte_does_not_put_a_utf_8_file_into_the_stated_encoding(tmp_path):
    path = save(tmp_path / "a.txt", "café\n".encode("utf-8-sig") + b"\xff\n" + "thé\n".encode())
    records, counts = read_skipping(path, encoding="cp1252")
    assert (records, counts["skipped.unreadable"]) == ([{"text": "café"}, {"text": "thé"}], 1)


def test_a_row_that_repeats_the_header_is_counted(tmp_path):
    path = save(
        tmp_path / "a.csv", "prompt,response\nprompt,response\nQ,A\nprompt,response\nR,B\nprompt,response\n"
    )
    records, counts = read_skipping(path, CHAT)
    assert (len(records), counts) == (2, {"read": 5, "skipped.repeated_header": 3})


def test_a_nul_byte_is_named(tmp_path):
    with pytest.raises(DataError, match="line 2: the text holds a NUL byte"):
        read(save(tmp_path / "a.txt", "one\nt\0o\n"))


@pytest.mark.parametrize(
    ("name", "text"),
    [("a.csv", 'prompt,response\nQ,"One\nor, two"\n'), ("a.tsv", 'prompt\tresponse\n"Q\nR"\tA\n')],
)
def test_a_value_with_a_line_break_is_no_stray_quote(tmp_path, name, text):
    assert read_skipping(save(tmp_path / name, text), CHAT)[1] == {"read": 1}
