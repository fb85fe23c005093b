"""The post-training tasks with filters, kept columns, stages, epochs, seeks and a changed max_length."""

from collections import Counter
from itertools import islice

import pytest
import torch

from batchwell import BatchDataset, SpecError
from tests.support.data import BERT, SMOL, write_jsonl
from tests.support.jobs import content, sentences

COUNT = 40
TEXTS = sentences(2 * COUNT, longest=8)


def chat(*texts):
    return [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]


# The task, its tokenizer, the examples per record, and the record for a number and two texts.
CASES = {
    "each": ({"sft": {"train_on": "each"}}, SMOL, 2, lambda _, a, b: {"messages": chat(a, b, b, a)}),
    "kto": ("kto", SMOL, 2, lambda _, a, b: {"prompt": a, "chosen": a, "rejected": b}),
    "classes": ("classification", BERT, 1, lambda at, a, _: {"text": a, "label": "abcd"[at % 4]}),
    "tags": ("token_classification", BERT, 1, lambda _, a, b: {"words": a, "tags": a.upper()}),
    "embedding": ("embedding", BERT, 1, lambda _, a, b: {"anchor": a, "positive": b}),
}


@pytest.fixture
def dataset_of(server, folder, case):
    """With `sources`, a mixture of the ids from 0 and those from 100. A quarter of each is filtered out."""
    task, tokenizer, _, record = CASES[case]

    def source(first):
        records = [record(at, TEXTS[at], TEXTS[COUNT + at]) | {"id": first + at} for at in range(COUNT)]
        data = write_jsonl(folder / f"{first}.jsonl", records)
        return {"data": data, "where": "id % 4 != 3", "keep": ["id"]}

    a, b = source(0), source(100)

    def dataset_of(*sources, **keywords):
        data = {"mixture": {"a": a | sources[0], "b": b | sources[1]}} if sources else a
        spec = {"task": task, "tokenizer": tokenizer, "max_length": 128, "batch_size": 4}
        return BatchDataset(server.address, **data, **spec | keywords)

    return dataset_of


def ids_in(batches):
    return [number for batch in batches for number in batch.info.columns["id"]]


def each_kept_id(case):
    return Counter({at: CASES[case][2] for at in range(COUNT) if at % 4 != 3})


@pytest.mark.parametrize("case", CASES)
def test_what_a_filter_keeps_arrives_once_across_a_change_of_max_length(dataset_of, case):
    first = dataset_of()
    batches = list(islice(first, 3))
    rest = dataset_of(max_length=100)
    rest.load_state_dict(batches[-1].info.state, allow=["max_length"])
    assert Counter(ids_in([*batches, *rest])) == each_kept_id(case)
    if case == "classes":
        assert first.label_names == ["a", "b", "c"]


@pytest.mark.parametrize("case", CASES)
def test_a_seek_through_stages_gives_the_streams_own_batches(dataset_of, case):
    keywords = {"repeat": True, "stages": [{"after_tokens": 900, "weights": {"a": 0, "b": 1}}]}
    unbroken, seeking = (dataset_of({"weight": 1}, {"weight": 0}, **keywords) for _ in range(2))
    batches = list(islice(unbroken, 45))
    assert max(ids_in(batches[:1])) < 100 <= min(ids_in(batches[-5:]))
    seeking.seek(40)
    assert list(map(content, islice(seeking, 5))) == list(map(content, batches[40:]))


@pytest.mark.parametrize("case", CASES)
def test_epochs_give_whole_records(dataset_of, case):
    dataset = dataset_of({"epochs": 2}, {"epochs": 0.5})
    if case == "embedding":
        with pytest.raises(SpecError, match='Pass last_step="drop"'):
            next(iter(dataset))
        return
    counts, once = Counter(ids_in(dataset)), each_kept_id(case)
    assert {at: count for at, count in counts.items() if at < 100} == once + once
    assert [count for at, count in counts.items() if at >= 100] == [CASES[case][2]] * 15


@pytest.mark.parametrize("case", CASES)
def test_loss_weights_are_on_the_labels_or_refused(dataset_of, case):
    dataset = dataset_of(loss_weight="id + 1")
    if case not in ("each", "tags"):
        with pytest.raises(SpecError, match="can't use loss_weight"):
            next(iter(dataset))
        return
    for batch in dataset:
        expected = (batch["labels"] != -100) * (torch.tensor(ids_in([batch]))[:, None] + 1.0)
        assert torch.equal(batch.info.loss_weights, expected)
        assert batch.info.loss_weight_sum == expected.sum()
