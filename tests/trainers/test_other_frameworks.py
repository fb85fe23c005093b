"""The recipes for DeepSpeed, Megatron and torchtitan, against the examples taken one by one."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F

from tests.support.parallel import needs, run_with_deepspeed, torchtitan_loader
from tests.support.tiny_models import CHATS
from tests.support.training import EXAMPLES, flat, shape

pytestmark = pytest.mark.slow


@needs("deepspeed")
@pytest.mark.parametrize("stage", [0, 2])
@pytest.mark.parametrize("script", ["accelerate", "trainer"])
def test_deepspeed_takes_one_step_for_each_update(script, stage, launch, tiny, tmp_path):
    """With plain gradient descent, the last weights show every gradient and its scale."""
    config = {
        "zero_optimization": {"stage": stage},
        "zero_allow_untested_optimizer": True,
        "train_micro_batch_size_per_gpu": 5,
        "gradient_accumulation_steps": "auto" if script == "trainer" else 1,
        "gradient_clipping": 0.0,
    }
    edits = shape(5, 3) | {'layout="pack", ': "", r'(\["epoch"\], |epochs=)2': r"\g<1>1"}
    if script == "trainer":
        settings = "optim='sgd', lr_scheduler_type='constant', save_strategy='no', max_grad_norm=0"
        edits |= {
            "1e-4": "0.1",
            "save_steps=2": f"{settings}, per_device_train_batch_size=5, deepspeed={config}",
        }
        edits |= {'"validation", batch_size=2': '"validation", batch_size=8'}
    else:
        edits |= {
            "import Accelerator": "import Accelerator, DeepSpeedPlugin",
            r"Accelerator\(cpu.*": f"Accelerator(deepspeed_plugin=DeepSpeedPlugin({config}))",
            r"AdamW(.*)1e-4": r"SGD\g<1>0.1",
        }
    engine = "trainer.model_wrapped" if script == "trainer" else "model"
    last_weights = "torch.nn.utils.parameters_to_vector(model.parameters()).detach()"
    edits[r"\Z"] = f"report = type({engine}).__name__, {last_weights}"
    runs = launch(2, run_with_deepspeed, script, tiny.folder, tmp_path, edits)
    steps, weights = tiny.by_step(runs), tiny.start
    assert list(map(len, steps)) == [30, 30, 12]
    for numbers in steps:
        weights = weights - 0.1 * tiny.loss(weights, numbers)[1]
    for kind, trained in (run.report for run in runs):
        assert kind == "DeepSpeedEngine"
        assert (trained - weights).norm() < 1e-4 * (weights - tiny.start).norm()


@pytest.mark.parametrize("tensor_size", [1, 2])
def test_megatrons_loop_gets_its_ranks_and_the_gradients_of_the_examples(tensor_size, train, tiny):
    """The stand-in model is whole on each process, so DDP averages over all four."""
    runs = train("megatron", {"parallel_size=1": f"parallel_size={tensor_size}"}, ranks=4)
    for index, run in enumerate(runs):
        assert tiny.by_step([run]) == tiny.by_step([runs[index - index % tensor_size]])
    steps = tiny.by_step(runs[::tensor_size])
    assert len({number for step in steps for number in step}) == sum(map(len, steps)) == 72
    for step, numbers in zip(runs[0].steps, steps, strict=True):
        _, gradient = tiny.loss(step.weights, numbers)
        assert (step.gradient - gradient).norm() < 1e-5 * gradient.norm()


@needs("torchtitan")
def test_torchtitans_loader_gives_the_gradients_of_the_examples_and_resumes(
    examples_server, tiny, tmp_path, monkeypatch
):
    monkeypatch.setenv("BATCHWELL_ADDRESS", examples_server.address)
    loader = torchtitan_loader()
    spec = {"data": EXAMPLES / "data/chats.jsonl", "tokenizer": tiny.folder, "task": "sft", "layout": "pack"}

    def build(rank, ranks):
        """As torchtitan's Trainer does."""
        sizes = {"max_context_length": 256, "num_tokens_per_microbatch": 768}
        config = loader.Config(spec=spec, repeat=False)
        return config.build(dp_world_size=ranks, dp_rank=rank, tokenizer=None, **sizes)

    first = [build(rank, 2) for rank in range(2)]
    batches = [next(iter(one)) for one in first]
    dcp.save({"dataloader": first[0]}, checkpoint_id=tmp_path)
    dcp.load({"dataloader": (resumed := build(0, 1))}, checkpoint_id=tmp_path)
    seen = []
    for batch in [*batches, *resumed]:
        inputs = batch.to_input_dict("cpu")
        assert all(tensor.shape == (768,) for tensor in inputs.values())
        assert torch.equal(inputs["padding_mask"], inputs["input"] == tiny.tokenizer.pad_token_id)
        assert batch.routing_token_counts.tolist() == [(inputs["input"] != 0).sum()]
        seen += (numbers := tiny.asked([inputs["input"].tolist()]))
        _, expected = tiny.loss(None, numbers)
        tiny.model.zero_grad()
        logits = tiny.model(inputs["input"][None], position_ids=inputs["positions"][None], use_cache=False)[0]
        (F.cross_entropy(logits[0], inputs["labels"], reduction="sum") / batch.loss_token_counts).backward()
        assert (flat(one.grad for one in tiny.model.parameters()) - expected).norm() < 1e-5 * expected.norm()
    assert sorted(seen) == list(range(len(CHATS)))
