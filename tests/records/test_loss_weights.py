"""`loss_weight` and the weights of messages, from the data to `batch.info` and to a model's loss."""

import pickle

import pytest
import torch
import torch.nn.functional as F
import transformers

from batchwell import BatchDataset, DataError, SpecError, weighted_loss
from batchwell._adapters.weighted_loss import LossWeigher
from tests.support.data import BERT, GPT2, SMOL, T5, reference
from tests.support.glm import save_glm_tokenizer
from tests.support.jobs import LAYOUTS, numbered_records, sentences, steps
from tests.support.sources import read_skipping, save
from tests.support.tasks import batch_of, dataset_of
from tests.support.templates import say

CAUSAL = {"tokenizer": GPT2, "task": "causal", "max_length": 16, "batch_size": 2}


@pytest.mark.parametrize(
    "keywords",
    [
        *({"layout": layout} for layout in LAYOUTS),
        {"padding_side": "left"},
        {"layout": "concat", "isolate": False},
        {"layout": "pack", "align_examples": 4, "flatten": True, "shift_labels": True},
        {"layout": "concat", "isolate": False, "keys": "megatron"},
        {"layout": "pack", "keys": "megatron"},
    ],
    ids=str,
)
def test_each_label_has_the_weight_of_its_record_and_the_sum_covers_all_ranks(server, folder, keywords):
    records = [one | {"votes": at % 5 + 1} for at, one in enumerate(numbered_records(21))]
    by_id = {token: one["votes"] / 4 for one in records for token in one["input_ids"]}
    data = save(folder / "a.jsonl", records)
    for step in steps(server.address, 3, data=data, loss_weight="votes / 4", **CAUSAL, **keywords):
        total = 0
        for batch in step:
            expected = [[by_id.get(label, 0) for label in row] for row in batch["labels"].tolist()]
            expected = torch.tensor(expected, dtype=torch.float32)
            if "loss_mask" in batch:
                expected *= batch["loss_mask"] > 0
                assert torch.equal(batch["loss_mask"], expected)
            else:
                expected[:, 0] = 0  # Nothing predicts a row's first label.
            assert torch.equal(pickle.loads(pickle.dumps(batch.info)).loss_weights, expected)
            total += expected.sum().item()
        assert [batch.info.loss_weight_sum for batch in step] == [total] * 3
        assert sum(int((batch.info.loss_weights > 0).sum()) for batch in step) == step[0].info.loss_tokens


@pytest.mark.parametrize(
    ("task", "tokenizer"),
    [
        ("mlm", BERT),
        ("seq2seq", T5),
        ("span_corruption", T5),
        ("prefix_lm", GPT2),
        ("glm", ""),
        ("glm_infill", ""),
    ],
)
def test_the_labels_of_every_task_get_their_weight(server, folder, task, tokenizer):
    if not tokenizer:
        save_glm_tokenizer(tokenizer := folder / "glm")
    roles = ("prompt", "response") if task in ("seq2seq", "prefix_lm", "glm") else ("text",)
    records = [dict.fromkeys(roles, text) | {"w": at + 0.5} for at, text in enumerate(sentences(3, 1, 20))]
    batch = batch_of(server, folder, records, tokenizer=tokenizer, task=task, loss_weight="w", max_length=320)
    expected = (batch["labels"] != -100) * torch.tensor([[0.5], [1.5], [2.5]])
    assert torch.equal(batch.info.loss_weights, expected)
    assert batch.info.loss_weight_sum == expected.sum()


def words_by_weight(batch):
    weights, found = batch.info.loss_weights, {}
    for weight in weights[weights > 0].unique():
        found[weight.item()] = reference(SMOL).decode(batch["input_ids"][weights == weight])
    return found


def test_a_records_weight_multiplies_those_of_its_messages(server, folder):
    replies = [("A.", {"weight": 0.25}), ("B.", {}), ("C.", {"weight": 0}), ("D.", {"loss_scale": 3})]
    messages = [one for text, keys in replies for one in (say("user", "Q?"), say("assistant", text, **keys))]
    records = [{"messages": messages, "weight": 2}, {"messages": messages, "weight": 0}]
    dataset = dataset_of(
        server, folder, records, tokenizer=SMOL, task="sft", loss_weight="weight", max_length=128
    )
    [batch] = dataset
    assert words_by_weight(batch) == {0.5: "A.<|im_end|>", 2: "B.<|im_end|>", 6: "D.<|im_end|>"}
    assert (dataset.stats()["skipped"], dataset.stats()["unused"]) == ({"zero_weight": 1}, {})


def test_where_all_is_trained_any_message_can_have_a_weight(server, folder):
    records = [{"messages": [say("user", "Why?", weight=0.5), say("assistant", "So.", weight=2)]}]
    found = words_by_weight(
        batch_of(server, folder, records, tokenizer=SMOL, task={"sft": {"train_on": "all"}})
    )
    assert (found[0.5], found[2]) == ("Why?", "So.<|im_end|>")


def test_only_the_steps_with_a_weight_have_any_on_all_ranks(server, folder):
    chats = [{"messages": [say("user", "Q?"), say("assistant", "A.", weight=w)]} for w in (1, 1, 1, 0.5)]
    spec = {"tokenizer": SMOL, "task": "sft", "max_length": 64, "batch_size": 1, "shuffle": False}
    plain, weighted = steps(server.address, 2, data=save(folder / "a.jsonl", chats), **spec)
    assert [(one.info.loss_weights, one.info.loss_weight_sum) for one in plain] == [(None, 6)] * 2
    assert sorted(one.info.loss_weights.sum() for one in weighted) == [1.5, 3]


@pytest.mark.parametrize("value", [-1, "heavy", None, [1], 1e30])
def test_a_weight_that_is_no_number_from_0_is_a_broken_record(tmp_path, value):
    data = save(tmp_path / "a.jsonl", [{"text": "a", "w": 1}, {"text": "b", "w": value}])
    assert read_skipping(data, loss_weight="w")[1]["skipped.expression"] == 1


def test_weights_are_refused_where_they_have_no_meaning(server, folder):
    pair = {
        "prompt": "Q?",
        "chosen": [say("assistant", "A.", weight=2)],
        "rejected": [say("assistant", "B.")],
    }
    with pytest.raises(DataError, match="line 1: a message has a weight other than 0 and 1"):
        batch_of(server, folder, [pair], tokenizer=SMOL, task="preference")
    for task in ("preference", {"sft": {"generate": True}}):
        with pytest.raises(SpecError, match="can't use loss_weight"):
            batch_of(server, folder, [pair], tokenizer=SMOL, task=task, loss_weight=2)
    with pytest.raises(SpecError, match=r"loss_weight is -1\.0"):
        batch_of(server, folder, [pair], tokenizer=SMOL, task="sft", loss_weight=-1)
    with pytest.raises(SpecError, match="a number or an expression"):
        BatchDataset(server.address, loss_weight=True)


@pytest.mark.parametrize("kind", ["t5", "experts"])
def test_a_models_own_loss_becomes_the_weighted_mean(server, folder, kind):
    torch.manual_seed(0)
    records = [{"prompt": "a b", "response": "c d e", "w": 0.5}, {"prompt": "f", "response": "g", "w": 4}]
    if kind == "t5":
        sizes = {
            "d_model": 8,
            "d_kv": 4,
            "d_ff": 8,
            "num_layers": 1,
            "num_heads": 2,
            "decoder_start_token_id": 0,
        }
        model = transformers.T5ForConditionalGeneration(transformers.T5Config(**sizes)).eval()
        batch = batch_of(server, folder, records, tokenizer=T5, task="seq2seq", loss_weight="w")
    else:
        sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
        config = transformers.MixtralConfig(
            vocab_size=49152,
            num_key_value_heads=2,
            output_router_logits=True,
            router_aux_loss_coef=0.5,
            **sizes,
        )
        model = transformers.MixtralForCausalLM(config).eval()
        batch = batch_of(server, folder, records, tokenizer=SMOL, task="sft", loss_weight="w")
    plain = model(**batch)
    logits, labels = (plain.logits, batch["labels"])
    if kind != "t5":
        logits, labels = logits[:, :-1], labels[:, 1:]
    weights = (labels != -100) * torch.tensor([[0.5], [4]])
    expected = (F.cross_entropy(logits.mT, labels, reduction="none") * weights).sum() / weights.sum()
    weigher = LossWeigher()
    weigher.start(model, batch)
    balancing = 0 if kind == "t5" else 0.5 * plain.aux_loss
    assert model(**batch).loss.item() == pytest.approx((expected + balancing).item(), 1e-5)
    weigher.stop()
    assert model(**batch).loss == plain.loss
    assert weighted_loss(plain.logits, batch).item() == pytest.approx(expected.item(), 1e-5)
