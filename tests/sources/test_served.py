"""Published and remote files through a real server, down to the tokens that a trainer gets."""

import csv
import gzip
import json

import pyarrow.parquet as pq
import pytest

from batchwell import AccessError, BatchDataset, DataError
from tests.support.data import SMOL, reference, shared
from tests.support.hosts import WebHost
from tests.support.servers import Server
from tests.support.sources import documents, save

SPEC = {"tokenizer": SMOL, "task": "causal", "max_length": 16384, "batch_size": 32}
SPEAKERS = {"human": "user", "gpt": "assistant", "observation": "tool"}
# SmolLM2's own template prints no tool call. This one prints all that a record holds.
TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool | tojson }}\n{% endfor %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{% for call in m.tool_calls or [] %}{{ call.function.name }}{{ call.function.arguments | tojson }}"
    "{% endfor %}<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SFT = {"task": {"sft": {"chat_template": TEMPLATE}}}


def load(path):
    if path.suffix == ".parquet":
        return pq.read_table(path).to_pylist()
    with (gzip.open if path.suffix == ".gz" else open)(path, "rt", encoding="utf-8-sig", newline="") as file:
        if path.suffix == ".csv":
            return list(csv.DictReader(file))
        text = file.read()
    if text.startswith("["):
        return json.loads(text)
    lines = [line.rstrip("\r") for line in text.split("\n") if line.strip()]
    return lines if path.suffix in (".txt", ".tsv") else list(map(json.loads, lines))


def document(text):
    return text + "<|im_end|>"


def chat(messages, tools=None, **options):
    options = {"chat_template": TEMPLATE} | options
    return reference(SMOL).apply_chat_template(messages, tools=tools, tokenize=False, **options)


def exchange(prompt, response, **options):
    return chat([{"role": "user", "content": prompt}, {"role": "assistant", "content": response}], **options)


def instruction(record):
    return "\n\n".join(filter(None, [record["instruction"], record["input"]]))


def openai(record):
    for message in record["messages"]:
        for call in message.get("tool_calls", []):
            call["function"]["arguments"] = json.loads(call["function"]["arguments"])
    return chat(record["messages"], record.get("tools"))


def sharegpt(record):
    messages = [
        {"role": SPEAKERS[turn["from"]], "content": turn["value"]}
        if turn["from"] != "function_call"
        else {"role": "assistant", "tool_calls": [{"function": json.loads(turn["value"])}]}
        for turn in record["conversations"]
    ]
    return chat(
        messages, [{"type": "function", "function": one} for one in json.loads(record.get("tools", "[]"))]
    )


PUBLISHED = {
    "rasbt_instruction_data.json": (1100, SFT, lambda r: exchange(instruction(r), r["output"])),
    "fastchat_dummy_conversation.json": (500, SFT, sharegpt),
    "foundry_gsm8k_chat_train.jsonl": (449, SFT, openai),
    "llamafactory_glaive_toolcall_en_demo.json": (300, SFT, sharegpt),
    "foundry_stock_toolcall.jsonl": (86, SFT, openai),
    "rasbt_instruction_preference.json": (
        1100,
        {"task": {"preference": {"chat_template": True}}, "batch_size": 1100, "max_length": 512},
        lambda r: [exchange(instruction(r), r[side], chat_template=None) for side in ("chosen", "rejected")],
    ),
    "banking77_test.csv": (3080, {}, lambda r: document(r["text"])),
    "math500.parquet": (
        500,
        {"task": {"sft": {"generate": True}}},
        lambda r: chat(r["prompt"], chat_template=None, add_generation_prompt=True),
    ),
    "HumanEval.jsonl.gz": (164, SFT, lambda r: exchange(r["prompt"], r["canonical_solution"])),
    "gsm8k_test.jsonl": (1319, SFT, lambda r: exchange(r["question"], r["answer"])),
    "mgsm_zh.tsv": (250, SFT | {"columns": {"prompt": 0, "response": 1}}, lambda r: exchange(*r.split("\t"))),
    "moby_dick.txt": (19221, {"batch_size": 512}, document),
    "wikitext2_valid.txt": (2461, {}, document),
    "transformers_wmt16_sample.json": (
        10,
        SFT | {"columns": {"prompt": "translation.en", "response": "translation.ro"}},
        lambda r: exchange(r["translation"]["en"], r["translation"]["ro"]),
    ),
}


def rows_of(dataset):
    return [
        ids[mask.bool()].tolist()
        for batch in dataset
        for ids, mask in zip(batch["input_ids"], batch["attention_mask"], strict=True)
    ]


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_file_streams_as_an_independent_reading_has_it(server, name):
    count, keywords, render = PUBLISHED[name]
    path = shared(f"data/as-published/{name}")
    texts = list(map(render, load(path)))
    dataset = BatchDataset(server.address, data=str(path), shuffle=False, **SPEC | keywords)
    rows = rows_of(dataset)
    assert len(texts) == dataset.stats()["read"] == dataset.stats()["delivered"] == count
    if isinstance(texts[0], list):
        texts = [text for side in zip(*texts, strict=True) for text in side]
    assert rows == reference(SMOL)(texts, add_special_tokens=False)["input_ids"]


def test_remote_sources_give_the_batches_of_local_ones(corpus, store):
    with WebHost(corpus) as flaky, WebHost(corpus, "no ranges") as rangeless:
        roots = [f"{flaky.url}/data", f"{rangeless.url}/data", "s3://corpus/data"]
        flags = [word for root in roots for word in ("--data-root", root)]
        with Server(*flags, "--workers", 1, data_root=corpus / "data", env=store[1]) as server:

            def batches(data):
                return rows_of(BatchDataset(server.address, data=data, shuffle_window=1 << 19, **SPEC))

            local = batches(".")
            assert len(local) == 720
            flaky.faults = [None] * 12 + ["drop", None, 503, None] * 3
            for root in roots:
                assert batches(root) == local
            assert not flaky.faults
            for outside in ("../private.jsonl", f"{flaky.url}/private.jsonl", "s3://corpus/private.jsonl"):
                with pytest.raises(AccessError, match="outside the server's data roots"):
                    batches(outside)


def test_a_stream_goes_on_while_another_is_refused_a_bomb(server, folder):
    good = save(folder / "good.jsonl", documents(3000))
    bomb = save(folder / "bomb.txt.gz", gzip.compress(b"a" * (8 << 20)) * 512)
    stream = iter(BatchDataset(server.address, data=str(good), shuffle_window=4096, **SPEC))
    first = next(stream)
    with pytest.raises(DataError, match=r"bomb\.txt\.gz, line 1: .*limit of 64 MiB"):
        rows_of(BatchDataset(server.address, data=str(bomb), **SPEC))
    assert len(rows_of([first, *stream])) == 3000
