"""What is particular to Trainer and TRL: metrics, other models and other datasets."""

import pytest
import torch
import transformers

from batchwell import BatchDataset, SpecError
from tests.support.data import write_jsonl
from tests.support.tiny_models import CHATS, PAIRS, SIZES
from tests.support.training import VOCAB_SIZE, flat, shape


def evaluating(report, dataset):
    """With no training, on a dataset of these keywords."""
    return {
        r'\*\*spec, split="validation", batch_size=2': f"**spec | { {'validation_share': None} | dataset }",
        r"trainer\.train.*": "",
        "print.*": f"report = {report}",
    }


def test_compute_metrics_sees_each_example_once_and_no_filler(train, tiny, tmp_path):
    data = write_jsonl(tmp_path / "chats.jsonl", [{"messages": chat} for chat in CHATS[:9]])
    report = "trainer.predict(trainer.eval_dataset)[1:], trainer.evaluate()"
    metrics = "lambda p: {'rows': (len(p.predictions), len(p.losses)), 'ids': p.inputs.tolist()}"
    edits = evaluating(report, {"data": data, "batch_size": 3}) | {
        r"    eval_dataset=": f"    compute_metrics={metrics},\n    eval_dataset=",
        "save_steps=2": "include_for_metrics=['inputs', 'loss']",
    }
    for run in train("trainer", edits):
        (labels, _), evaluated = run.report
        ids = [[token for token in row if token >= 0] for row in evaluated["eval_ids"]]
        assert tiny.asked(ids) == list(range(9))
        assert len(labels) == len(ids) == 9 and evaluated["eval_rows"] == (9, 9)
        assert (labels != -100).any(axis=1).all()
        assert evaluated["eval_loss"] == pytest.approx(tiny.loss(None, range(9))[0], 1e-5)


def test_batch_eval_metrics_learns_of_the_last_batch(train):
    metrics = (
        "lambda p, compute_result, seen=[]: seen.append((len(p.label_ids), compute_result)) or {'seen': seen}"
    )
    edits = evaluating("trainer.evaluate()['eval_seen']", {"batch_size": 32}) | {
        r"    eval_dataset=": f"    compute_metrics={metrics},\n    eval_dataset=",
        "save_steps=2": "batch_eval_metrics=True",
    }
    assert train("trainer", edits)[0].report == [(64, False), (16, True)]


@pytest.mark.parametrize("pairs", [1, 3])
def test_filler_pairs_enter_none_of_the_dpo_metrics(pairs, train, tmp_path):
    data = write_jsonl(tmp_path / "pairs.jsonl", PAIRS[:pairs])
    edits = evaluating("trainer.evaluate(trainer.eval_dataset)", {"data": data, "batch_size": 4}) | {
        "report =": "trainer.model.lm_head.weight.data *= 1.5\nreport =",
    }
    one, two = (train("trl_dpo", edits, ranks=ranks)[0].report for ranks in (1, 2))
    names = [name for name in one if not any(word in name for word in ("time", "second"))]
    assert {"eval_loss", "eval_rewards/margins", "eval_logps/chosen"} < set(names)
    assert {name: two[name] for name in names} == pytest.approx({name: one[name] for name in names}, 1e-4)


@pytest.mark.parametrize("kind", ["t5", "bert"])
def test_models_that_take_their_own_mean_are_weighed_too(kind, train, tiny, examples_server, tmp_path):
    """Nine examples leave the second rank nothing but filler in the second batch, for which they give NaN."""
    torch.manual_seed(0)
    if kind == "t5":
        sizes = {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2, "dropout_rate": 0.0}
        config = transformers.T5Config(vocab_size=VOCAB_SIZE, decoder_start_token_id=0, **sizes)
        auto, task = transformers.AutoModelForSeq2SeqLM, "seq2seq"
        records = [{"prompt": pair["prompt"], "response": pair["chosen"]} for pair in PAIRS[:9]]
    else:
        dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
        config = transformers.BertConfig(vocab_size=VOCAB_SIZE, **SIZES, **dropout)
        auto, task = transformers.AutoModelForMaskedLM, "mlm"
        records = [{"text": pair["chosen"]} for pair in PAIRS[:9]]
    model = auto.from_config(config)
    folder = tiny.save(model, tmp_path / kind)
    spec = {"data": write_jsonl(tmp_path / "data.jsonl", records), "task": task, "max_length": 128}
    spec["tokenizer"] = str(tiny.folder)
    edits = shape(4, 2) | {
        "AutoModelForCausalLM": auto.__name__,
        "spec = .*": f"spec = {spec}",
        r'split="\w+", (layout="pack", )?': "",
        "epochs=2": "epochs=1, max_grad_norm=0, logging_steps=1",
        r"trainer\.train.*": "report = trainer.evaluate()['eval_loss'], trainer.train().training_loss",
        "print.*": "",
    }
    run, _ = train("trainer", edits, model=folder)

    [whole] = BatchDataset(examples_server.address, **spec, batch_size=9)
    loss = model(**whole).loss
    loss.backward()
    gradient = flat(parameter.grad for parameter in model.parameters())
    [step] = run.steps
    assert (step.gradient - gradient).norm() < 1e-4 * gradient.norm()
    assert run.report == pytest.approx((loss.item(), loss.item()), 1e-5)


def test_other_datasets_work_as_before(train):
    rows = "[{'input_ids': [5, 6, 7], 'labels': [5, 6, 7]}] * 16"
    edits = {r"dataset=BatchDataset.*": f"dataset={rows},"}
    ours, stock = (
        train("trainer", edits | more, ranks=1)[0]
        for more in ({}, {"from batchwell.transformers": "from transformers"})
    )
    assert len(ours.steps) == 2 and torch.equal(ours.weights, stock.weights)
    assert ours.validation_loss == stock.validation_loss


def test_a_checkpoint_without_a_position_or_of_other_data_is_refused(train):
    rows = "[{'input_ids': [5, 6, 7], 'labels': [5, 6, 7]}] * 16"
    train("trainer", {r"dataset=BatchDataset.*": f"dataset={rows},"}, output="foreign", ranks=1)
    with pytest.raises(SpecError, match="ignore_data_skip=True"):
        train("trainer", output="foreign", ranks=1)
    anew = {"epochs=2": "epochs=3, ignore_data_skip=True"}
    assert train("trainer", anew, output="foreign", ranks=1)[0].steps
    with pytest.raises(SpecError, match="max_length"):
        train("trainer", {"256": "200"}, output="foreign", ranks=1)


def test_ignore_data_skip_goes_on_from_a_state_loaded_by_hand(train, tiny):
    load = """
import json
saved = json.loads(Path(output, "checkpoint-2/trainer_state.json").read_text())
trainer.train_dataset.load_state_dict(saved["stateful_callbacks"]["batchwell"]["state"], strict=False)
trainer.train("""
    edits = {"epochs=2": "epochs=1, ignore_data_skip=True"}
    before = train("trainer", edits, output="run", crash_at=2, ranks=1)
    after = train("trainer", edits | {r"trainer\.train\(": load}, output="run", ranks=1)
    seen = [number for step in tiny.by_step(before) + tiny.by_step(after) for number in step]
    assert len(seen) == len(set(seen)) == 72
