"""A batch's tensors, under the keys that the spec asks for."""

from typing import Any

from batchwell.v1.run_pb2 import Tensor
from batchwell_server.tasks.task import Task
from batchwell_server.tensors.frame import Frame
from batchwell_server.tensors.megatron import megatron_tensors


def batch_tensors(task: Task[Any], frame: Frame) -> dict[str, Tensor]:
    spec = task.spec
    if spec.keys == "megatron":
        return megatron_tensors(frame, with_mask=bool(spec.dense_mask), position_offset=task.position_offset)
    tensors = task.tensors(frame)
    if spec.shift_labels:
        tensors["shift_labels"] = frame.grid().shifted_labels()
    return tensors
