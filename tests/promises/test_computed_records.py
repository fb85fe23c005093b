"""The promises, for a source with a transform, a filter, a template, kept columns and loss weights."""

from collections import Counter

import pytest

from batchwell import BatchDataset, DataError, SpecError
from tests.support.data import GPT2, reference
from tests.support.jobs import LAYOUTS, content, ranks, sentences, steps
from tests.support.sources import save

TRANSFORM = """
def halves(record):
    words = record["body"].split()
    if record["id"] % 7:
        return [record | {"body": " ".join(half)} for half in (words[:3], words[3:])]
"""
SMALL = {"tokenizer": GPT2, "task": "causal", "max_length": 32, "shuffle_window": 2048}


@pytest.fixture
def spec(server, folder):
    server.transforms.write_text(TRANSFORM)
    records = [{"id": at, "body": text, "score": at % 4} for at, text in enumerate(sentences(60, longest=16))]
    for name, start in (("a.jsonl", 0), ("b.jsonl.gz", 20), ("c.parquet", 40)):
        save(folder / name, records[start : start + 20])
    return SMALL | {
        "data": folder,
        "transform": "halves",
        "where": "score > 0",
        "columns": {"text": "{{ id }}: {{ body }}"},
        "keep": ["id", "body"],
        "loss_weight": "score / 3",
    }


def everything(batch):
    info = batch.info
    return content(batch), info.spans, info.columns, info.loss_weights.tolist(), info.loss_weight_sum


def examples(step):
    """Each with its tokens, its columns and the sum of its weights."""
    return sorted(
        (
            batch["input_ids"][row, start:end].tolist(),
            number,
            batch.info.loss_weights[row, start:end].sum().item(),
        )
        for batch in step
        for (row, start, end), number in zip(batch.info.spans, batch.info.columns["id"], strict=True)
    )


@pytest.mark.parametrize("layout", ["pad", "concat"])
def test_any_replica_resumes_from_any_step_with_the_same_bytes(server, forgetful, spec, layout):
    spec |= {"layout": layout, "batch_size": 4 if layout == "pad" else 2, "rank": 1, "world_size": 2}
    unbroken = list(BatchDataset(server.address, **spec))
    expected = list(map(everything, unbroken))
    assert len(expected) > 4
    for step, batch in enumerate(unbroken, 1):
        forgetful.redis.client.flushall()
        for replica in (server, forgetful):
            resumed = BatchDataset(replica.address, **spec)
            resumed.load_state_dict(batch.info.state)
            assert list(map(everything, resumed)) == expected[step:]


def test_a_damaged_cache_changes_no_byte(server, forgetful, spec):
    spec |= {"layout": "pack", "batch_size": 2}
    expected = list(map(everything, BatchDataset(server.address, **spec)))
    redis = forgetful.redis.client
    redis.flushall()
    batches, damaged = [], 0
    for _ in range(2):
        batches.append(list(map(everything, BatchDataset(forgetful.address, **spec))))
        for key in redis.scan_iter(_type="string"):
            damaged += bool(redis.setrange(key, redis.strlen(key) // 2, b"damage"))
    assert damaged and batches == [expected] * 2


@pytest.mark.parametrize("layout", LAYOUTS)
def test_another_world_size_goes_on_with_the_same_examples_and_weights(server, spec, layout):
    spec |= {"layout": layout}
    whole = list(steps(server.address, 1, batch_size=6, **spec))
    rest = list(steps(server.address, 3, whole[1][0].info.state, batch_size=2, **spec))
    assert list(map(examples, rest)) == list(map(examples, whole[2:])) != []
    assert [step[2].info.loss_weight_sum for step in rest] == [
        step[0].info.loss_weight_sum for step in whole[2:]
    ]


def test_a_changed_expression_gives_new_tokens_and_refuses_a_state_but_keep_does_not(server, spec):
    def texts(**changes):
        batches = list(BatchDataset(server.address, batch_size=50, **spec | changes))
        decode = reference(GPT2).decode
        return batches[0].info.state, {(decode(ids[:-1]), number) for ids, number, _ in examples(batches)}

    state, before = texts()
    assert {number for _, number in before} == {at for at in range(60) if at % 7 and at % 4}
    assert texts(where="score > 2")[1] == {one for one in before if one[1] % 4 == 3}
    assert texts(columns={"text": "{{ id }}; {{ body }}"})[1] == {
        (one.replace(":", ";"), n) for one, n in before
    }
    for keyword, value in {"where": "score > 2", "columns": {"text": "{{ body }}"}, "loss_weight": 2}.items():
        with pytest.raises(SpecError, match=f"{keyword} was "):
            ranks(server.address, 1, state, batch_size=50, **spec | {keyword: value})
    [resumed] = ranks(server.address, 1, state, batch_size=50, **spec | {"keep": ["score"]})
    assert set(next(iter(resumed)).info.columns["score"]) == {1, 2, 3}


@pytest.mark.parametrize(
    ("suffix", "order", "layout"),
    [("jsonl", "streaming", "pack"), ("jsonl.zst", "global", "bucket"), ("parquet", "legacy", "pad")],
)
def test_a_filter_that_empties_most_windows_loses_no_record_and_warns_of_nothing(
    server, folder, caplog, suffix, order, layout
):
    records = [{"text": text, "id": at} for at, text in enumerate(sentences(2000, longest=8))]
    for part in range(4):
        save(folder / f"{part}.{suffix}", records[500 * part : 500 * part + 500])
    spec = SMALL | {"data": folder, "order": order, "layout": layout, "batch_size": 2, "keep": "id"}
    wanted = [*range(700, 710), *range(1990, 2000)]
    datasets = ranks(server.address, 2, where=f"id in {wanted}", **spec)
    seen = Counter(
        at for step in zip(*datasets, strict=True) for one in step for at in one.info.columns["id"]
    )
    assert seen == Counter(wanted)
    assert datasets[0].stats()["skipped"] == {"filtered": 1980}
    assert "So far" not in caplog.text
    with pytest.raises(DataError, match=r"skipped\.filtered\. Check where"):
        next(iter(BatchDataset(server.address, where="id < 0", repeat=True, **spec)))


def test_a_misspelt_column_stops_the_stream_even_when_errors_are_skipped(server, spec):
    with pytest.raises(DataError, match=r'(?s)has the column "scoer".*after the transform.*"score"'):
        next(
            iter(
                BatchDataset(server.address, batch_size=2, on_error="skip", **spec | {"where": "scoer == 1"})
            )
        )
