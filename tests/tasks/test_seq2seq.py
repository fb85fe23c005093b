import pytest
import torch
from transformers import MBartTokenizer

from batchwell import BatchDataset, BatchwellError, SpecError
from tests.support.data import T5, read_jsonl, reference, shared, write_jsonl
from tests.support.encoders import losses_while_training, tiny_t5
from tests.support.tasks import dataset_of, pairs
from tests.support.tokenizers import ROBERTA

RECORDS = pairs(("the old man and the sea", "a book"), ("whale", "the white one of the sea"))


@pytest.fixture
def seq2seq(server, folder):
    def make(records=RECORDS, options=None, **keywords):
        return dataset_of(
            server, folder, records, **{"tokenizer": T5, "task": {"seq2seq": options or {}}} | keywords
        )

    return make


def words(rows):
    return [reference(T5).decode([token for token in row if token > 0]) for row in rows.tolist()]


@pytest.mark.parametrize("name", [T5, ROBERTA], ids=["t5", "bart"])
def test_real_pairs_equal_what_the_tokenizer_gives(name, seq2seq):
    records = list(read_jsonl(shared("data/as-published/gsm8k_test.jsonl")).values())[:300]
    (batch,) = seq2seq(records, {"prefix": "solve: "}, tokenizer=name, max_length=512)
    theirs, padded = reference(name), {"padding": True, "return_tensors": "pt"}
    inputs = theirs([f"solve: {record['question']}" for record in records], **padded)
    targets = theirs(text_target=[record["answer"] for record in records], **padded)
    assert set(batch) == {"input_ids", "attention_mask", "labels"}
    assert torch.equal(batch["input_ids"], inputs["input_ids"])
    assert torch.equal(batch["attention_mask"], inputs["attention_mask"])
    assert torch.equal(
        batch["labels"], targets["input_ids"].masked_fill(targets["attention_mask"] == 0, -100)
    )
    assert batch.info.loss_tokens == targets["attention_mask"].sum()


@pytest.mark.parametrize(
    ("overlong", "kept"), [("truncate", "the old man and"), ("truncate_left", "man and the sea")]
)
def test_a_cut_input_keeps_its_eos_and_a_cut_response_gets_none(overlong, kept, seq2seq):
    dataset = seq2seq(max_length=5, overlong=overlong)
    (batch,) = dataset
    assert words(batch["input_ids"]) == [f"{kept}</s>", "whale</s>"]
    assert words(batch["labels"]) == ["a book</s>", "the white one of the"]
    assert dataset.stats()["cut"] == {"examples": 2, "tokens": 4}


def test_drop_leaves_out_a_pair_with_either_side_too_long(seq2seq):
    dataset = seq2seq([*RECORDS, *pairs(("the sea", "the old white whale"))], max_length=5, overlong="drop")
    assert [words(batch["labels"]) for batch in dataset] == [["the old white whale</s>"]]
    assert dataset.stats()["dropped"] == {"overlong": 2}


def test_a_filler_row_has_no_label(server, folder):
    spec = {"data": write_jsonl(folder / "one.jsonl", RECORDS[:1]), "tokenizer": T5, "task": "seq2seq"}
    ranks = [
        BatchDataset(server.address, rank=rank, world_size=2, max_length=16, batch_size=1, **spec)
        for rank in (0, 1)
    ]
    (filler,) = [batch for rank in ranks for batch in rank if batch.info.filler.all()]
    assert filler["labels"].tolist() == [[-100]]


def test_a_model_learns_the_batches_and_generates_from_prompts_as_it_does_one_by_one(seq2seq):
    model = tiny_t5()
    losses = losses_while_training(model, seq2seq())
    assert losses[-1] < losses[0] / 2

    (batch,) = seq2seq(options={"generate": True})
    assert set(batch) == {"input_ids", "attention_mask"}
    assert list(batch.info.references) == [record["response"] for record in RECORDS]
    alone = [reference(T5)(record["prompt"], return_tensors="pt") for record in RECORDS]
    expected = [words(model.generate(**inputs, max_new_tokens=8))[0] for inputs in alone]
    assert words(model.generate(**batch, max_new_tokens=8)) == expected
    assert len(set(expected)) == 2


def test_prompts_for_evaluation_need_no_response(seq2seq):
    (batch,) = seq2seq([{"prompt": "whale"}], {"generate": True, "prefix": "the "})
    assert words(batch["input_ids"]) == ["the whale</s>"]
    with pytest.raises(BatchwellError, match="response"):
        list(seq2seq([{"prompt": "whale"}]))


def test_a_tokenizer_with_its_own_way_for_targets_is_refused(seq2seq, folder):
    pieces = [(piece, -1.0) for piece in ("<s>", "<pad>", "</s>", "<unk>", "▁", *"abc")]
    MBartTokenizer(vocab=pieces, src_lang="en_XX", tgt_lang="ro_RO").save_pretrained(folder / "mbart")
    with pytest.raises(SpecError, match="encodes targets in a way of its own"):
        list(seq2seq(tokenizer=folder / "mbart"))


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"layout": "pack"}, "encoder-decoder"),
        ({"layout": "concat"}, "encoder-decoder"),
        ({"padding_side": "left"}, "can't honour padding_side"),
        ({"dense_mask": "float32"}, "can't honour dense_mask"),
        ({"overlong": "split"}, "Choose from: truncate, truncate_left, drop"),
        ({"overlong": "truncate_left", "options": {"prefix": "solve: "}}, "Choose from: truncate, drop"),
    ],
)
def test_a_bad_spec_is_refused_with_the_reason(keywords, message, seq2seq):
    with pytest.raises(SpecError, match=message):
        list(seq2seq(**keywords))
