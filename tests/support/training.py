"""Runs the example scripts, and watches them through torch's own hooks."""

import contextlib
import io
import logging
import os
import re
import runpy
import sys
from dataclasses import dataclass, field

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from tests.support.data import ROOT

EXAMPLES = ROOT / "examples"
# Never freed. Freeing a process group just after its last collective can deadlock with gloo's thread.
_SCRIPT_VARIABLES = []
VOCAB_SIZE = 400
SCRIPTS = ["torch", "accelerate", "trainer", "trl_sft", "trl_dpo", "lightning"]


@dataclass
class Step:
    """An optimizer step on one rank."""

    rows: list = field(default_factory=list)  # The input_ids.
    losses: list = field(default_factory=list)  # What `backward` was called on.
    weights: torch.Tensor = None  # Before the step.
    gradient: torch.Tensor = None


@dataclass
class Run:
    steps: list = field(default_factory=list)
    weights: torch.Tensor = None
    validation_loss: float = None
    warnings: list = field(default_factory=list)  # Those of batchwell's logger.
    report: object = None  # What the script has left in a variable of that name.


class Crash(BaseException):
    pass


def flat(tensors):
    """A sharded tensor is gathered, so all ranks must call it."""
    wholes = (tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor for tensor in tensors)
    return torch.cat([tensor.detach().flatten() for tensor in wholes])


def shape(rows, accumulation):
    """The edits that give a script's optimizer step this shape."""
    return {
        r'(split="train".*batch_size=)2': rf"\g<1>{rows}",
        r"(islice\(batches, |accumulation_steps=|accumulate_grad_batches=)2": rf"\g<1>{accumulation}",
    }


def edited(script, edits):
    source = (EXAMPLES / f"with_{script}.py").read_text()
    for old, new in edits.items():
        source, count = re.subn(old, new, source)
        assert count, f"with_{script}.py has no {old!r}"
    return source


def run_script(script, model, output, edits=None, crash_at=None):
    """`edits` are replacements for patterns in the script. It dies before step number `crash_at` is taken."""
    run, step, models = Run(), Step(), []
    backward = torch.Tensor.backward

    def before_forward(module, inputs):
        if torch.is_grad_enabled() and module.training:
            if not models and hasattr(module, "save_pretrained"):
                models.append(module)
            if models and isinstance(module, torch.nn.Embedding) and module.num_embeddings == VOCAB_SIZE:
                step.rows += inputs[0].tolist()

    def before_backward(loss, *positional, **keywords):
        step.losses.append(loss.item())
        backward(loss, *positional, **keywords)

    def before_step(*_):
        if len(run.steps) == crash_at:
            raise Crash

    def update(optimizer, *_):
        nonlocal step
        if step.rows:  # Loading a checkpoint can take an empty step.
            parameters = list(models[0].parameters())
            gradients = [one.grad for one in parameters if one.grad is not None]  # ZeRO keeps its own.
            step.weights, step.gradient = run.weights, flat(gradients) if gradients else None
            run.steps.append(step)
            run.weights, step = flat(parameters), Step()

    torch.nn.modules.module.register_module_forward_pre_hook(before_forward)
    torch.Tensor.backward = before_backward
    # On several CPU processes, older releases of Trainer load the optimizer to "cpu:0", which torch refuses.
    torch.serialization.register_package(99, lambda _: None, lambda data, to: data if to == "cpu:0" else None)
    logging.getLogger("batchwell").addFilter(lambda record: run.warnings.append(record.getMessage()))
    register_optimizer_step_pre_hook(before_step)
    register_optimizer_step_post_hook(update)

    sys.argv = [script, str(model), str(output)]
    variables = {"__file__": str(EXAMPLES / "script.py"), "__name__": "__main__"}
    _SCRIPT_VARIABLES.append(variables)
    with contextlib.suppress(Crash), contextlib.redirect_stdout(io.StringIO()) as printed:
        exec(compile(edited(script, edits or {}), f"with_{script}.py", "exec"), variables)
    if loss := re.search(r"validation loss (\S+)", printed.getvalue()):
        run.validation_loss = float(loss[1])
    run.report = variables.get("report")
    return run


def run_plainly(name, *arguments, private_server=False):
    """What the example prints."""
    if private_server:
        del os.environ["BATCHWELL_ADDRESS"]
    sys.argv = [name, *map(str, arguments)]
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
    return printed.getvalue()
