"""Public datasets that are read right get no warning: one on every dataset would teach users to ignore it."""

import pytest

from batchwell._deliver.stats import Tally
from tests.support.data import shared
from tests.support.records import encode_file
from tests.support.templates import TEMPLATES

CHAT = {"chat_template": TEMPLATES["qwen2_5"]}
PROMPTS = CHAT | {"generate": True}
IDS = {"messages.tool_calls.id"}

# A file, its task and options, its columns, and the fields that are left unused.
FILES = [
    ("rasbt_instruction_data.json", "sft", CHAT, {}, set()),
    ("rasbt_instruction_data.json", "causal", {}, {"text": "output"}, {"instruction", "input"}),
    ("rasbt_instruction_preference.json", "sft", CHAT, {}, {"chosen", "rejected"}),
    ("rasbt_instruction_preference.json", "preference", {}, {}, {"output"}),
    ("fastchat_dummy_conversation.json", "sft", CHAT, {}, {"id"}),
    ("foundry_gsm8k_chat_train.jsonl", "sft", CHAT, {}, set()),
    ("foundry_stock_toolcall.jsonl", "sft", CHAT, {}, IDS),
    ("llamafactory_glaive_toolcall_en_demo.json", "sft", CHAT, {}, set()),
    ("banking77_test.csv", "causal", {}, {}, {"category"}),
    ("banking77_test.csv", "seq2seq", {}, {"prompt": "text", "response": "category"}, set()),
    (
        "math500.parquet",
        "sft",
        PROMPTS,
        {},
        {"data_source", "ability", "reward_model.style", "extra_info", "__index_level_0__"},
    ),
    ("HumanEval.jsonl.gz", "sft", {"chat_template": False}, {}, {"task_id", "entry_point", "test"}),
    ("gsm8k_test.jsonl", "sft", CHAT, {}, set()),
    ("mgsm_zh.tsv", "sft", CHAT, {"prompt": 0, "response": 1}, set()),
    ("moby_dick.txt", "causal", {}, {}, set()),
    ("wikitext2_valid.txt", "causal", {}, {}, set()),
    (
        "transformers_wmt16_sample.json",
        "seq2seq",
        {},
        {"prompt": "translation.en", "response": "translation.ro"},
        set(),
    ),
]


@pytest.mark.parametrize(
    ("name", "task", "options", "columns", "unused"), FILES, ids=[f"{one[0]} {one[1]}" for one in FILES]
)
def test_a_public_file_gets_no_warning(caplog, name, task, options, columns, unused):
    encoded = encode_file(shared(f"data/as-published/{name}"), task, options, columns=columns)
    Tally(warns=True).add_counters(encoded.counts)
    assert (caplog.messages, encoded.group("noted"), encoded.group("corrected")) == ([], {}, {})
    assert encoded.group("unused").keys() == unused


def test_every_public_file_is_tried():
    assert {path.name for path in shared("data/as-published").iterdir()} == {one[0] for one in FILES}
