"""Tensors with one value per row, and tensors that only some batches have."""

import numpy as np

from batchwell.v1.run_pb2 import Tensor
from batchwell_server.core.arrays import Array, Bools, Ints
from batchwell_server.tensors.encodings import floats, tensor


def numbers(values: Array, batch_rows: Ints) -> Tensor:
    """float32 `[B]`."""
    return tensor("float32", batch_rows, floats=floats(values))


def only_in(batches: Bools, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Mark the tensors as absent from other batches, so that a batch's keys don't depend on its packet."""
    for one in tensors.values():
        one.absent.extend(np.flatnonzero(~batches).tolist())
    return tensors if batches.any() else {}
