"""Adds loss weights to a packet, aligned with its labels."""

from typing import Any

import numpy as np

from batchwell.v1.run_pb2 import Floats, Run
from batchwell_server.core.arrays import Array
from batchwell_server.tasks.task import Task
from batchwell_server.tensors.encodings import floats
from batchwell_server.tensors.frame import Frame


def add_loss_weights(packet: Run, frame: Frame, task: Task[Any]) -> None:
    """Add the loss weights. The packet must already have its steps and tensors."""
    is_shifted = task.spec.keys == "megatron"
    packet.model_shifts = task.shifts and task.weighs_labels and not is_shifted
    if not any(step.HasField("loss_weight_sum") for step in packet.steps):
        return
    grid = frame.grid(task.labelled_part)
    weights = grid.label_weights(skip_first=packet.model_shifts)
    batches = np.split(weights, (grid.batch_rows * grid.batch_widths).cumsum()[:-1])
    for step, own in zip(packet.steps, batches, strict=True):
        if step.HasField("loss_weight_sum"):
            step.loss_weights.CopyFrom(_in_stretches(own))
    for tensor in packet.tensors:
        if tensor.name == "loss_mask":  # Megatron multiplies each label's loss by it.
            tensor.floats.CopyFrom(_in_stretches(weights))


def _in_stretches(values: Array) -> Floats:
    starts = np.flatnonzero(np.diff(values, prepend=-1))
    return floats(values[starts], np.diff(starts, append=len(values)))
