"""`shift_labels`, `align_examples` and `flatten`, against the records and against a model."""

import random
from itertools import accumulate

import pytest
import torch
from transformers import DataCollatorWithFlattening

from batchwell import BatchDataset, SpecError, check_isolation
from batchwell._connect.connection import Connection
from batchwell._describe.spec import to_spec
from batchwell.v1.service_pb2 import SurveyRequest
from tests.support.cli import output
from tests.support.data import BERT, GPT2, read_jsonl, write_jsonl
from tests.support.jobs import ranks, sentences, steps
from tests.support.tasks import tiny_llama

PAD, WIDTH = 7, 24


@pytest.fixture
def spec(folder):
    """The first id is the record's own, and the pad id occurs as a real token."""
    rng, records = random.Random(0), []
    for first in range(100, 141):
        ids = [first, *rng.choices(range(5, 10), k=rng.randint(1, 15))]
        labels = [rng.choice([token, token, -100, 11]) for token in ids[:-1]]
        records.append({"input_ids": ids, "labels": [*labels, ids[-1]]})
    data = write_jsonl(folder / "ids.jsonl", records)
    shape = {"max_length": WIDTH, "batch_size": 3}
    return {"data": data, "tokenizer": GPT2, "task": "causal", "pad_token_id": PAD, **shape}


@pytest.mark.parametrize(
    "more",
    [
        {},
        {"padding_side": "left"},
        {"layout": "pack"},
        {"layout": "concat", "isolate": False},
        {"layout": "pack", "align_examples": 4, "flatten": True},
    ],
    ids=str,
)
def test_shift_labels_are_the_labels_one_to_the_left_and_nothing_else_changes(more, server, spec):
    plain = BatchDataset(server.address, **spec, **more)
    for batch, before in zip(
        BatchDataset(server.address, **spec, **more, shift_labels=True), plain, strict=True
    ):
        shifted = batch.pop("shift_labels")
        assert shifted.dtype == torch.int64
        assert shifted.tolist() == [[*row[1:], -100] for row in before["labels"].tolist()]
        assert (shifted != -100).sum() == batch.info.loss_tokens
        torch.testing.assert_close(dict(batch), dict(before))


@pytest.mark.parametrize(
    "more",
    [
        {"layout": "pack", "align_examples": 4},
        {"flatten": True},
        {"layout": "bucket", "flatten": True, "pad_to_multiple_of": 8},
        {"layout": "pack", "flatten": True},
        {"flatten": True, "align_examples": 4, "pad_to_multiple_of": 6},
    ],
    ids=str,
)
def test_each_example_lies_in_a_segment_of_its_own(more, server, spec):
    records, seen, slots = read_jsonl(spec["data"]), [], 0
    alignment, multiple = more.get("align_examples", 1), more.get("pad_to_multiple_of", 1)
    for batch in (batch for step in steps(server.address, 2, **spec, **more) for batch in step):
        rows, width = batch["input_ids"].shape
        slots += rows * width
        assert (rows == 1 and width % multiple == 0) if "flatten" in more else width == WIDTH
        assert len(batch.info.filler) == rows and "attention_mask" not in batch
        ids, labels = torch.full((rows, width), PAD), torch.full((rows, width), -100)
        borders = batch["cu_seq_lens_q"].tolist()
        assert borders[-1] == rows * width and all(border % alignment == 0 for border in borders)
        for (row, start, end), origin in zip(batch.info.spans, batch.info.origins, strict=True):
            record, stop = records[origin.record], end + -end % alignment
            ids[row, start:end] = torch.tensor(record["input_ids"])
            labels[row, start + 1 : end] = torch.tensor(record["labels"][1:])
            assert batch["position_ids"][row, start:stop].tolist() == list(range(stop - start))
            assert borders[borders.index(row * width + start) + 1] == row * width + stop
            seen.append(origin.record)
        assert torch.equal(batch["input_ids"], ids) and torch.equal(batch["labels"], labels)
    assert sorted(seen) == list(records)

    request = SurveyRequest(spec=to_spec(spec | more | {"order": "streaming"}), world_size=2)
    *_, totals = Connection(server.address).survey(request)
    assert totals.layouts[more.get("layout", "pad")].slots == slots


def test_a_flat_row_has_no_padding_and_the_examples_of_the_usual_batch(server, spec):
    flat, usual = (
        BatchDataset(server.address, **spec, layout="pack", flatten=flag) for flag in (True, False)
    )
    for one, other in zip(flat, usual, strict=True):
        assert one.info.origins == other.info.origins
        assert one["input_ids"].shape == (1, one.info.tokens)
        assert one.info.state == other.info.state, "A run may go on with or without it."


def test_a_flat_row_is_that_of_transformers_own_collator(server, spec):
    records = read_jsonl(spec["data"])
    collate = DataCollatorWithFlattening(return_flash_attn_kwargs=True, return_seq_idx=True)
    for batch in BatchDataset(server.address, **spec, layout="pack", flatten=True):
        expected = collate([records[origin.record] for origin in batch.info.origins])
        torch.testing.assert_close(dict(batch), {**expected, "use_cache": False}, rtol=0, atol=0)


def test_a_rank_with_no_example_gets_a_flat_row_of_filler(server, spec):
    *_, last = steps(server.address, 4, **spec | {"batch_size": 5}, flatten=True)
    assert [batch.info.filler.tolist() for batch in last] == [[False], [True], [True], [True]]
    assert all((batch["labels"] == -100).all() for batch in last[1:])


def test_without_isolation_each_row_stays_a_segment_of_the_flat_one(server, spec):
    spec |= {"layout": "concat", "isolate": False}
    flat, usual = (next(iter(BatchDataset(server.address, **spec, flatten=flag))) for flag in (True, False))
    assert flat["cu_seq_lens_q"].tolist() == [0, 24, 48, 72]
    for key in ("input_ids", "labels", "position_ids"):
        assert torch.equal(flat[key], usual[key].view(1, -1))


def test_aligned_concat_loses_no_token_and_starts_each_piece_at_a_multiple(server, folder, spec):
    records = [{"input_ids": list(range(100 * n, 100 * n + n))} for n in range(2, 40)]
    spec |= {"data": write_jsonl(folder / "long.jsonl", records), "shuffle": False}
    tokens = []
    for batch in BatchDataset(server.address, **spec, layout="concat", align_examples=4):
        assert all(start % 4 == 0 for _, start, _ in batch.info.spans)
        tokens += [
            token for row, start, end in batch.info.spans for token in batch["input_ids"][row, start:end]
        ]
    assert tokens == [token for record in records for token in record["input_ids"]]


@pytest.mark.parametrize("more", [{"flatten": True}, {"layout": "pack", "align_examples": 8}], ids=str)
def test_a_model_gives_the_loss_of_padded_rows(more, server, spec):
    model, spec = tiny_llama(150), spec | {"batch_size": 41}
    [padded], [shaped] = (
        BatchDataset(server.address, **spec, **one) for one in ({}, more | {"shift_labels": True})
    )
    with torch.no_grad():
        assert model(**shaped).loss.item() == pytest.approx(model(**padded).loss.item(), rel=1e-5)
    check_isolation(model, shaped)


def test_an_encoders_examples_can_be_flat_too(server, folder):
    data = write_jsonl(folder / "text.jsonl", [{"text": text} for text in sentences(4)])
    spec = {"data": data, "tokenizer": BERT, "task": "mlm", "max_length": 64, "batch_size": 4}
    [flat], [padded] = (BatchDataset(server.address, **spec, flatten=flag) for flag in (True, False))
    real = padded["attention_mask"].bool()
    assert flat["cu_seq_lens_q"].tolist() == [0, *accumulate(real.sum(1).tolist())]
    assert all(torch.equal(flat[key][0], padded[key][real]) for key in ("input_ids", "labels"))


@pytest.mark.parametrize(
    ("more", "remedy"),
    [
        ({"shift_labels": True, "task": "prefix_lm"}, "for causal models"),
        ({"keys": "megatron", "task": {"sft": {"generate": True}}}, "without generate"),
        ({"flatten": True, "task": "preference"}, "can't use flatten"),
        ({"flatten": True, "padding_side": "left"}, "Leave out padding_side"),
        ({"align_examples": 4}, "Pass pad_to_multiple_of"),
        ({"align_examples": 0}, "from 1 to 24"),
        ({"align_examples": 5, "layout": "pack"}, "Pass max_length=20"),
        ({"align_examples": 4, "layout": "pack", "isolate": False}, "attend to the padding"),
        ({"keys": "megatron", "shift_labels": True}, "shifted already"),
        ({"keys": "megatron", "dense_mask": "float32"}, 'dense_mask="bool"'),
        ({"dense_mask": "bool"}, "additive"),
        ({"keys": "megatorn"}, "megatron"),
    ],
)
def test_an_impossible_combination_is_refused(more, remedy, server, spec):
    with pytest.raises(SpecError, match=remedy):
        next(iter(ranks(server.address, 1, **spec | more)[0]))


@pytest.mark.parametrize(
    "flags", [["--align-examples", 8, "--flatten"], ["--keys", "megatron", "--layout", "pack"]], ids=str
)
def test_the_preview_shows_each_example_whole(flags, server, folder):
    data = write_jsonl(folder / "text.jsonl", [{"text": "One two three"}, {"text": "Four five"}])
    spec = {"data": data, "tokenizer": GPT2, "task": "causal", "max_length": 16}
    shown = output("preview", "--no-shuffle", *flags, server=server.address, **spec)
    assert "text.jsonl @0" in shown and "text.jsonl @26" in shown
    assert "two three" in shown and " five" in shown
