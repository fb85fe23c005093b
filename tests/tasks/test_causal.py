import pytest

from batchwell import BatchDataset, DataError, SpecError
from tests.support.data import BERT, GPT2, T5, reference, write_jsonl
from tests.support.tokenizers import ROBERTA


def dataset_of(server, folder, records, **spec):
    spec = {"tokenizer": GPT2, "task": "causal", "max_length": 64, "batch_size": 1, "shuffle": False} | spec
    return BatchDataset(server.address, data=write_jsonl(folder / "data.jsonl", records), **spec)


@pytest.mark.parametrize("name", [GPT2, ROBERTA, T5])
def test_a_text_has_the_tokenizers_special_tokens_and_ends_in_exactly_one_eos(server, folder, name):
    tokenizer = reference(name)
    texts = ["Hello there", f"Hello there{tokenizer.eos_token}", f"Hello there{tokenizer.eos_token * 2}"]
    expected = tokenizer("Hello there").input_ids + [tokenizer.eos_token_id] * (name == GPT2)
    dataset = dataset_of(server, folder, [{"text": text} for text in texts], tokenizer=name)
    assert [batch["input_ids"].tolist() for batch in dataset] == [[expected]] * 3


def test_an_empty_text_is_dropped_and_counted(server, folder):
    dataset = dataset_of(server, folder, [{"text": ""}, {"text": "Hello"}])
    assert [batch["input_ids"].tolist() for batch in dataset] == [[[15496, 50256]]]
    assert dataset.stats()["dropped"] == {"no_label": 1}


def test_a_tokenizer_with_no_eos_is_refused(server, folder):
    with pytest.raises(SpecError, match="eos token"):
        list(dataset_of(server, folder, [{"text": "Hello"}], tokenizer=BERT))


def test_ids_beyond_two_bytes_arrive_whole(server, folder):
    added = [f"<extra{index}>" for index in range(16_000)]
    [batch] = dataset_of(server, folder, [{"text": "Hello<extra15999>"}], added_tokens=added)
    assert batch["input_ids"].tolist() == batch["labels"].tolist() == [[15496, 66256, 50256]]


@pytest.mark.parametrize("column", ["loss_mask", "completion_mask", "assistant_masks"])
def test_a_saved_loss_mask_takes_labels_away(server, folder, column):
    record = {"input_ids": [5, 6, 7, 0], "attention_mask": [1, 1, 1, 0], column: [0, 0, 1, 0]}
    [batch] = dataset_of(server, folder, [record])
    assert (batch["input_ids"].tolist(), batch["labels"].tolist()) == ([[5, 6, 7]], [[-100, -100, 7]])


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"input_ids": [1, 50257]}, "input_ids hold 50257, but the ids of .* go from 0 to 50256"),
        ({"input_ids": [1, 2], "labels": [1, -1]}, "labels hold -1"),
        ({"input_ids": [1, 2], "labels": [2]}, "2 input_ids but 1 labels"),
        ({"input_ids": [1, 2], "labels": [1, 2], "loss_mask": [1]}, "2 input_ids but 1 loss mask"),
    ],
)
def test_wrong_ids_are_named_or_skipped(server, folder, record, message):
    records = [{"input_ids": [5, 6], "labels": [-100, 6]}, record]
    with pytest.raises(DataError, match=f"data.jsonl, line 2: .*{message}"):
        list(dataset_of(server, folder, records))
    dataset = dataset_of(server, folder, records, on_error="skip")
    assert [batch["labels"].tolist() for batch in dataset] == [[[-100, 6]]]
    assert dataset.stats()["skipped"] == {"bad_ids": 1}
