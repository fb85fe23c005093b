"""The main job on the public corpora, against `transformers` itself."""

import pytest

from batchwell import BatchDataset
from tests.support.data import SMOL, read_jsonl, reference, shared


def test_causal_ids_are_the_tokenizers_with_one_eos(server):
    data = shared("data/bench/text.jsonl")
    records, eos = read_jsonl(data), reference(SMOL).eos_token_id
    encoded = reference(SMOL)([record["text"] for record in records.values()], verbose=False).input_ids
    expected = dict(zip(records, encoded, strict=True))
    spec = {"tokenizer": SMOL, "task": "causal", "max_length": 1 << 17, "layout": "bucket"}
    for batch in BatchDataset(server.address, data=data, batch_size=8, **spec):
        rows = zip(batch["input_ids"], batch["labels"], batch["attention_mask"] == 1, strict=True)
        for origin, (ids, labels, real) in zip(batch.info.origins, rows, strict=True):
            assert ids[real].tolist() == labels[real].tolist() == [*expected.pop(origin.record), eos]
            assert (labels[~real] == -100).all()
    assert not expected


@pytest.mark.parametrize(("layout", "most"), [("bucket", 0.01), ("pack", 0.015)])
def test_little_of_the_chats_batches_is_padding(server, layout, most):
    spec = {"tokenizer": SMOL, "task": "sft", "max_length": 2048, "batch_size": 8, "layout": layout}
    batches = list(BatchDataset(server.address, data=shared("data/bench/chats.jsonl"), **spec))
    slots = sum(batch["input_ids"].numel() for batch in batches)
    assert 0 < 1 - sum(batch.info.tokens for batch in batches) / slots <= most
