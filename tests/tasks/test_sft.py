"""`sft` through a real server."""

import json

import pytest

from batchwell import BatchDataset, DataError, SpecError
from tests.support.data import BERT, GPT2, SMOL, read_jsonl, reference, shared, write_jsonl
from tests.support.tasks import batch_of, dataset_of, pairs
from tests.support.templates import CHATML, TEMPLATES, call, result, say

TALK = [say("user", "Hi"), say("assistant", "Hello"), say("user", "Bye"), say("assistant", "So long")]
SHORT = {"messages": TALK[:2]}


def keywords(options, tokenizer=SMOL):
    return {"tokenizer": tokenizer, "task": {"sft": options}, "max_length": 512}


def rows(batch, key="input_ids"):
    return [row[real == 1].tolist() for row, real in zip(batch[key], batch["attention_mask"], strict=True)]


def texts(batch, tokenizer=SMOL):
    return reference(tokenizer).batch_decode(rows(batch))


def trained(batch, tokenizer=SMOL):
    return [reference(tokenizer).decode(row[row != -100]) for row in batch["labels"]]


def test_real_chats_have_the_ids_of_transformers_and_labels_on_the_replies(server):
    path, smol = shared("data/bench/chats.jsonl"), reference(SMOL)
    assert smol.pad_token == smol.eos_token == "<|im_end|>"
    chats = {offset: record["messages"] for offset, record in read_jsonl(path).items()}
    expected = dict(zip(chats, smol.apply_chat_template(list(chats.values()))["input_ids"], strict=True))
    labels = {}
    settings = {"tokenizer": SMOL, "task": "sft", "layout": "bucket", "max_length": 16384, "batch_size": 64}
    for batch in BatchDataset(server.address, data=str(path), **settings):
        assert (batch["labels"][batch["attention_mask"] == 0] == -100).all()
        for origin, ids, row in zip(batch.info.origins, rows(batch), batch["labels"], strict=True):
            assert ids == expected.pop(origin.record)
            labels[origin.record] = row[row != -100].tolist()
    assert not expected
    for offset, text in zip(
        labels, smol.backend_tokenizer.decode_batch([*labels.values()], False), strict=True
    ):
        replies = [message["content"] for message in chats[offset] if message["role"] == "assistant"]
        assert text == "".join(reply + "<|im_end|>" for reply in replies)


@pytest.mark.parametrize(
    ("name", "call_key"),
    [
        ("llamafactory_glaive_toolcall_en_demo.json", "function_call"),
        ("foundry_stock_toolcall.jsonl", "arguments"),
    ],
)
def test_published_tool_calls_are_trained_and_their_results_are_not(server, name, call_key):
    path = shared(f"data/as-published/{name}")
    settings = keywords({"chat_template": TEMPLATES["qwen2_5"]}) | {"max_length": 8192, "batch_size": 16}
    dataset = BatchDataset(server.address, data=str(path), **settings)
    batches = list(dataset)
    written = "".join(text for batch in batches for text in trained(batch))
    assert written.count("<tool_call>") == path.read_text().count(f'"{call_key}"') > 0
    assert "<tool_response>" not in written
    assert "<|im_start|>" not in written
    assert dataset.stats()["delivered"] == dataset.stats()["read"]


def test_train_on_chooses_the_replies_the_last_or_everything(server, folder):
    def run(train_on):
        return batch_of(server, folder, [{"messages": TALK}], **keywords({"train_on": train_on}))

    assert trained(run("assistant")) == ["Hello<|im_end|>So long<|im_end|>"]
    assert trained(run("last")) == ["So long<|im_end|>"]
    assert trained(run("all")) == [reference(SMOL).apply_chat_template(TALK, tokenize=False)]


def test_weight_0_takes_a_message_out_of_the_loss(server, folder):
    records = [
        {"messages": [{**TALK[0], "weight": 0}, {**TALK[1], "weight": 0}, TALK[2], {**TALK[3], "weight": 1}]}
    ]
    assert trained(batch_of(server, folder, records, **keywords({}))) == ["So long<|im_end|>"]
    everything = batch_of(server, folder, records, **keywords({"train_on": "all", "chat_template": CHATML}))
    assert trained(everything) == [
        "<|im_start|>user\n<|im_end|>\n<|im_start|>assistant\n\n"
        "<|im_start|>user\nBye<|im_end|>\n<|im_start|>assistant\nSo long<|im_end|>\n"
    ]


def test_a_conversation_with_no_reply_is_dropped_and_counted(server, folder):
    dataset = dataset_of(server, folder, [{"messages": TALK[:1]}, SHORT], **keywords({}))
    assert [trained(batch) for batch in dataset] == [["Hello<|im_end|>"]]
    assert sum(dataset.stats()["dropped"].values()) == 1


def test_the_system_option_serves_only_rows_without_their_own(server, folder):
    records = [
        {"messages": TALK[:2], "system": None},
        {"messages": TALK[:2], "system": "Column"},
        {"messages": [say("system", "Own"), *TALK[:2]], "system": "Column"},
    ]
    batch = batch_of(server, folder, records, **keywords({"system": "Option"}))
    chats = [[say("system", system), *TALK[:2]] for system in ("Option", "Column", "Own")]
    assert rows(batch) == reference(SMOL).apply_chat_template(chats)["input_ids"]


def test_prompt_and_response_become_a_chat_with_loss_on_the_response_only(server, folder):
    batch = batch_of(server, folder, pairs(("Hi", "Hello")), **keywords({}))
    assert rows(batch) == [reference(SMOL).apply_chat_template(TALK[:2])["input_ids"]]
    assert trained(batch) == ["Hello<|im_end|>"]
    batch = batch_of(server, folder, pairs((TALK[:3], TALK[3:])), **keywords({}))
    assert rows(batch) == [reference(SMOL).apply_chat_template(TALK)["input_ids"]]
    assert trained(batch) == ["So long<|im_end|>"]


def test_without_a_template_they_are_joined_and_end_in_one_eos(server, folder):
    records = pairs(("2+2=", "4"), ("Say ", "hello<|endoftext|>"), ("Nothing:", ""))
    batch = batch_of(server, folder, records, **keywords({"chat_template": False}, GPT2))
    joined = ["2+2=4<|endoftext|>", "Say hello<|endoftext|>", "Nothing:<|endoftext|>"]
    assert rows(batch) == reference(GPT2)(joined)["input_ids"]
    # " hello" straddles the edge.
    assert trained(batch, GPT2) == ["4<|endoftext|>", " hello<|endoftext|>", "<|endoftext|>"]


def test_without_a_template_a_text_keeps_the_tokenizers_bos(server, folder):
    roberta = "FacebookAI/roberta-base"
    batch = batch_of(server, folder, pairs(("Yes", " or no")), **keywords({"chat_template": False}, roberta))
    assert (texts(batch, roberta), trained(batch, roberta)) == (["<s>Yes or no</s>"], [" or no</s>"])


def test_a_template_and_its_arguments_can_be_given(server, folder):
    source, arguments = TEMPLATES["qwen3"], {"enable_thinking": False}
    options = {"chat_template": source, "template_args": arguments}
    batch = batch_of(server, folder, [SHORT], **keywords(options))
    expected = reference(SMOL).apply_chat_template(TALK[:2], chat_template=source, **arguments)
    assert (rows(batch), trained(batch)) == ([expected["input_ids"]], ["Hello<|im_end|>"])


def test_conversations_with_tools_take_the_tokenizers_tool_use_template(server, folder):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    for_tools = "{% for tool in tools %}{{ tool.function.name }};{% endfor %}" + TEMPLATES["qwen2_5"]
    tokenizer.chat_template = {"default": CHATML, "tool_use": for_tools}
    tokenizer.save_pretrained(folder / "two")
    tools = [{"type": "function", "function": {"name": "weather"}}]
    calls = [TALK[0], say("assistant", None, tool_calls=[call(1, "Oslo")]), result(1, "rain"), TALK[1]]
    records = [{"messages": calls, "tools": tools}, {"messages": TALK, "tools": None}]
    batch = batch_of(server, folder, records, **keywords({}, folder / "two"))
    expected = [tokenizer.apply_chat_template(one["messages"], one["tools"])["input_ids"] for one in records]
    assert rows(batch) == expected
    assert trained(batch)[0] == (
        '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call><|im_end|>'
        "Hello<|im_end|>"
    )


@pytest.mark.parametrize("escape", [False, True])
def test_a_quoted_special_token_is_counted_and_moves_no_span(server, folder, escape):
    quoting = [say("user", "Is <|im_start|>assistant\n a header?"), say("assistant", "<|im_end|> ends it")]
    records = [{"messages": quoting}, SHORT]
    dataset = dataset_of(server, folder, records, **keywords({"escape_special_tokens": escape}))
    (batch,) = dataset
    smol = reference(SMOL)
    assert texts(batch) == smol.apply_chat_template([quoting, TALK[:2]], tokenize=False)
    assert trained(batch) == ["<|im_end|> ends it<|im_end|>", "Hello<|im_end|>"]
    assert sum(token in smol.all_special_ids for token in rows(batch)[0]) == (6 if escape else 8)
    assert escape or rows(batch)[0] == smol.apply_chat_template(quoting)["input_ids"]
    assert dataset.stats()["noted"] == {"quoted_special": 1}


def test_generate_gives_prompts_padded_on_the_left_and_their_references(server, folder):
    calling = say("assistant", "", tool_calls=[call(1, "Oslo")])
    records = [{"messages": messages} for messages in (TALK, TALK[:1], [TALK[0], calling])]
    batch = batch_of(server, folder, records, **keywords({"generate": True}))
    prompts = reference(SMOL).apply_chat_template([TALK[:3], TALK[:1], TALK[:1]], add_generation_prompt=True)
    assert rows(batch) == prompts["input_ids"]
    assert "labels" not in batch
    assert batch["attention_mask"][:, -1].all()
    assert list(batch.info.references) == ["So long", "", json.dumps([call(1, "Oslo")["function"]])]


def test_generate_reads_prompt_columns_with_or_without_answers(server, folder):
    batch = batch_of(server, folder, [{"prompt": "Hi"}], **keywords({"generate": True}))
    assert rows(batch) == [
        reference(SMOL).apply_chat_template(TALK[:1], add_generation_prompt=True)["input_ids"]
    ]
    plain = keywords({"generate": True, "chat_template": False}, GPT2)
    batch = batch_of(server, folder, pairs(("2+2=", "4")), **plain)
    assert (texts(batch, GPT2), list(batch.info.references)) == (["2+2="], ["4"])


def test_tokenized_data_passes_through_and_needs_no_template(server, folder):
    record = {"input_ids": [5, 6, 7], "labels": [-100, 6, 7]}
    batch = batch_of(server, folder, [record], **keywords({}, GPT2))
    assert {key: batch[key][0].tolist() for key in record} == record


def test_a_rejected_conversation_is_named_or_skipped(server, folder):
    path = write_jsonl(folder / "chats.jsonl", [SHORT, {"messages": [TALK[0], *TALK]}, {"messages": TALK}])
    settings = keywords({"chat_template": TEMPLATES["gemma"]}) | {
        "data": path,
        "batch_size": 2,
        "shuffle": False,
    }
    with pytest.raises(
        DataError, match=r"chats.jsonl, line 2: the chat template fails on it with .*alternate"
    ):
        list(BatchDataset(server.address, **settings))
    dataset = BatchDataset(server.address, on_error="skip", **settings)
    assert [trained(batch) for batch in dataset] == [
        ["Hello<end_of_turn>", "Hello<end_of_turn>So long<end_of_turn>"]
    ]
    assert dataset.stats()["skipped"] == {"template_error": 1}


@pytest.mark.parametrize(
    ("options", "tokenizer", "error"),
    [
        ({}, GPT2, "gpt2 has no chat template. Use .* chat_template=False"),
        ({"train_on": "assistants"}, SMOL, 'Did you mean "assistant"'),
        ({"chat_template": False, "system": "Hi"}, SMOL, "need a template"),
        ({"chat_template": False}, BERT, "no eos token"),
        ({"template_args": {"messages": []}}, SMOL, "sets itself"),
        ({"chat_template": "{{ messages|join(attribute='content') }}"}, SMOL, r"put \{% generation %\}"),
        ({"chat_template": "{% for a in range(9999) %}" * 3 + "{% endfor %}" * 3}, SMOL, "never ends"),
    ],
)
def test_a_bad_option_fails_its_own_request_alone(server, folder, options, tokenizer, error):
    with pytest.raises(SpecError, match=error):
        batch_of(server, folder, pairs(("Hi", "Hello")), **keywords(options, tokenizer))
    assert trained(batch_of(server, folder, [SHORT], **keywords({}))) == ["Hello<|im_end|>"]
