"""Every tensor of a decoder's batch, against a slow and obvious collator, and against real models."""

import random

import pytest
import torch
from transformers import AutoModelForCausalLM, GPT2Config, LlamaConfig

from batchwell import BatchDataset
from tests.support.data import GPT2, write_jsonl

PAD, WIDTH = 7, 24
SPEC = {"tokenizer": GPT2, "task": "causal", "pad_token_id": PAD, "max_length": WIDTH, "batch_size": 3}


def labelled_records(style):
    """The first id is the record's own, and the pad id occurs as a real token."""
    rng, records = random.Random(0), {}
    for first in range(100, 160):
        ids = [first, *rng.choices(range(5, 10), k=rng.randint(1, 15))]
        other = {"all": [None], "some": [None, -100], "foreign": [None, -100, 50000]}[style]
        labels = [rng.choice(other) or token for token in ids]
        records[first] = {"input_ids": ids, "labels": [*labels[:-1], ids[-1]]}
    return records


def examples_of(row, records):
    return [records[token] for token in row if token >= 100]


def seen(mask):
    assert set(mask.unique().tolist()) <= {0, torch.finfo(mask.dtype).min}
    return (mask == 0).tolist()


def causal_blocks(segments):
    """A segment of None is padding, which sees only itself."""
    size = range(len(segments))
    return [[[k == q or (k < q and segments[k] == segments[q] is not None) for k in size] for q in size]]


@pytest.mark.parametrize("style", ["all", "some", "foreign"])
@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize(
    "more", [{}, {"pad_to_multiple_of": 8, "position_offset": 2}, {"dense_mask": "float16"}]
)
def test_padded_rows(server, folder, style, side, more):
    records = labelled_records(style)
    data = write_jsonl(folder / "ids.jsonl", records.values())
    multiple, offset = more.get("pad_to_multiple_of", 1), more.get("position_offset", 0)
    for batch in BatchDataset(server.address, data=data, padding_side=side, **SPEC | more):
        has_positions = side == "left" or "position_offset" in more
        assert set(batch) == {"input_ids", "attention_mask", "labels", *["position_ids"] * has_positions}
        examples = [examples_of(row, records)[0] for row in batch["input_ids"].tolist()]
        width = -(-max(len(example["input_ids"]) for example in examples) // multiple) * multiple

        def padded(values, fill, width=width):
            pads = [fill] * (width - len(values))
            return [*pads, *values] if side == "left" else [*values, *pads]

        for row, example in enumerate(examples):
            ids, labels = example["input_ids"], example["labels"]
            assert batch["input_ids"][row].tolist() == padded(ids, PAD)
            assert batch["labels"][row].tolist() == padded(
                [-100, *labels[1:]] if side == "left" else labels, -100
            )
            if "dense_mask" in more:
                assert batch["attention_mask"].dtype == torch.float16
                assert seen(batch["attention_mask"][row]) == causal_blocks(padded([0] * len(ids), None))
            else:
                assert batch["attention_mask"][row].tolist() == padded([1] * len(ids), 0)
            if has_positions:
                real = torch.tensor(padded([True] * len(ids), False))
                assert batch["position_ids"][row][real].tolist() == [offset + i for i in range(len(ids))]


@pytest.mark.parametrize("style", ["all", "some", "foreign"])
@pytest.mark.parametrize("isolate", [True, False])
@pytest.mark.parametrize("dense_mask", [None, "float32"])
def test_packed_rows(server, folder, style, isolate, dense_mask):
    records = labelled_records(style)
    data = write_jsonl(folder / "ids.jsonl", records.values())
    spec = SPEC | {"layout": "pack", "isolate": isolate, "dense_mask": dense_mask, "position_offset": 2}
    for batch in BatchDataset(server.address, data=data, **spec):
        lengths = []
        for row, row_ids in enumerate(batch["input_ids"].tolist()):
            segments = examples_of(row_ids, records)
            if not isolate:
                segments = [{key: [value for s in segments for value in s[key]] for key in segments[0]}]
            ids = [token for segment in segments for token in segment["input_ids"]]
            tail = WIDTH - len(ids)
            row_lengths = [len(segment["input_ids"]) for segment in segments] + [tail] * (tail > 0)
            lengths += row_lengths
            assert row_ids == ids + [PAD] * tail
            labels = [label for segment in segments for label in (-100, *segment["labels"][1:])]
            assert batch["labels"][row].tolist() == labels + [-100] * tail
            assert batch["position_ids"][row].tolist() == [2 + i for n in row_lengths for i in range(n)]
            if dense_mask:
                owners = [index for index, segment in enumerate(segments) for _ in segment["input_ids"]]
                assert seen(batch["attention_mask"][row]) == causal_blocks(owners + [None] * tail)

        assert batch.info.loss_tokens == (batch["labels"] != -100).sum()
        if dense_mask:
            assert set(batch) == {"input_ids", "labels", "position_ids", "attention_mask"}
            continue
        assert "attention_mask" not in batch
        assert batch["use_cache"] is False
        assert batch["max_length_q"] == batch["max_length_k"] == max(lengths)
        assert batch["seq_idx"].flatten().tolist() == [i for i, n in enumerate(lengths) for _ in range(n)]
        for key in ("cu_seq_lens_q", "cu_seq_lens_k"):
            assert batch[key].tolist() == [sum(lengths[:end]) for end in range(len(lengths) + 1)]
            assert batch[key].dtype == batch["seq_idx"].dtype == torch.int32


def test_concat_cuts_documents_at_the_ends_of_rows(server, folder):
    data = write_jsonl(
        folder / "ids.jsonl", [{"input_ids": [11, 12, 13]}, {"input_ids": list(range(21, 28))}]
    )
    spec = SPEC | {"layout": "concat", "max_length": 4, "shuffle": False}
    [batch] = BatchDataset(server.address, data=data, **spec)
    assert batch["input_ids"].tolist() == [[11, 12, 13, 21], [22, 23, 24, 25], [26, 27, PAD, PAD]]
    assert batch["labels"].tolist() == [[-100, 12, 13, -100], [-100, 23, 24, 25], [-100, 27, -100, -100]]
    assert batch["position_ids"].tolist() == [[0, 1, 2, 0], [0, 1, 2, 3], [0, 1, 0, 1]]


def test_concat_leaves_no_row_without_a_label(server, folder):
    spec = SPEC | {"layout": "concat", "max_length": 4}
    lone = write_jsonl(folder / "lone.jsonl", [{"input_ids": [1, 2, 3, 4, 5]}])
    [batch] = BatchDataset(server.address, data=lone, **spec)
    assert sorted(batch["labels"].tolist()) == [[-100, 2, 3, -100], [-100, 5, -100, -100]]

    prompt = write_jsonl(folder / "prompt.jsonl", [{"input_ids": [1] * 10, "labels": [-100] * 9 + [1]}])
    dataset = BatchDataset(server.address, data=prompt, **spec)
    assert [batch["labels"].tolist() for batch in dataset] == [[[-100, 1, -100, -100]]]
    assert (dataset.stats()["delivered"], dataset.stats()["cut"]) == (1, {"tokens": 8})


@pytest.mark.parametrize(
    ("overlong", "rows", "stats"),
    [
        ("truncate", [[1, 2, 3]], {"cut": {"examples": 2, "tokens": 5}, "dropped": {"no_label": 1}}),
        ("truncate_left", [[5, 6, 7], [12, 13, 14]], {"cut": {"examples": 2, "tokens": 5}, "dropped": {}}),
        ("split", [[1, 2, 3], [4, 5, 6]], {"cut": {"tokens": 1}, "dropped": {"no_label": 1}}),
        ("drop", [], {"cut": {}, "dropped": {"overlong": 2}}),
    ],
)
def test_overlong_examples_are_cut_after_their_labels_are_set(server, folder, overlong, rows, stats):
    records = [
        {"input_ids": [21, 22, 23], "labels": [21, 22, 23]},
        {"input_ids": [1, 2, 3, 4, 5, 6, 7], "labels": [1, 2, 3, 4, 5, 6, 7]},
        {"input_ids": [11, 12, 13, 14], "labels": [-100, -100, -100, 14]},
    ]
    spec = SPEC | {"max_length": 3, "overlong": overlong, "shuffle": False}
    dataset = BatchDataset(server.address, data=write_jsonl(folder / "ids.jsonl", records), **spec)
    assert [row for batch in dataset for row in batch["input_ids"].tolist()] == [[21, 22, 23], *rows]
    assert dataset.stats().items() >= (stats | {"read": 3}).items()


def token_losses(model, ids, labels, **more):
    logits = model(input_ids=ids, **more).logits
    return torch.nn.functional.cross_entropy(logits[:, :-1].transpose(1, 2), labels[:, 1:], reduction="none")


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("dense_mask", [None, "float32"])
@pytest.mark.parametrize(
    "config",
    [
        LlamaConfig(
            vocab_size=200, hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=4
        ),
        GPT2Config(vocab_size=200, n_embd=32, n_layer=2, n_head=4, bos_token_id=0, eos_token_id=0),
    ],
    ids=["llama", "gpt2"],
)
@torch.no_grad()
def test_a_packed_batch_has_the_losses_of_its_examples_alone(server, folder, config, attention, dense_mask):
    torch.manual_seed(0)
    config.initializer_range = 0.3  # Large weights, so that a leak would move the loss far.
    model = AutoModelForCausalLM.from_config(config, attn_implementation=attention).eval()
    records = labelled_records("some")
    spec = SPEC | {"data": write_jsonl(folder / "ids.jsonl", records.values()), "layout": "pack"}

    def largest_difference(isolate):
        batch = next(iter(BatchDataset(server.address, dense_mask=dense_mask, isolate=isolate, **spec)))
        ids, labels = batch.pop("input_ids"), batch.pop("labels")
        packed, differences = token_losses(model, ids, labels, **batch), []
        for row, start in (ids >= 100).nonzero().tolist():
            record = records[int(ids[row, start])]
            [alone] = token_losses(
                model, torch.tensor([record["input_ids"]]), torch.tensor([record["labels"]])
            )
            differences.append((packed[row, start : start + len(alone)] - alone).abs().max())
        assert len(differences) > len(ids)
        return max(differences)

    assert largest_difference(isolate=True) < 1e-4
    assert largest_difference(isolate=False) > 0.1
