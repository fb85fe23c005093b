import json
import re

import pytest

from batchwell.errors import DataError, SpecError
from batchwell_server.sources.chunk import Shape
from batchwell_server.sources.reader import read_chunk
from tests.support.sources import CHAT, PAIR, PROMPT, TEXT, plan, read, read_skipping, records_of, save

USER, REPLY = {"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}
OTHER = {"role": "assistant", "content": "B"}
HUMAN, GPT = {"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}
TALK, PAIRED = {"messages": [USER, REPLY]}, {"prompt": "Q", "response": "A"}
CHOICE = {"chosen": "A", "rejected": "B"}
SCHEMA = {"name": "add", "parameters": {"type": "object"}}
TOOL = {"type": "function", "function": SCHEMA}
FUNCTION = {"name": "add", "arguments": {"x": 1}}
CALLING = {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": FUNCTION}]}
WITH_TOOLS = {"messages": [USER, CALLING, {"role": "tool", "content": "2"}, REPLY], "tools": [TOOL]}
ENCODED = {"name": "add", "arguments": '{"x": 1}'}
STRICT_PAIR = (Shape(("prompt", "chosen", "rejected")), Shape(("chosen", "rejected")))

CASES = {
    "text": (TEXT, {"text": "T", "content": "other"}, {"text": "T"}),
    "content": (TEXT, {"content": "T", "path": "a.py"}, {"text": "T"}),
    "ids": (TEXT, {"input_ids": [3, 4], "labels": [-100, 4]}, {"input_ids": [3, 4], "labels": [-100, 4]}),
    "padded ids": (
        TEXT,
        {"input_ids": [7, 3, 7, 7], "attention_mask": [0, 1, 1, 0], "labels": [7, -100, 7, 7]},
        {"input_ids": [3, 7], "labels": [-100, 7]},
    ),
    "an article with a picture": (TEXT, {"text": "T", "image": "a.png"}, {"text": "T"}),
    "openai": (CHAT, TALK, TALK),
    "as a string": (CHAT, {"messages": json.dumps([USER, REPLY])}, TALK),
    "parts": (
        CHAT,
        {"messages": [{"role": "user", "content": [{"type": "text", "text": part} for part in "ab"]}]},
        {"messages": [{"role": "user", "content": "ab"}]},
    ),
    "weight": (
        CHAT,
        {"messages": [USER, REPLY | {"weight": 0, "name": None}]},
        {"messages": [USER, REPLY | {"weight": 0}]},
    ),
    "a turn that is not to be trained": (
        CHAT,
        {"conversations": [HUMAN, GPT | {"train": False}, GPT | {"train": True}]},
        {"messages": [USER, REPLY | {"train": False, "weight": 0}, REPLY | {"train": True}]},
    ),
    "tools": (
        CHAT,
        {
            "messages": [
                USER,
                {"role": "assistant", "content": None, "tool_calls": [{"function": ENCODED}]},
                *WITH_TOOLS["messages"][2:],
            ],
            "tools": [TOOL],
        },
        WITH_TOOLS,
    ),
    "legacy functions": (
        CHAT,
        {
            "messages": [
                USER,
                {"role": "assistant", "function_call": ENCODED},
                {"role": "function", "content": "2"},
                REPLY,
            ],
            "functions": [SCHEMA],
        },
        WITH_TOOLS,
    ),
    "sharegpt": (CHAT, {"conversations": [HUMAN, GPT], "system": "S"}, TALK | {"system": "S"}),
    "sharegpt with functions": (
        CHAT,
        {
            "conversations": [
                HUMAN,
                {"from": "function_call", "value": json.dumps(FUNCTION)},
                {"from": "observation", "value": "2"},
                GPT,
            ],
            "tools": json.dumps([SCHEMA]),
        },
        WITH_TOOLS,
    ),
    "no tools": (CHAT, TALK | {"tools": "[]", "system": ""}, TALK),
    "other case": (
        CHAT,
        {"Messages": [{"Role": "User", "Content": "Q"}, {"From": "GPT", "Value": "A"}]},
        TALK,
    ),
    "alpaca": (CHAT, {"instruction": "Q", "input": "I", "output": "A"}, PAIRED | {"prompt": "Q\n\nI"}),
    "alpaca with no input": (CHAT, {"instruction": "Q", "input": "", "output": "A", "text": "T"}, PAIRED),
    "alpaca with history": (
        CHAT,
        {"instruction": "Q", "output": "A", "history": [["Q", "B"]]},
        PAIRED | {"prompt": [USER, OTHER, USER]},
    ),
    "chatglm": (CHAT, PAIRED | {"history": [["Q", "B"]]}, PAIRED | {"prompt": [USER, OTHER, USER]}),
    "history as messages": (
        CHAT,
        PAIRED | {"history": [USER, OTHER]},
        PAIRED | {"prompt": [USER, OTHER, USER]},
    ),
    "no history": (CHAT, {"question": "Q", "answer": "A", "history": "[]"}, PAIRED),
    "boolq": (CHAT, {"question": "Q", "passage": "C", "answer": "A"}, PAIRED | {"prompt": "Q\n\nC"}),
    "retrieval": (CHAT, {"query": "Q", "context": "C", "answer": "A"}, PAIRED | {"prompt": "Q\n\nC"}),
    "dolly": (CHAT, {"instruction": "Q", "context": "C", "response": "A"}, PAIRED | {"prompt": "Q\n\nC"}),
    "input and output": (CHAT, {"input": "Q", "output": "A"}, PAIRED),
    "completion": (CHAT, {"prompt": "Q", "completion": "A", "answer": "42"}, PAIRED),
    "completion as messages": (
        CHAT,
        {"prompt": [USER], "completion": [REPLY]},
        {"prompt": [USER], "response": [REPLY]},
    ),
    "question": (CHAT, {"question": "Q", "answer": "A", "system_prompt": "S"}, PAIRED | {"system": "S"}),
    "two shapes that agree": (CHAT, TALK | PAIRED, TALK),
    "a prompt beside its conversation": (PROMPT, TALK | {"prompt": "Q"}, TALK),
    "a prompt alone": (PROMPT, {"question": "Q"}, {"prompt": "Q"}),
    "verl": (PROMPT, {"prompt": [USER], "reward_model": {"ground_truth": "A"}}, PAIRED | {"prompt": [USER]}),
    "pair of strings": (PAIR, CHOICE | {"instruction": "Q", "input": "I"}, CHOICE | {"prompt": "Q\n\nI"}),
    "pair of conversations": (
        PAIR,
        TALK | {"chosen": [USER, REPLY], "rejected": [USER, OTHER]},
        {"chosen": [USER, REPLY], "rejected": [USER, OTHER]},
    ),
    "pair in sharegpt": (
        STRICT_PAIR,
        {"conversations": [HUMAN], "chosen": GPT, "rejected": GPT | {"value": "B"}},
        {"prompt": [USER], "chosen": [REPLY], "rejected": [OTHER]},
    ),
    "pair in openai": (
        PAIR,
        {"input": {"messages": [USER]}, "preferred_output": [REPLY], "non_preferred_output": [OTHER]},
        {"prompt": [USER], "chosen": [REPLY], "rejected": [OTHER]},
    ),
}


def advised_columns(refusal):
    return json.loads(re.search(r"columns=(\{.*?\})", str(refusal.value))[1])


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
@pytest.mark.parametrize("case", CASES)
def test_a_published_shape_is_detected(tmp_path, case, suffix):
    shapes, record, expected = CASES[case]
    assert read(save(tmp_path / f"a.{suffix}", [record]), shapes) == [expected]


def test_each_file_has_its_own_shape(tmp_path):
    save(tmp_path / "a.jsonl", [TALK])
    save(tmp_path / "b.csv", [{"question": "Q", "answer": "A"}])
    assert read(tmp_path, CHAT) == [TALK, PAIRED]


def test_the_start_of_a_file_decides_whichever_extent_is_read_first(tmp_path):
    path = save(tmp_path / "a.jsonl", [{"content": "C"}] * 40 + [{"content": "C", "text": "T"}] * 40)
    extents, reading = plan(path, chunk_bytes=128)
    assert records_of([read_chunk(extents[-2], 0, reading)])[0] == {"text": "C"}


def test_optional_columns_that_begin_late_in_a_file_are_read(tmp_path):
    early = {"instruction": "Q", "output": "A"}
    path = save(
        tmp_path / "a.jsonl", [early] * 2000 + [early | {"input": "I", "System": "S", "tools": [TOOL]}]
    )
    assert read(path, CHAT)[-1] == {"prompt": "Q\n\nI", "response": "A", "system": "S", "tools": [TOOL]}


@pytest.mark.parametrize(("name", "column"), [("a.jsonl", "prompt"), ("a.parquet", "question")])
def test_a_prompt_that_only_later_pairs_have_is_read(tmp_path, name, column):
    early = CHOICE | {column: None} if name == "a.parquet" else CHOICE
    path = save(tmp_path / name, [early] * 40 + [CHOICE | {column: "Q"}])
    assert read(path, STRICT_PAIR) == [CHOICE] * 40 + [CHOICE | {"prompt": "Q"}]


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
@pytest.mark.parametrize(
    ("shapes", "record", "column", "value", "reason"),
    [
        (CHAT, TALK, "image", "coco/1.jpg", "not_text"),
        (PROMPT, PAIRED, "Video", {"path": "1.mp4"}, "not_text"),
        (STRICT_PAIR, CHOICE, "images", ["1.jpg"], "not_text"),
        (CHAT, PAIRED, "choices", ["A", "B"], "wrong_shape"),
    ],
)
def test_the_text_is_not_read_without_its_attachment(tmp_path, suffix, shapes, record, column, value, reason):
    early = record | {column: None} if suffix == "parquet" else record
    path = save(tmp_path / f"a.{suffix}", [early] * 40 + [record | {column: value}])
    with pytest.raises(DataError, match=f' 41: its "{column.lower()}" would be left out') as refusal:
        read(path, shapes)
    assert read_skipping(path, shapes) == ([record] * 40, {"read": 41, f"skipped.{reason}": 1})
    assert read(path, shapes, columns=advised_columns(refusal)) == [record] * 41


def test_a_mask_that_does_not_fit_its_ids_is_named(tmp_path):
    with pytest.raises(
        DataError, match="line 1: the attention_mask does not have one value for each of the 3"
    ):
        read(save(tmp_path / "a.jsonl", [{"input_ids": [1, 2, 3], "attention_mask": [1, 0]}]))


@pytest.mark.parametrize("rest", [{"answers": ["A"]}, {"answers": ["A"], "answer": "A", "input_ids": [1]}])
def test_the_columns_that_a_refusal_advises_keep_a_prompts_context(tmp_path, rest):
    path = save(tmp_path / "a.jsonl", [{"question": "Q", "context": "C"} | rest])
    with pytest.raises(DataError) as refusal:
        read(path, (*CHAT, TEXT[1]))
    columns = {role: column.replace("...", "answers.0") for role, column in advised_columns(refusal).items()}
    assert read(path, (*CHAT, TEXT[1]), columns=columns) == [PAIRED | {"prompt": "Q\n\nC"}]


@pytest.mark.parametrize(("answer", "cause"), [(float("nan"), "is NaN"), (["A", "B"], 'as in "answer.0"')])
def test_an_answer_that_is_not_one_text_is_named(tmp_path, answer, cause):
    with pytest.raises(DataError, match=f"row 1: .*{cause}"):
        read(save(tmp_path / "a.parquet", [{"question": "Q", "answer": answer}]), CHAT)


def test_what_pandas_saves_by_default_gets_the_remedy(tmp_path):
    path = save(tmp_path / "a.json", '{"prompt":{"0":"Q","1":"Q"},"response":{"0":"A","1":"B"}}')
    with pytest.raises(DataError, match=r'a\.json is saved column by column.*orient="records"'):
        read(path, CHAT, on_error="skip")


def test_parquet_does_not_give_a_tool_call_the_arguments_of_another(tmp_path):
    def talk(**arguments):
        call = {"type": "function", "function": {"name": "f", "arguments": arguments}}
        return {"messages": [USER, {"role": "assistant", "content": "", "tool_calls": [call]}]}

    records = [talk(x=1), talk(city="Oslo")]
    assert read(save(tmp_path / "a.parquet", records), CHAT) == records


def test_columns_name_nested_values_and_leave_the_rest_to_detection(tmp_path):
    path = save(
        tmp_path / "a.jsonl", [{"instruction": "Q", "input": "I", "t": {"all": ["B", "A"]}, "x.y": "S"}]
    )
    columns = {"response": "t.all.1", "system": "x.y"}
    assert read(path, CHAT, columns=columns) == [{"prompt": "Q\n\nI", "response": "A", "system": "S"}]
    assert read(path, CHAT, columns=columns | {"prompt": "instruction"})[0]["prompt"] == "Q"


@pytest.mark.parametrize(
    ("shapes", "record", "columns"),
    [
        (TEXT, {"text": "T", "input_ids": [1]}, {"text": "text"}),
        (CHAT, TALK | {"prompt": "Q", "response": "B"}, {"messages": "messages"}),
        (CHAT, {"problem": "Q", "solution": "B", "answer": "A"}, {"response": "answer"}),
        (CHAT, {"prompt": "Solve:", "question": "Q", "answer": "A"}, {"prompt": "prompt"}),
    ],
)
def test_an_ambiguous_file_is_refused_with_columns_that_work(tmp_path, shapes, record, columns):
    path = save(tmp_path / "a.jsonl", [record])
    with pytest.raises(DataError, match=r"a\.jsonl .*two") as refusal:
        read(path, shapes, on_error="skip")
    assert f"columns={json.dumps(columns)}" in str(refusal.value)
    assert all(f'"{name}"' in str(refusal.value) for name in record)
    assert len(read(path, shapes, columns=columns)) == 1


@pytest.mark.parametrize(
    ("columns", "error", "words"),
    [
        ({}, DataError, r'Its columns: "pair.en", "pair.ro"\.\n.*columns=\{"prompt"'),
        ({"prompt": "pair.de"}, DataError, 'has no column "pair.de"'),
        ({"promt": "pair.en"}, SpecError, 'Did you mean "prompt"'),
        ({"text": "pair.en"}, SpecError, "this task reads messages .*, or prompt and response"),
        ({"messages": "pair", "prompt": "pair.en"}, SpecError, "this task reads"),
    ],
)
def test_columns_that_do_not_fit_are_refused(tmp_path, columns, error, words):
    with pytest.raises(error, match=words):
        read(save(tmp_path / "a.jsonl", [{"pair": {"en": "a", "ro": "b"}}]), CHAT, columns=columns)


@pytest.mark.parametrize("name", ["reasoning_content", "thinking", "reasoning"])
def test_a_reply_may_hold_nothing_but_reasoning(tmp_path, name):
    messages = [USER, {"role": "assistant", "content": None, name: "Hm."}]
    assert len(read(save(tmp_path / "a.jsonl", [{"messages": messages}]), CHAT)) == 1


@pytest.mark.parametrize(
    ("messages", "reason", "cause"),
    [
        ([USER, {"speaker": "a", "content": "b"}], "wrong_shape", 'message 2 has no "role" .*"speaker"'),
        ([USER, {"role": "assistant"}], "wrong_shape", 'message 2 has no "content"'),
        ([USER, REPLY | {"role": "asistant"}], "wrong_shape", 'misspelt "assistant"'),
        ([USER, REPLY | {"weight": "0"}], "wrong_shape", "weight '0', not a number from 0"),
        ([USER, "A"], "wrong_shape", "message 2 is a string"),
        ([], "wrong_shape", "the conversation is empty"),
        (None, "wrong_shape", 'has no "messages"'),
        ([REPLY | {"tool_calls": [{"name": "f", "arguments": "{x"}]}], "wrong_shape", "not valid JSON"),
        (
            [USER | {"content": [{"type": "image_url", "image_url": {}}]}],
            "not_text",
            'message 1 .*"image_url"',
        ),
        ([USER | {"images": ["a.png"]}], "not_text", "only text can be read"),
        ([USER | {"deep": json.loads("[" * 150 + "]" * 150)}], "too_large", "deeper than the limit of 100"),
    ],
)
def test_a_bad_conversation_is_named_or_counted(tmp_path, messages, reason, cause):
    path = save(tmp_path / "a.jsonl", [TALK, {"messages": messages}, TALK])
    with pytest.raises(DataError, match=rf'a\.jsonl, line 2: .*{cause}.*\n.*on_error="skip"'):
        read(path, CHAT)
    assert read_skipping(path, CHAT) == ([TALK, TALK], {"read": 3, f"skipped.{reason}": 1})
