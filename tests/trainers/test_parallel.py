"""Four processes, divided in each way, against one process and against the examples taken one by one."""

import re
from dataclasses import replace

import pytest
import torch
from transformers.distributed import DistributedConfig

from batchwell import SpecError
from tests.support.parallel import places_of, run_as_on_gpus
from tests.support.tiny_models import CHATS
from tests.support.training import run_script, shape

slow = pytest.mark.slow
shards_at_load = pytest.mark.skipif(
    not hasattr(DistributedConfig, "fsdp_size"),
    reason="This transformers can't load a model for TP and FSDP2.",
)

# 33 chats to train on and 47 held out, so that the last steps leave ranks with nothing but filler.
SMALL = {'"validation_share": 0.1': '"validation_share": 0.5561', r'(\["epoch"\], |epochs=)2': r"\g<1>1"}
UNPACKED = {r'layout="\w+", ': ""}
TRAINER = {
    "save_steps=2": "save_strategy='no', max_grad_norm=0",
    '"validation", batch_size=2': '"validation", batch_size=23',
}
TRAINER_TP = {
    "import torch\n": "import torch\nfrom transformers.distributed import DistributedConfig\n",
    'dtype="float32"': 'dtype="float32", distributed_config=DistributedConfig(tp_size=2, fsdp_size=2)',
}
TRL_TP = {
    "import torch\n": "import torch\nimport transformers\n",
    "    name,\n": """    transformers.AutoModelForCausalLM.from_pretrained(
        name, distributed_config=transformers.distributed.DistributedConfig(tp_size=2, fsdp_size=2)
    ),\n""",
}
TRAINER_CP = {
    "import torch\n": "import torch\nfrom accelerate import ParallelismConfig\n",
    "    output,\n": "    output, fsdp=True, fsdp_config={'version': 2},\n"
    "    parallelism_config=ParallelismConfig(dp_shard_size=2, cp_size=2),\n",
}
ACCELERATE_TP = TRAINER_TP | {
    r"Accelerator\(": "Accelerator(parallelism_config=ParallelismConfig(dp_shard_size=2, tp_size=2), ",
    "import Accelerator": "import Accelerator, ParallelismConfig",
    r"model, optimizer = accelerator.prepare.*": "optimizer = accelerator.prepare(optimizer)",
    r"accelerator.save_state.*": "pass",
}
LIGHTNING_TP = {
    "    devices=": "    strategy=lightning.pytorch.strategies.ModelParallelStrategy(2, 2),\n    devices=",
    r"    callbacks=.*": "    enable_checkpointing=False,",
    ', ckpt_path="last"': "",
    "    def training_step": """    def configure_model(self):
        from torch.distributed.fsdp import fully_shard
        from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

        plan = {"gate_proj": ColwiseParallel(), "up_proj": ColwiseParallel(), "down_proj": RowwiseParallel()}
        parallelize_module(self.model.model.layers[0].mlp, self.device_mesh["tensor_parallel"], plan)
        fully_shard(self.model, mesh=self.device_mesh["data_parallel"])

    def training_step""",
}
FSDP_TP = {r"tp_size = .*": "tp_size = 2"}


@pytest.fixture
def train(launch, tiny, tmp_path):
    def train(script, edits, *, ranks=4, output=None, crash_at=None):
        output = tmp_path / (output or str(len(list(tmp_path.iterdir()))))
        output.mkdir(exist_ok=True)
        is_sharded = script == "context_parallel" or re.search("[tc]p_size=", str(edits))
        return launch(
            ranks, run_as_on_gpus if is_sharded else run_script, script, tiny.folder, output, edits, crash_at
        )

    return train


def data_parallel_runs(runs, division):
    """One for each data-parallel rank, with whole rows. Its processes must have had the same batches."""
    if division == "DP4":
        return runs
    pairs = [runs[:2], runs[2:]]
    if division == "DP2 x TP2":
        assert all(
            [step.rows for step in one.steps] == [step.rows for step in other.steps] for one, other in pairs
        )
        return runs[::2]

    def joined(one, other):
        row = torch.zeros(2 * len(one), dtype=torch.int64)
        for index, piece in enumerate((one, other)):
            row[places_of(index, 2, len(row))] = torch.tensor(piece)
        return row.tolist()

    return [
        replace(
            one,
            steps=[
                replace(a, rows=list(map(joined, a.rows, b.rows)))
                for a, b in zip(one.steps, other.steps, strict=True)
            ],
        )
        for one, other in pairs
    ]


@pytest.fixture(scope="module")
def alone(launch, tiny, tmp_path_factory):
    """The chats of each step on one process, and those that it never trains on."""
    edits = SMALL | UNPACKED | shape(8, 2) | {"model.eval(?s:.*)": ""}
    steps = tiny.by_step(launch(1, run_script, "torch", tiny.folder, tmp_path_factory.mktemp("alone"), edits))
    assert list(map(len, steps)) == [16, 16, 1]
    return steps, sorted(set(range(len(CHATS))).difference(*steps))


@pytest.mark.parametrize(
    ("script", "division", "edits"),
    [
        pytest.param("fsdp_tp", "DP4", {}, marks=slow),
        pytest.param("fsdp_tp", "DP2 x TP2", FSDP_TP, marks=slow),
        pytest.param("trainer", "DP4", TRAINER, marks=slow),
        pytest.param("trainer", "DP2 x TP2", TRAINER | TRAINER_TP, marks=shards_at_load),
        ("trainer", "DP2 x CP2", TRAINER | TRAINER_CP),
        pytest.param("trl_sft", "DP4", TRAINER, marks=slow),
        pytest.param("trl_sft", "DP2 x TP2", TRAINER | TRL_TP, marks=slow),
        pytest.param("trl_sft", "DP2 x CP2", TRAINER | TRAINER_CP, marks=slow),
        pytest.param("accelerate", "DP4", {}, marks=slow),
        pytest.param("accelerate", "DP2 x TP2", ACCELERATE_TP, marks=slow),
        pytest.param("context_parallel", "DP2 x CP2", {}, marks=slow),
        pytest.param("lightning", "DP4", {}, marks=slow),
        pytest.param("lightning", "DP2 x TP2", LIGHTNING_TP, marks=slow),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_four_processes_get_the_examples_loss_and_gradients_of_one(
    script, division, edits, train, tiny, alone
):
    steps, held_out = alone
    runs = train(script, SMALL | shape(2 if division == "DP4" else 4, 2) | UNPACKED | edits)
    assert tiny.by_step(data_parallel_runs(runs, division)) == steps
    for index, numbers in enumerate(steps):
        loss, gradient = tiny.loss(runs[0].steps[index].weights, numbers)
        errors = [((run.steps[index].gradient - gradient).norm() / gradient.norm()).item() for run in runs]
        own = sum(sum(run.steps[index].losses) for run in runs) / 4
        print(f"{script}, {division}: loss {own:.6f} for {loss:.6f}, gradients off by {max(errors):.1e}")
        assert max(errors) < 1e-5
        if script != "lightning":  # Which has the gradient weighed, not the loss.
            assert own == pytest.approx(loss, 1e-5)
    if script not in ("fsdp_tp", "context_parallel"):
        assert runs[0].validation_loss == pytest.approx(tiny.loss(runs[0].weights, held_out)[0], 1e-5)


@pytest.mark.parametrize(
    ("script", "edits", "reason"),
    [
        ("context_parallel", {'"bucket"': '"pack"'}, "would see each other"),
        ("trainer", TRAINER_CP, "would see each other"),
        pytest.param("trainer", TRAINER_CP | {'layout="pack"': "flatten=True"}, "see each other", marks=slow),
        pytest.param("trainer", TRAINER_CP | {'layout="pack"': "loss_weight=2"}, "loss weights", marks=slow),
        pytest.param("trl_dpo", TRAINER_CP, "ontext parallelism", marks=slow),
        pytest.param(
            "trainer",
            TRAINER | TRAINER_TP | {'layout="pack"': "rank=args.process_index, world_size=4"},
            "the trainer has 2 data-parallel ranks",
            marks=slow,
        ),
        pytest.param(
            "lightning",
            LIGHTNING_TP | {'layout="pack"': "rank=int(os.environ['RANK']), world_size=4"},
            "must get the same batches",
            marks=slow,
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_division_that_would_train_wrongly_is_refused(script, edits, reason, train):
    with pytest.raises(SpecError, match=reason):
        train(script, edits)


@slow
def test_loss_weights_reach_the_gradient_under_tensor_parallelism(train, tiny):
    weighted = {'layout="pack"': 'layout="pack", loss_weight="messages[0].content | length"'}
    edits = SMALL | TRAINER | weighted | {"print.*": ""}
    [expected] = train("trainer", edits | shape(4, 2), ranks=1)
    run, *_ = train("trainer", edits | TRAINER_TP)
    [unweighted] = train("trainer", edits | shape(4, 2) | {', loss_weight=".*"': ""}, ranks=1)
    one, two, other = (one.steps[0].gradient for one in (expected, run, unweighted))
    assert (two - one).norm() < 1e-5 * one.norm() < 1e-3 * (other - one).norm()


@slow
def test_a_run_under_context_parallelism_resumes_to_the_same_weights(train):
    unbroken = train("context_parallel", SMALL)
    train("context_parallel", SMALL, output="run", crash_at=3)
    resumed = train("context_parallel", SMALL, output="run")
    assert len(resumed[0].steps) == len(unbroken[0].steps) - 2
    assert torch.equal(resumed[0].weights, unbroken[0].weights)


def test_a_run_saved_under_tensor_parallelism_goes_on_without_it(train, tiny):
    """Two ranks of two packed rows save, and four ranks of two rows go on."""
    edits = {r'\["epoch"\], 2': '["epoch"], 1', "% 4 == 3": "== 1"}
    before = data_parallel_runs(train("fsdp_tp", edits | FSDP_TP, output="run", crash_at=1), "DP2 x TP2")
    after = train("fsdp_tp", edits, output="run")
    steps = tiny.by_step(before) + tiny.by_step(after)
    seen = [number for step in steps for number in step]
    assert len(seen) == len(set(seen)) == 72 and len(steps) > 1
    _, gradient = tiny.loss(before[0].weights, steps[1])
    assert (after[0].steps[0].gradient - gradient).norm() < 1e-5 * gradient.norm()
