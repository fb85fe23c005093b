"""A run's encodings to numpy arrays. Each tensor is expanded once for the whole run, and then sliced.

The expansion stays in narrow integers, and a batch is widened only when it is needed. A whole run in int64
would outgrow the processor's cache, and be held in memory by any one of its batches.
"""

import functools
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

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


def expand_run(run: run_pb2.Run) -> dict[str, Iterator[Any]]:
    """For each key, its value in each batch in turn: a new array, a plain int or bool, or `Intervals`."""
    wholes: dict[str, Array] = {}
    values: dict[str, Iterator[Any]] = {}
    for tensor in run.tensors if run.steps else ():
        if tensor.dtype not in _NUMPY_TYPES or not tensor.WhichOneof("encoding"):
            raise BatchwellError(f'"{tensor.name}" came in a form that this client lacks. Upgrade batchwell.')
        if tensor.HasField("intervals"):
            values[tensor.name] = _split_intervals(tensor, _read_shapes(tensor, len(run.steps)))
            continue
        dtype = _NUMPY_TYPES[tensor.dtype]
        if tensor.HasField("selection") and _leaves_out_little(tensor.selection):
            source = wholes[tensor.selection.tensor]
            values[tensor.name] = _split_with_holes(source, tensor, len(run.steps), dtype)
            continue
        whole = wholes[tensor.name] = _expand(tensor, wholes)
        if tensor.dtype.startswith("python"):
            values[tensor.name] = iter(whole.astype(dtype).tolist())
        else:
            values[tensor.name] = _split(whole, _read_shapes(tensor, len(run.steps)), dtype)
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


def _expand(tensor: run_pb2.Tensor, earlier: dict[str, Array]) -> Array:
    match tensor.WhichOneof("encoding"):
        case "ramps":
            return _expand_ramps(tensor.ramps)
        case "scatter":
            return _expand_scatter(tensor.scatter)
        case "selection":
            return _expand_selection(tensor.selection, earlier[tensor.selection.tensor])
    return read_integers(tensor.integers)


def _expand_scatter(scatter: run_pb2.Scatter) -> Array:
    values = read_integers(scatter.values)
    if not read_integers(scatter.lengths)[::2].any():
        return values
    kept = _stretches(scatter.lengths, fill=False)
    whole = np.full(len(kept), scatter.fill, _type_for(values, scatter.fill))
    whole[kept] = values
    return whole


def _expand_selection(selection: run_pb2.Selection, source: Array) -> Array:
    whole = source.astype(_type_for(source, selection.fill))
    whole[_stretches(selection.lengths, fill=True)] = selection.fill
    return whole


def _type_for(values: Array, fill: int) -> DTypeLike:
    both = np.promote_types(values.dtype, np.min_scalar_type(fill))
    return both if both.itemsize < 8 else np.int64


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


def _read_shapes(tensor: run_pb2.Tensor, batches: int) -> Array:
    return _read_int64(tensor.shapes).reshape(batches, tensor.dimensions)


def _split(whole: Array, shapes: Array, dtype: str) -> Iterator[Array]:
    size, cuts = _cuts(shapes.tobytes(), len(shapes))
    if size != len(whole):
        raise BatchwellError(f"The server sent {len(whole)} values for a tensor's {size} places.")
    wide = np.dtype(dtype)
    return (whole[part].reshape(shape).astype(wide) for part, shape in cuts)


def _leaves_out_little(selection: run_pb2.Selection) -> bool:
    lengths = _read_int64(selection.lengths)
    return bool(lengths[::2].sum() * 16 < lengths.sum())


def _split_with_holes(source: Array, tensor: run_pb2.Tensor, batches: int, dtype: str) -> Iterator[Array]:
    """A selection of nearly everything: each batch is its source, with the fill written at a few indices."""
    shapes, lengths = _read_shapes(tensor, batches), _read_int64(tensor.selection.lengths)
    gaps, sizes = lengths[::2], shapes.prod(axis=1)
    holes = np.repeat(np.cumsum(lengths)[::2] - np.cumsum(gaps), gaps) + np.arange(gaps.sum())
    stops = np.searchsorted(holes, np.cumsum(sizes))
    holes -= np.repeat(np.cumsum(sizes) - sizes, np.diff(stops, prepend=0))
    fill, ranges = tensor.selection.fill, itertools.pairwise([0, *stops.tolist()])
    for batch, (start, stop) in zip(_split(source, shapes, dtype), ranges, strict=True):
        batch.put(holes[start:stop], fill)
        yield batch


@functools.lru_cache(maxsize=8)  # Most tensors of a run have the same shapes.
def _cuts(packed_shapes: bytes, batches: int) -> tuple[int, list[tuple[slice, tuple[int, ...]]]]:
    """The size of a run's tensor, and each batch's part of it and shape."""
    shapes = np.frombuffer(packed_shapes, np.int64).reshape(batches, -1)
    stops = np.cumsum(shapes.prod(axis=1)).tolist()
    return stops[-1], list(zip(map(slice, [0, *stops], stops), map(tuple, shapes.tolist()), strict=True))


def _split_intervals(tensor: run_pb2.Tensor, shapes: Array) -> Iterator[Intervals]:
    keys = shapes[:, -1].tolist()
    shapes[:, -1] = 1
    firsts = _split(_expand_ramps(tensor.intervals.firsts), shapes, "int32")
    stops = _split(_expand_ramps(tensor.intervals.stops), shapes, "int32")
    return map(Intervals, firsts, stops, keys, itertools.repeat(tensor.dtype))
