"""What shares tokenized chunks, and what must never."""

import json
import os
from pathlib import Path

import pytest

from batchwell import BatchDataset, DataError, SpecError
from batchwell._connect.connection import Connection
from batchwell._connect.releases import with_order
from batchwell._describe.spec import to_spec
from batchwell.v1.service_pb2 import SurveyRequest
from tests.support.data import GPT2, SMOL, reference, write_jsonl
from tests.support.jobs import content, ranks, sentences
from tests.support.servers import Server

TOKENIZED = "batchwell_tokenized_tokens_total"


@pytest.fixture
def spec(folder):
    records = [{"prompt": text, "response": f"cat {text}"} for text in sentences(200)]
    data = write_jsonl(folder / "chats.jsonl", records)
    return {"data": data, "tokenizer": SMOL, "task": "sft", "max_length": 128, "batch_size": 8}


def text_of(address, spec):
    return "".join(
        "".join(reference(SMOL).batch_decode(b["input_ids"])) for b in BatchDataset(address, **spec)
    )


def edit_in_place(path, old, new):
    """Neither the size nor the time of modification shows this edit."""
    status = os.stat(path)
    Path(path).write_text(Path(path).read_text().replace(old, new))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert os.stat(path).st_size == status.st_size


@pytest.mark.parametrize("with_redis", [True, False])
def test_other_epochs_seeds_shapes_and_jobs_tokenize_nothing_again(server, spec, with_redis):
    with Server(*["--redis", server.redis.url] * with_redis, data_root=server.data_root) as replica:
        first = BatchDataset(replica.address, **spec)
        tokens = sum(batch.info.tokens for batch in first)
        assert replica.metric(TOKENIZED) == replica.metric("batchwell_served_tokens_total") == tokens

        first.set_epoch(1)
        changes = [{}, {"seed": 5}, {"max_length": 64}, {"layout": "pack"}, {"batch_size": 3}]
        for dataset in (first, *(BatchDataset(replica.address, **spec | change) for change in changes)):
            assert list(dataset)
        assert replica.metric(TOKENIZED) == tokens
        assert replica.metric("batchwell_cache_requests_total", layer="runs", result="hit") > 0


def test_small_files_that_are_tokenized_together_are_cached_each_alone(server, folder):
    texts = sentences(40)
    for index, text in enumerate(texts):
        write_jsonl(folder / f"{index:02}.jsonl", [{"text": text}])
    spec = {"tokenizer": GPT2, "task": "causal", "max_length": 64, "batch_size": 1, "shuffle": False}
    expected = [[*reference(GPT2).encode(text), 50256] for text in texts]

    def read(glob):
        before = server.metric(TOKENIZED)
        rows = [b["input_ids"][0].tolist() for b in BatchDataset(server.address, data=folder / glob, **spec)]
        return rows, server.metric(TOKENIZED) - before

    some, some_tokens = read("?[05].jsonl")
    assert some == expected[::5]
    assert read("*.jsonl") == (expected, sum(map(len, expected)) - some_tokens)


def test_another_replica_forwards_finished_batches_from_redis(server, spec, folder):
    expected = list(map(content, BatchDataset(server.address, **spec)))
    with Server("--redis", server.redis.url, data_root=server.data_root) as replica:
        assert list(map(content, BatchDataset(replica.address, **spec))) == expected
        assert replica.metric("batchwell_cache_requests_total", result="miss") == 0
        assert replica.metric("batchwell_cache_requests_total", layer="chunks") == 0
        list(BatchDataset(replica.address, seed=1, **spec))
        assert replica.metric(TOKENIZED) == 0

        # And it fetches the rows of a window that the first has built, whatever they hold.
        pairs = [{"prompt": text, "chosen": text, "rejected": "No."} for text in sentences(45)]
        for job in (
            spec | {"layout": "pack", "seed": 2},
            spec | {"task": {"sft": {"generate": True}}},
            spec | {"task": "preference", "data": write_jsonl(folder / "pairs.jsonl", pairs)},
        ):
            list(BatchDataset(server.address, rank=0, world_size=3, **job))
            built = replica.metric("batchwell_cache_requests_total", layer="windows", result="miss")
            fetched = list(map(content, BatchDataset(replica.address, rank=2, world_size=3, **job)))
            assert replica.metric("batchwell_cache_requests_total", layer="windows", result="miss") == built
            server.redis.client.flushall()
            assert fetched == list(map(content, BatchDataset(server.address, rank=2, world_size=3, **job)))


def test_count_is_remembered_but_warming_is_always_done(server, spec):
    def read_by(action):
        before = server.metric("batchwell_cache_requests_total", layer="chunks")
        action()
        return server.metric("batchwell_cache_requests_total", layer="chunks") - before

    request = SurveyRequest(spec=with_order(to_spec(spec)), world_size=1)
    assert read_by(BatchDataset(server.address, **spec).count) == 1
    assert read_by(BatchDataset(server.address, **spec).count) == 0
    assert BatchDataset(server.address, **spec).count() == 25
    assert BatchDataset(server.address, rank=0, world_size=5, **spec).count() == 5
    assert read_by(lambda: list(Connection(server.address).survey(request))) == 1


def test_an_edited_file_is_never_served_from_an_old_entry(server, spec):
    assert "cat" in text_of(server.address, spec)
    edit_in_place(spec["data"], "cat", "dog")
    text = text_of(server.address, spec)
    assert "cat" not in text
    assert text.count("dog") == 200


def test_an_edited_tokenizer_is_never_served_from_an_old_entry(server, spec, folder):
    reference(SMOL).save_pretrained(folder / "tokenizer")
    spec["tokenizer"] = str(folder / "tokenizer")
    assert text_of(server.address, spec).count("cat") == 200

    definition = json.loads((folder / "tokenizer/tokenizer.json").read_text())
    vocabulary = definition["model"]["vocab"]
    vocabulary["cat"], vocabulary["dog"] = vocabulary["dog"], vocabulary["cat"]
    (folder / "tokenizer/tokenizer.json").write_text(json.dumps(definition))
    assert text_of(server.address, spec).count("dog") == 200

    edit_in_place(folder / "tokenizer/chat_template.jinja", "helpful", "careful")
    assert text_of(server.address, spec).count("careful") == 200


def test_another_template_option_or_added_token_is_never_served_from_an_old_entry(server, spec):
    assert "helpful" in text_of(server.address, spec)
    template = reference(SMOL).chat_template.replace("helpful", "careful")
    assert "helpful" not in text_of(server.address, spec | {"task": {"sft": {"chat_template": template}}})
    assert "helpful" not in text_of(server.address, spec | {"task": {"sft": {"system": "Be brief."}}})

    extended = BatchDataset(server.address, added_tokens=["cat "], **spec)
    assert extended.vocab_size == len(reference(SMOL)) + 1
    assert sum(int((batch["input_ids"] == extended.vocab_size - 1).sum()) for batch in extended) == 200


@pytest.mark.parametrize("order", ["legacy", "streaming"])
def test_a_state_is_refused_after_an_edit_of_equal_size(server, spec, order):
    spec |= {"order": order}
    state = next(iter(BatchDataset(server.address, **spec))).info.state
    edit_in_place(spec["data"], "cat", "dog")
    with pytest.raises(SpecError, match=r"changed.*chats\.jsonl(.|\n)*strict=False"):
        list(ranks(server.address, 1, state, **spec)[0])

    lenient = BatchDataset(server.address, **spec)
    lenient.load_state_dict(state, strict=False)
    # Every record is another one now, which only the later orders can tell.
    assert sum(len(batch.info.origins) for batch in lenient) == (200 - 8 if order == "legacy" else 200)


def test_a_state_is_refused_after_an_edit_of_labels_that_changes_the_rows(server, folder):
    records = [{"input_ids": [5, 6], "labels": [-100, label]} for label in (6, -100, 6)]
    spec = {"tokenizer": GPT2, "task": "causal", "max_length": 8, "batch_size": 1, "order": "legacy"}
    spec["data"] = write_jsonl(folder / "ids.jsonl", records)
    state = next(iter(BatchDataset(server.address, **spec))).info.state
    edit_in_place(spec["data"], "-100]", "1000]")
    with pytest.raises(SpecError, match="data has changed"):
        list(ranks(server.address, 1, state, **spec)[0])


def test_a_run_that_stopped_at_a_bad_record_goes_on_by_skipping_it(server, folder):
    records = [{"text": text} for text in sentences(60)]
    spec = {"tokenizer": GPT2, "task": "causal", "max_length": 64, "batch_size": 1, "shuffle_window": 1024}
    spec |= {"data": write_jsonl(folder / "text.jsonl", [*records, {"text": 5}, *records]), "shuffle": False}
    dataset, before = BatchDataset(server.address, **spec), []
    with pytest.raises(DataError, match="line 61"):
        before.extend(dataset)
    [resumed] = ranks(server.address, 1, dataset.state_dict(), on_error="skip", **spec)
    assert 0 < len(before) < len(before) + len(list(resumed)) == 120


@pytest.mark.parametrize(
    ("order", "words"),
    [
        ("legacy", r"text\.jsonl \(20 bytes\) and is now .*text\.jsonl \(40 bytes\)"),
        ("streaming", r"changed: .*text\.jsonl"),
    ],
)
def test_a_file_that_grows_between_epochs_is_named(server, folder, order, words):
    data = write_jsonl(folder / "text.jsonl", [{"text": "one two"}])
    dataset = BatchDataset(
        server.address, data=data, tokenizer=GPT2, task="causal", max_length=8, batch_size=1, order=order
    )
    assert len(list(dataset)) == 1
    write_jsonl(folder / "text.jsonl", [{"text": "one two"}] * 2)
    dataset.set_epoch(1)
    with pytest.raises(DataError, match=words):
        list(dataset)
