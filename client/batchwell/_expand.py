"""A run's encodings to numpy arrays. Each tensor is expanded once for the whole run, and then sliced."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from batchwell.errors import BatchwellError
from batchwell.v1 import run_pb2

Array = NDArray[Any]

# numpy has no bfloat16.
_NUMPY_TYPES = {"python_int": "int64", "python_bool": "bool", "bfloat16": "float32"}


class Intervals(NamedTuple):
    """A [B,1,L,L] mask before it is built: each query sees the keys from its first up to its stop."""

    firsts: Any  # [B,1,L,1], as a numpy array or a tensor
    stops: Any
    keys: int
    dtype: str


def expand_run(run: run_pb2.Run) -> dict[str, list[Any]]:
    """For each key, its value in each batch: an array, a plain int or bool, or `Intervals`."""
    wholes: dict[str, Array] = {}
    values: dict[str, list[Any]] = {}
    for tensor in run.tensors if run.steps else ():
        shapes = read_integers(tensor.shapes).astype(np.int64).reshape(len(run.steps), tensor.dimensions)
        if tensor.HasField("intervals"):
            values[tensor.name] = _split_intervals(tensor, shapes)
        else:
            whole = wholes[tensor.name] = _expand(tensor, wholes)
            values[tensor.name] = (
                whole.tolist() if tensor.dtype.startswith("python") else _split(whole, shapes)
            )
    return values


def read_integers(integers: run_pb2.Integers) -> Array:
    data, width = integers.data, integers.width or 1
    if width != 3:
        return np.frombuffer(data, f"<u{width}")
    overlapping = np.ndarray(len(data) // 3, "<u4", data + b"\0", strides=3)
    return overlapping & 0xFFFFFF


def _expand(tensor: run_pb2.Tensor, earlier: dict[str, Array]) -> Array:
    dtype = _NUMPY_TYPES.get(tensor.dtype, tensor.dtype)
    match tensor.WhichOneof("encoding"):
        case "integers":
            return read_integers(tensor.integers).astype(dtype)
        case "ramps":
            return _expand_ramps(tensor.ramps, dtype)
        case "scatter":
            filled = _filled(tensor.scatter.lengths)
            whole = np.full(len(filled), tensor.scatter.fill, dtype)
            whole[~filled] = read_integers(tensor.scatter.values)
            return whole
        case "selection":
            whole = earlier[tensor.selection.tensor].astype(dtype)
            np.copyto(whole, tensor.selection.fill, where=_filled(tensor.selection.lengths), casting="unsafe")
            return whole
    raise BatchwellError(f'"{tensor.name}" came in an encoding that this client lacks. Upgrade batchwell.')


def _filled(lengths: run_pb2.Integers) -> Array:
    counts = read_integers(lengths).astype(np.int64)
    return np.repeat(np.arange(len(counts)) % 2 == 0, counts)


def _expand_ramps(ramps: run_pb2.Ramps, dtype: DTypeLike) -> Array:
    lengths, firsts, slopes = (
        read_integers(x).astype(np.int64) for x in (ramps.lengths, ramps.firsts, ramps.slopes)
    )
    starts = np.cumsum(lengths) - lengths
    whole = np.repeat(firsts - starts * slopes, lengths) + np.repeat(slopes, lengths) * np.arange(
        lengths.sum()
    )
    return whole.astype(dtype)


def _split(whole: Array, shapes: Array) -> list[Array]:
    stops = np.cumsum(shapes.prod(axis=1)).tolist()
    if stops[-1] != len(whole):
        raise BatchwellError(f"A tensor came with {len(whole)} values for shapes that hold {stops[-1]}.")
    return [
        whole[start:stop].reshape(shape)
        for start, stop, shape in zip([0, *stops], stops, shapes.tolist(), strict=False)
    ]


def _split_intervals(tensor: run_pb2.Tensor, shapes: Array) -> list[Intervals]:
    keys = shapes[:, -1].tolist()
    shapes[:, -1] = 1
    firsts = _split(_expand_ramps(tensor.intervals.firsts, np.int32), shapes)
    stops = _split(_expand_ramps(tensor.intervals.stops, np.int32), shapes)
    return [Intervals(*parts, tensor.dtype) for parts in zip(firsts, stops, keys, strict=True)]
