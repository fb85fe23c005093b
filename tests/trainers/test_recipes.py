"""The recipes in `examples/`, beside the preparation scripts that they replace."""

import re
import shutil
from collections import Counter, defaultdict
from itertools import accumulate

import pytest
import yaml

from batchwell import BatchDataset
from tests.support.data import SMOL, reference, write_jsonl
from tests.support.tiny_models import CHATS
from tests.support.training import EXAMPLES, run_plainly

DATA = EXAMPLES / "data"


@pytest.fixture(scope="module", autouse=True)
def as_in_the_repository(examples_server):
    shutil.copytree(DATA, examples_server.data_root / "examples/data", dirs_exist_ok=True)


def recipe(name):
    return yaml.safe_load((EXAMPLES / f"recipes/{name}.yaml").read_text()) | {"tokenizer": SMOL}


@pytest.fixture
def load(tmp_path):
    import datasets

    def load(pattern):
        files, kind = sorted(DATA.glob(pattern)), "csv" if pattern.endswith(".csv") else "json"
        if files[0].suffix == ".zst":  # `datasets` needs another package for these.
            plain = [tmp_path / f"{file.stem}" for file in files]
            for file, copy in zip(files, plain, strict=True):
                copy.write_bytes(pytest.importorskip("pyarrow").input_stream(file).read())
            files = plain
        reader = datasets.Dataset.from_csv if kind == "csv" else datasets.Dataset.from_json
        return reader(list(map(str, files)), cache_dir=str(tmp_path))

    return load


def examples(batches, key="input_ids"):
    for batch in batches:
        for origin, (row, start, end) in zip(batch.info.origins, batch.info.spans, strict=True):
            yield origin, batch[key][row, start:end].tolist()


def test_the_pretraining_recipe_gives_what_a_datasets_pipeline_prepares(examples_server, load):
    tokenizer = reference(SMOL)
    prepared = {
        "web": load("web/*").filter(lambda page: page["score"] >= 3 and page["language"] == "en"),
        "code": load("code/*").map(lambda file: {"text": f"# {file['path']}\n{file['content']}"}),
        "math": load("math/*"),
    }
    documents = {
        name: [[*ids, tokenizer.eos_token_id] for ids in tokenizer(list(texts["text"]))["input_ids"]]
        for name, texts in prepared.items()
    }
    # The budget ends in the middle of a pass, so go on until each source has had a whole one.
    spec = recipe("pretrain")
    longer = list(BatchDataset(examples_server.address, **spec | {"max_tokens": 40_000}))
    for name, wanted in documents.items():
        pieces, left = defaultdict(Counter), sum(map(len, wanted))
        for origin, ids in examples(longer):
            if origin.source == name and left > 0:
                pieces[origin].update(ids)
                left -= len(ids)
        assert sorted(sorted(one.elements()) for one in pieces.values()) == sorted(map(sorted, wanted))

    batches = list(BatchDataset(examples_server.address, **spec))
    assert len(batches) == sum(tokens < 20_000 for tokens in accumulate(b.info.tokens for b in longer)) + 1
    sources = [origin.source for origin, ids in examples(batches) for _ in ids]
    for part, shares in ((sources[:16_000], [0.7, 0.3, 0]), (sources[17_000:], [0.3, 0.1, 0.6])):
        for name, share in zip(documents, shares, strict=True):
            assert abs(part.count(name) - share * len(part)) <= 128
    kept = {page for batch in batches for page in batch.info.columns["id"]}
    assert kept == {None, *prepared["web"]["id"]}


def test_the_fine_tuning_recipe_gives_what_a_datasets_pipeline_prepares(examples_server, load):
    tokenizer, roles = reference(SMOL), {"human": "user", "gpt": "assistant"}

    def chat(prompt, reply):
        return {"messages": [{"role": "user", "content": prompt}, {"role": "assistant", "content": reply}]}

    def tokenize(record):
        messages = record["messages"]
        ids = tokenizer.apply_chat_template(messages)["input_ids"]
        labels = [-100] * len(ids)
        for turn in range(1, len(messages), 2):
            start = len(
                tokenizer.apply_chat_template(messages[:turn], add_generation_prompt=True)["input_ids"]
            )
            end = len(tokenizer.apply_chat_template(messages[: turn + 1])["input_ids"]) - 1  # A line break.
            labels[start:end] = ids[start:end]
        return tuple(ids), tuple(labels)

    prepared = {
        "chats": load("chats.jsonl"),
        "days": load("days.jsonl")
        .map(
            lambda one: {
                "messages": [{"role": roles[m["from"]], "content": m["value"]} for m in one["conversations"]]
            }
        )
        .repeat(2),
        "spelling": load("spelling.json").map(
            lambda one: chat(f"{one['instruction']}\n\n{one['input']}", one["output"])
        ),
        "units": load("units.csv").map(
            lambda one: chat(f"How many {one['target']} are {one['amount']} {one['unit']}?", one["answer"])
        ),
    }
    batches = list(BatchDataset(examples_server.address, **recipe("finetune")))
    given = defaultdict(Counter)
    for (origin, ids), (_, labels) in zip(examples(batches), examples(batches, "labels"), strict=True):
        given[origin.source][tuple(ids), tuple(labels)] += 1
    wanted = {name: Counter(map(tokenize, records)) for name, records in prepared.items()}
    half = given.pop("units")
    assert half < wanted.pop("units") and half.total() == 20
    assert given == wanted


@pytest.mark.parametrize("name", ["pretrain", "finetune"])
def test_a_recipe_trains_a_model_from_its_file(name, launch, tiny, tmp_path):
    [printed] = launch(
        1, run_plainly, "train_recipe", EXAMPLES / f"recipes/{name}.yaml", tiny.folder, tmp_path
    )
    losses = list(map(float, re.findall(r"'loss': '?([\d.]+)", printed)))
    assert losses[-1] < losses[0]
    accounts = re.findall(r"^(\w+): ([\d,]+) tokens, (\S+) passes", printed, re.MULTILINE)
    if name == "pretrain":
        assert 20_000 <= sum(int(tokens.replace(",", "")) for _, tokens, _ in accounts) < 20_512
    else:
        assert [passes for *_, passes in accounts] == ["1.00", "2.00", "1.00", "0.50"]


def test_a_mixture_by_epochs_gives_a_loss_for_each_source(train, tiny, tmp_path):
    parts = {"few": range(3), "more": range(3, 14)}
    mixture = {
        name: {
            "data": write_jsonl(tmp_path / f"{name}.jsonl", [{"messages": CHATS[n]} for n in numbers]),
            "epochs": 1,
        }
        for name, numbers in parts.items()
    }
    held_out = f"BatchDataset(mixture={mixture}, tokenizer=name, task='sft', max_length=256, batch_size=2)"
    for run in train("trainer", {r"trainer\.train\((.|\n)*": f"report = trainer.evaluate({held_out})"}):
        for key, numbers in {
            "eval_few_loss": parts["few"],
            "eval_more_loss": parts["more"],
            "eval_loss": range(14),
        }.items():
            assert run.report[key] == pytest.approx(tiny.loss(None, numbers)[0], rel=1e-5)


@pytest.mark.parametrize("script", ["trainer", "lightning"])
def test_max_tokens_ends_a_training_that_was_resumed_and_skipped_a_step(script, train, tiny, examples_server):
    spec = {"data": DATA / "chats.jsonl", "validation_share": 0.1, "split": "train", "tokenizer": tiny.folder}
    spec |= {"task": "sft", "max_length": 256, "layout": "pack", "batch_size": 2}
    wanted = list(BatchDataset(examples_server.address, repeat=True, max_tokens=5300, **spec))
    edits = {'split="train"': 'split="train", repeat=True, max_tokens=5300'}
    [first] = train(script, edits, ranks=1, output="run", crash_at=3)
    dataset = "trainer.train_dataset" if script == "trainer" else "data._progress.dataset"
    edits[r"trainer\.(?=train\(|fit\()"] = f"{dataset}.seek(5)\ntrainer."
    del wanted[4]  # The checkpoint is after two updates of two batches.
    [second] = train(script, edits, ranks=1, output="run")
    rows = [row for step in first.steps[:2] + second.steps for row in step.rows]
    assert len(wanted) > 7 and rows == [row for batch in wanted for row in batch["input_ids"].tolist()]
