"""Kept columns and spans lead from a batch back to its records."""

import pickle

import pytest

from batchwell import BatchDataset
from tests.support.data import GPT2, SMOL
from tests.support.jobs import LAYOUTS, numbered_records, steps
from tests.support.sources import save
from tests.support.tasks import batch_of

SPEC = {"tokenizer": GPT2, "task": "causal", "max_length": 32, "batch_size": 3}


@pytest.mark.parametrize(
    ("layout", "keywords"), [*((layout, {}) for layout in LAYOUTS), ("pad", {"padding_side": "left"})]
)
def test_each_span_holds_the_tokens_of_the_record_whose_columns_it_has(server, folder, layout, keywords):
    records = [
        one | {"ID": at, "meta": {"tags": [at, 7], "url": "u"}} for at, one in enumerate(numbered_records(41))
    ]
    data = save(folder / "a.parquet", records)
    found = {}
    for step in steps(
        server.address, 2, data=data, keep=["id", "meta.tags"], layout=layout, **SPEC, **keywords
    ):
        for batch in step:
            info = pickle.loads(pickle.dumps(batch.info))
            assert info.columns["id"] == [origin.record for origin in batch.info.origins]
            assert info.columns["meta.tags"] == [[at, 7] for at in info.columns["id"]]
            for at, (row, start, end) in zip(info.columns["id"], info.spans, strict=True):
                found.setdefault(at, []).extend(batch["input_ids"][row, start:end].tolist())
    assert {at: sorted(ids) for at, ids in found.items()} == {one["ID"]: one["input_ids"] for one in records}


def test_a_pair_spans_its_chosen_answer_behind_the_padding(server, folder):
    pair = {"prompt": "Hi", "chosen": " you", "rejected": " there, how are you"}
    batch = batch_of(server, folder, [pair], tokenizer=SMOL, task="preference", padding_side="left")
    assert batch.info.spans == [(0, 4, 7)]
    assert batch["attention_mask"][0].tolist() == [0, 0, 0, 0, 1, 1, 1]


def test_a_source_without_a_kept_column_gives_none_and_kept_columns_are_used(server, folder):
    mixture = {
        "a": {"data": save(folder / "a.jsonl", [{"text": "a", "id": 2**60, "url": "u"}]), "keep": "id"},
        "b": {"data": save(folder / "b.jsonl", [{"text": "b"}])},
    }
    mixture = {name: source | {"weight": 1} for name, source in mixture.items()}
    dataset = BatchDataset(server.address, mixture=mixture, repeat=True, **SPEC)
    info = next(iter(dataset)).info
    assert info.columns == {"id": [2**60 if origin.source == "a" else None for origin in info.origins]}
    assert list(dataset.stats()["unused"]) == ["url"]
