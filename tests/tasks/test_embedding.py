"""tests/trainers/test_post_training.py compares the tensors with those of sentence-transformers."""

import random
from collections import Counter
from itertools import islice

import numpy as np
import pytest

from batchwell import DataError, SpecError
from batchwell_server.windows.repeats import arrange_apart
from tests.support.cli import output
from tests.support.data import BERT, reference, write_jsonl
from tests.support.jobs import content, ranks
from tests.support.tasks import dataset_of

SPEC = {"tokenizer": BERT, "task": "embedding", "max_length": 16}


def texts_of(batch):
    """By column, the text of each row."""
    decode = reference(BERT).batch_decode
    keys = (key for key in batch if key.endswith("_input_ids"))
    return {key.removesuffix("_input_ids"): decode(batch[key], skip_special_tokens=True) for key in keys}


def triplets(count, documents, seed=0):
    """Each of the documents is the positive or the negative of several records."""
    draw = random.Random(seed).sample
    pairs = (draw(range(documents), 2) for _ in range(count))
    return [
        {"anchor": f"ask {at}", "positive": f"doc {a}", "negative": f"doc {b}"}
        for at, (a, b) in enumerate(pairs)
    ]


def assert_distinct(step):
    texts = [
        text for batch in step if batch.info.origins for column in texts_of(batch).values() for text in column
    ]
    assert max(Counter(texts).values()) == 1


@pytest.mark.parametrize(
    ("record", "options", "expected"),
    [
        ({"question": "q", "answer": "p"}, {}, {"anchor": "q", "positive": "p"}),
        (
            {"query": "q", "pos": ["p", "x"], "neg": ["m", "n"]},
            {"negatives": 1},
            {"anchor": "q", "positive": "p", "negative": "m"},
        ),
        (
            {"anchor": "q", "positive": "p", "negative_10": "n", "negative_2": "m"},
            {"anchor_prefix": "ask ", "document_prefix": "doc "},
            {"anchor": "ask q", "positive": "doc p", "negative_1": "doc m", "negative_2": "doc n"},
        ),
    ],
)
def test_the_usual_columns_become_anchor_positive_and_negatives(server, folder, record, options, expected):
    dataset = dataset_of(server, folder, [record], **SPEC | {"task": {"embedding": options}})
    assert [list(texts_of(batch).items()) for batch in dataset] == [
        [(key, [one]) for key, one in expected.items()]
    ]
    assert dataset.stats()["unused"] == ({"neg": 1, "pos": 1} if "pos" in record else {})


def test_no_text_repeats_in_a_step_and_nothing_is_lost_where_there_is_room(server, folder):
    spec = SPEC | {"data": write_jsonl(folder / "data.jsonl", triplets(300, documents=100))}
    by_shape = []
    for world_size in (1, 4):
        datasets = ranks(server.address, world_size, batch_size=16 // world_size, **spec)
        steps = list(zip(*datasets, strict=True))
        for step in steps:
            assert_distinct(step)
        by_shape.append(
            [sorted(one.record for batch in step for one in batch.info.origins) for step in steps]
        )
        assert datasets[0].stats()["delivered"] == 300
    assert by_shape[0] == by_shape[1]


def test_what_cannot_be_kept_apart_is_left_out_and_counted_alike_everywhere(server, folder):
    """There are too few documents for a step, and steps run on from one small window into the next."""
    spec = SPEC | {
        "data": write_jsonl(folder / "data.jsonl", triplets(120, documents=12)),
        "shuffle_window": 1024,
    }
    datasets = ranks(server.address, 2, batch_size=4, **spec)
    steps = list(zip(*datasets, strict=True))
    for step in steps:
        assert_distinct(step)
        assert step[0].info.loss_tokens == sum(len(batch.info.origins) for batch in step)
    stats = datasets[1].stats()
    lost = stats["dropped"]["repeated_text"]
    assert 0 < lost == 120 - sum(len(batch.info.origins) for step in steps for batch in step)
    assert stats["read"] == 120 and datasets[0].count() == len(steps)
    report = output("stats", "--json", server=server.address, batch_size=4, world_size=2, **spec)
    assert f'"repeated_text": {lost}' in report
    resumed = ranks(server.address, 2, steps[4][0].info.state, batch_size=4, **spec)[1]
    assert list(map(content, resumed)) == [content(step[1]) for step in steps[5:]]


@pytest.mark.parametrize(
    ("documents", "step_rows", "most_lost"), [(2000, 256, 0), (77, 32, 0.01), (77, 64, 0.05)]
)
def test_rows_are_arranged_apart_even_where_few_documents_serve_all(documents, step_rows, most_lost):
    count, lead = 6000, 5
    positives = np.random.default_rng(0).integers(1, documents + 1, count)
    order = arrange_apart(np.stack([np.arange(count) + 10**6, positives], axis=1), lead, step_rows)
    assert sorted(order) == list(range(count))
    steps = np.split(positives[order], range(lead, count, step_rows))
    assert sum(len(step) - len(set(step)) for step in steps) <= most_lost * count


def test_a_step_of_a_mixture_is_from_one_source_and_has_its_columns(server, folder):
    pairs = [{"sentence1": f"one {at}", "sentence2": f"two {at}", "score": at / 4} for at in range(9)]
    mixture = {
        "pairs": {"data": write_jsonl(folder / "pairs.jsonl", pairs), "weight": 1},
        "triplets": {
            "data": write_jsonl(folder / "triplets.jsonl", triplets(30, documents=999)),
            "weight": 3,
        },
    }
    datasets = ranks(server.address, 2, mixture=mixture, repeat=True, batch_size=2, **SPEC)
    sources = Counter()
    for step in islice(zip(*datasets, strict=True), 40):
        assert_distinct(step)
        [source] = {origin.source for batch in step for origin in batch.info.origins}
        sources[source] += 1
        for batch in (batch for batch in step if batch.info.origins):
            assert ("negative" in texts_of(batch), "label" in batch) == (source != "pairs", source == "pairs")
            if source == "pairs":
                assert batch["label"].tolist() == [int(text[4:]) / 4 for text in texts_of(batch)["anchor"]]
    assert sources == {"pairs": 10, "triplets": 30}


def test_a_mixture_by_epochs_leaves_out_each_sources_last_rows(server, folder):
    """Together they would fill a step. The third source fills none."""
    sizes = {"a": (23, 1), "b": (9, 3), "c": (3, 1)}
    mixture = {
        name: {"data": write_jsonl(folder / f"{name}.jsonl", rows), "epochs": epochs}
        for name, (count, epochs) in sizes.items()
        for rows in [[{"anchor": f"{name} {at}", "positive": f"{at} {name}"} for at in range(count)]]
    }
    spec = SPEC | {"mixture": mixture, "last_step": "drop", "shuffle": False}
    datasets = ranks(server.address, 2, batch_size=2, **spec)
    steps = list(zip(*datasets, strict=True))
    sources = ["".join(one.source for batch in step for one in batch.info.origins) for step in steps]
    assert Counter(sources) == {"aaaa": 5, "bbbb": 6}
    assert datasets[0].count() == 11 and datasets[0].stats()["dropped"] == {"last_step": 9}
    for done in (7, 11):
        [resumed] = ranks(server.address, 1, steps[done - 1][0].info.state, batch_size=4, **spec)
        assert [batch.info.origins[0].source * 4 for batch in resumed] == sources[done:]
    datasets[1].seek(9)
    assert list(map(content, datasets[1])) == [content(step[1]) for step in steps[9:]]
    [endless] = ranks(server.address, 1, batch_size=4, **spec | {"repeat": True, "last_step": "fill"})
    assert all(len({one.source for one in batch.info.origins}) == 1 for batch in islice(endless, 30))


@pytest.mark.parametrize(
    ("change", "reason", "message"),
    [
        ({"negative": None}, "missing_negative", "it has 0 of the 1 negatives"),
        ({"negative": " "}, "missing_negative", "it has 0 of the 1 negatives"),
        ({"positive": []}, "missing_text", "its positive is empty"),
        ({"score": "high"}, "wrong_shape", 'its score "high" is not one number'),
    ],
)
def test_a_bad_record_is_named_or_counted(server, folder, change, reason, message):
    records = triplets(3, documents=999)
    records[0] |= change
    with pytest.raises(DataError, match=f"line 1: {message}"):
        list(dataset_of(server, folder, records, **SPEC))
    dataset = dataset_of(server, folder, records, on_error="skip", **SPEC)
    assert len(next(iter(dataset))["anchor_input_ids"]) == 2 and dataset.stats()["skipped"] == {reason: 1}


def test_a_source_that_the_option_negatives_leaves_out_is_refused(server, folder):
    task = {"embedding": {"negatives": {"other": 1}}}
    with pytest.raises(SpecError, match='no number for the source "data"'):
        list(dataset_of(server, folder, triplets(1, documents=2), **SPEC | {"task": task}))
