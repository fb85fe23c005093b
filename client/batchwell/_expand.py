"""A run's encodings to numpy arrays. Each tensor is expanded once for the whole run, and then sliced."""

import functools
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from batchwell._buffers import Buffers
from batchwell.errors import BatchwellError
from batchwell.v1 import run_pb2

Array = NDArray[Any]

_NUMPY_TYPES = {name: name for name in ("int64", "int32", "bool", "float64", "float32", "float16")} | {
    "bfloat16": "float32",  # numpy has none.
    "python_int": "int64",
    "python_bool": "bool",
}


class Intervals(NamedTuple):
    """A [B,1,L,L] mask before it is built: each query sees the keys from its first up to its stop."""

    firsts: Any  # [B,1,L,1], as a numpy array or a tensor
    stops: Any
    keys: int
    dtype: str


def expand_run(run: run_pb2.Run, buffers: Buffers | None = None) -> dict[str, list[Any]]:
    """For each key, its value in each batch: an array, a plain int or bool, or `Intervals`."""
    buffers = buffers or Buffers()
    wholes: dict[str, Array] = {}
    values: dict[str, list[Any]] = {}
    for tensor in run.tensors if run.steps else ():
        if tensor.dtype not in _NUMPY_TYPES or not tensor.WhichOneof("encoding"):
            raise BatchwellError(f'"{tensor.name}" came in a form that this client lacks. Upgrade batchwell.')
        shapes = _read_int64(tensor.shapes).reshape(len(run.steps), tensor.dimensions)
        if tensor.HasField("intervals"):
            values[tensor.name] = _split_intervals(tensor, shapes)
            continue
        whole = buffers.empty(int(shapes.prod(axis=1).sum()), _NUMPY_TYPES[tensor.dtype])
        _expand_into(whole, tensor, wholes)
        wholes[tensor.name] = whole
        values[tensor.name] = whole.tolist() if tensor.dtype.startswith("python") else _split(whole, shapes)
    return values


def read_integers(integers: run_pb2.Integers) -> Array:
    """
    >>> read_integers(run_pb2.Integers(width=3, data=bytes([1, 0, 0, 0, 0, 1]))).tolist()
    [1, 65536]
    """
    data, width = integers.data, integers.width or 1
    if width != 3:
        return np.frombuffer(data, f"<u{width}")
    overlapping: Array = np.ndarray(len(data) // 3, "<u4", data + b"\0", strides=(3,))
    return overlapping & 0xFFFFFF


def _read_int64(integers: run_pb2.Integers) -> Array:
    return read_integers(integers).astype(np.int64)


def _expand_into(whole: Array, tensor: run_pb2.Tensor, earlier: dict[str, Array]) -> None:
    """Every element is written, as `whole` may hold an earlier run."""
    match tensor.WhichOneof("encoding"):
        case "integers":
            whole[:] = _sized(read_integers(tensor.integers), len(whole))
        case "ramps":
            whole[:] = _sized(_expand_ramps(tensor.ramps), len(whole))
        case "scatter":
            kept = _stretches(tensor.scatter.lengths, fill=False)
            whole.fill(tensor.scatter.fill)
            whole[kept] = _sized(read_integers(tensor.scatter.values), np.count_nonzero(kept))
        case "selection":
            whole[:] = _sized(earlier[tensor.selection.tensor], len(whole))
            whole[_stretches(tensor.selection.lengths, fill=True)] = tensor.selection.fill


def _sized(values: Array, count: int | np.integer[Any]) -> Array:
    if len(values) != count:
        raise BatchwellError(f"The server sent {len(values)} values for a tensor's {count} places.")
    return values


def _stretches(lengths: run_pb2.Integers, *, fill: bool) -> Array:
    """True in the stretches of fill, or else in those between them."""
    counts = _read_int64(lengths)
    flags = np.full(len(counts), fill)
    flags[1::2] = not fill
    return np.repeat(flags, counts)


def _expand_ramps(ramps: run_pb2.Ramps) -> Array:
    """In the narrowest type that holds the values. Sums on the way may wrap around, and come out right."""
    lengths, firsts, slopes = _read_int64(ramps.lengths), _read_int64(ramps.firsts), _read_int64(ramps.slopes)
    narrow = np.min_scalar_type((firsts + slopes * lengths).max(initial=0))
    starts = np.cumsum(lengths) - lengths
    values = np.repeat((firsts - slopes * starts).astype(narrow), lengths)
    if slopes.any():
        indices = _count_up(1 << len(values).bit_length(), narrow)[: len(values)]
        values += indices if slopes.all() else np.repeat(slopes.astype(narrow), lengths) * indices
    return values


@functools.lru_cache(maxsize=4)
def _count_up(count: int, dtype: DTypeLike) -> Array:
    return np.arange(count).astype(dtype)


def _split(whole: Array, shapes: Array) -> list[Array]:
    if shapes.size and (shapes == shapes[0]).all():
        return list(whole.reshape(len(shapes), *shapes[0]))
    stops = np.cumsum(shapes.prod(axis=1)).tolist()
    return [
        whole[start:stop].reshape(shape)
        for start, stop, shape in zip([0, *stops[:-1]], stops, shapes.tolist(), strict=True)
    ]


def _split_intervals(tensor: run_pb2.Tensor, shapes: Array) -> list[Intervals]:
    keys = shapes[:, -1].tolist()
    shapes[:, -1] = 1
    firsts, stops = (
        _split(_sized(_expand_ramps(ramps), shapes.prod(axis=1).sum()).astype(np.int32), shapes)
        for ramps in (tensor.intervals.firsts, tensor.intervals.stops)
    )
    return [Intervals(*parts, tensor.dtype) for parts in zip(firsts, stops, keys, strict=True)]
