"""A packet's encodings to numpy arrays. Each tensor is expanded once for the whole packet, and then sliced.

The expansion stays in narrow integers, and a batch is widened only when it is needed. A whole packet in int64
would outgrow the processor's cache, and be held in memory by any one of its batches.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from operator import methodcaller
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from batchwell._expand.buffers import large_array
from batchwell.errors import BatchwellError
from batchwell.v1 import run_pb2

Array = NDArray[Any]
# What becomes of a tensor's values, such as torch tensors of its arrays.
Convert = Callable[[run_pb2.Tensor, Iterator[Any]], Iterator[Any]]

NO_PIXELS = np.zeros(0, np.uint8)

# Below this mean length, as in the labels of `mlm`, stretches are placed faster by index than by a mask.
_SHORT_STRETCH = 16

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


class PixelBytes(NamedTuple):
    """`pixel_values` before they are looked up. See `Pixels` in run.proto."""

    data: Array  # uint8 [units, 3, values]
    table: Array  # float32 [3, 256]
    units: list[int]
    shape: Sequence[int]
    frames: int = 1


def expand_packet(
    packet: run_pb2.Run, convert: Convert = lambda _, values: values, pixel_data: Array = NO_PIXELS
) -> dict[str, Iterator[Any]]:
    """For each key, its value in each batch in turn: an array, an int, a bool, `Intervals` or `PixelBytes`.

    Each array is new, except that a key which is the `same_as` another has that one's. `pixel_data` is
    what came before the packet.
    """
    batches = len(packet.steps)
    wholes: dict[str, Array] = {}
    values: dict[str, Iterator[Any]] = {}
    for tensor in packet.tensors if batches else ():
        if first := tensor.same_as:
            values[first], values[tensor.name] = itertools.tee(values[first])
        elif tensor.HasField("pixels"):
            values[tensor.name] = convert(tensor, iter([_pixel_bytes(tensor, pixel_data)]))
        else:
            values[tensor.name] = convert(tensor, _expand_tensor(tensor, batches, wholes))
    return values


def absent_keys(packet: run_pb2.Run) -> dict[int, list[str]]:
    """By the index of a batch: the keys that `expand_packet` gives it, and that it is not to have."""
    absent: dict[int, list[str]] = {}
    for tensor in packet.tensors:
        for batch in tensor.absent:
            absent.setdefault(batch, []).append(tensor.name)
    return absent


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


def read_floats(floats: run_pb2.Floats) -> Array:
    values = np.frombuffer(floats.data, "<f4")
    return values.repeat(_read_int64(floats.repeats)) if floats.HasField("repeats") else values


def _read_int64(integers: run_pb2.Integers) -> Array:
    return read_integers(integers).astype(np.int64)


def _expand_tensor(tensor: run_pb2.Tensor, batches: int, wholes: dict[str, Array]) -> Iterator[Any]:
    """`wholes` keeps the packet's tensors unsplit, for a selection to draw on."""
    dtype, encoding = _NUMPY_TYPES.get(tensor.dtype), tensor.WhichOneof("encoding")
    if dtype is None or encoding is None:
        raise BatchwellError(f'"{tensor.name}" came in a form that this client lacks. Upgrade batchwell.')
    match encoding:
        case "intervals":
            return _split_intervals(tensor, batches)
        case "selection":
            return _split_selection(
                tensor, wholes[tensor.selection.tensor], _places_of(tensor, batches), dtype
            )
        case "ramps" if batches == 1 and tensor.dimensions > 2:
            return iter([_fill_ramps(tensor.ramps, dtype).reshape(_places_of(tensor, 1).shapes[0])])
        case "ramps":
            whole = _expand_ramps(tensor.ramps)
        case "scatter":
            whole = _expand_scatter(tensor.scatter)
        case "floats":
            whole = read_floats(tensor.floats)
        case _:
            whole = read_integers(tensor.integers)
    wholes[tensor.name] = whole
    if tensor.dtype.startswith("python"):
        plain: list[int] = whole.astype(dtype).tolist()
        return iter(plain)
    return _split(whole, _places_of(tensor, batches), dtype)


def _pixel_bytes(tensor: run_pb2.Tensor, data: Array) -> PixelBytes:
    pixels, [shape] = tensor.pixels, _places_of(tensor, 1).shapes
    units = read_integers(pixels.units).tolist()
    if len(data) != (expected := sum(units[::2]) * pixels.unit_size):
        raise BatchwellError(f"The server sent {len(data)} bytes of pixels for a tensor's {expected}.")
    table = read_floats(pixels.table).reshape(3, 256)
    return PixelBytes(data.reshape(-1, 3, pixels.unit_size // 3), table, units, shape, pixels.frames)


def _expand_scatter(scatter: run_pb2.Scatter) -> Array:
    values, lengths = read_integers(scatter.values), _read_int64(scatter.lengths)
    if not np.count_nonzero(lengths[::2]):
        return values
    whole = np.full(lengths.sum(), scatter.fill, _type_for(values, scatter.fill))
    if len(values) < _SHORT_STRETCH * len(lengths) // 2:
        places = lengths[:-1:2].cumsum().repeat(lengths[1::2])
        whole[places + np.arange(len(places))] = values
    else:
        whole[_is_kept(lengths)] = values
    return whole


def _type_for(values: Array, fill: int) -> DTypeLike:
    both = np.promote_types(values.dtype, np.min_scalar_type(fill))
    return both if both.itemsize < 8 else np.int64


def _is_kept(lengths: Array) -> Array:
    """For each place: False in the stretches of fill, and True in those between them."""
    flags = np.zeros(len(lengths), bool)
    flags[1::2] = True
    return flags.repeat(lengths)


def _expand_ramps(ramps: run_pb2.Ramps) -> Array:
    """In the narrowest type that holds the values. Sums on the way may wrap around, and come out right."""
    lengths, slopes = _read_int64(ramps.lengths), read_integers(ramps.slopes).astype(bool)
    if not (rising := np.count_nonzero(slopes)):
        return read_integers(ramps.firsts).repeat(lengths)
    stops = _read_int64(ramps.firsts) + slopes * lengths
    narrow = np.min_scalar_type(stops.max())
    values: Array = (stops - slopes * lengths.cumsum()).astype(narrow).repeat(lengths)
    indices = _count_up(1 << len(values).bit_length(), narrow)[: len(values)]
    values += indices if rising == len(slopes) else slopes.astype(narrow).repeat(lengths) * indices
    return values


def _fill_ramps(ramps: run_pb2.Ramps, dtype: str) -> Array:
    """For a few long stretches, as in a mask of pixels."""
    lengths, firsts, slopes = (
        read_integers(one).tolist() for one in (ramps.lengths, ramps.firsts, ramps.slopes)
    )
    whole = large_array(sum(lengths), dtype)
    for stop, length, first, slope in zip(
        itertools.accumulate(lengths), lengths, firsts, slopes, strict=True
    ):
        whole[stop - length : stop] = np.arange(first, first + length) if slope else first
    return whole


@functools.lru_cache(maxsize=4)
def _count_up(count: int, dtype: DTypeLike) -> Array:
    return np.arange(count).astype(dtype)


class _Places(NamedTuple):
    """Where each batch lies in a packet's tensor."""

    shapes: list[tuple[int, ...]]
    borders: list[int]
    # None if all batches have one shape.
    slices: list[slice] | None

    @classmethod
    def of(cls, shapes: Array) -> "_Places":
        listed = list(map(tuple, shapes.tolist()))
        borders = [0, *itertools.accumulate(map(math.prod, listed))]
        alike = listed.count(listed[0]) == len(listed)
        return cls(listed, borders, None if alike else list(map(slice, borders, borders[1:])))


def _places_of(tensor: run_pb2.Tensor, batches: int) -> _Places:
    return _read_places(tensor.shapes.width, tensor.shapes.data, batches, tensor.dimensions)


@functools.lru_cache(maxsize=8)  # Most tensors of a packet have the same shapes.
def _read_places(width: int, data: bytes, batches: int, dimensions: int) -> _Places:
    return _Places.of(read_integers(run_pb2.Integers(width=width, data=data)).reshape(batches, dimensions))


def _split(whole: Array, places: _Places, dtype: str) -> Iterator[Array]:
    shapes, borders, slices = places
    if borders[-1] != len(whole):
        raise BatchwellError(f"The server sent {len(whole)} values for a tensor's {borders[-1]} places.")
    parts: Iterable[Array]
    if slices is None:
        parts = whole.reshape(len(shapes), *shapes[0])
    else:
        parts = map(np.ndarray.reshape, map(whole.__getitem__, slices), shapes)
    return map(methodcaller("astype", np.dtype(dtype)), parts)


def _split_selection(tensor: run_pb2.Tensor, source: Array, places: _Places, dtype: str) -> Iterator[Array]:
    lengths, fill = _read_int64(tensor.selection.lengths), tensor.selection.fill
    gaps = lengths[::2]
    if (missing := gaps.sum()) * 16 >= len(source):
        whole = np.full(len(source), fill, _type_for(source, fill))
        np.copyto(whole, source, casting="unsafe", where=_is_kept(lengths))
        return _split(whole, places, dtype)

    # Nearly everything is selected: each batch is its source, with the fill written at a few indices.
    holes = (lengths.cumsum()[::2] - gaps.cumsum()).repeat(gaps) + np.arange(missing)
    borders = np.array(places.borders)
    firsts = holes.searchsorted(borders)
    holes -= borders[:-1].repeat(firsts[1:] - firsts[:-1])

    def with_holes(batch: Array, start: int, stop: int) -> Array:
        batch.put(holes[start:stop], fill)
        return batch

    return map(with_holes, _split(source, places, dtype), firsts.tolist(), firsts[1:].tolist())


def _split_intervals(tensor: run_pb2.Tensor, batches: int) -> Iterator[Intervals]:
    shapes = _read_int64(tensor.shapes).reshape(batches, tensor.dimensions)
    keys = shapes[:, -1].tolist()
    shapes[:, -1] = 1
    places = _Places.of(shapes)
    firsts = _split(_expand_ramps(tensor.intervals.firsts), places, "int32")
    stops = _split(_expand_ramps(tensor.intervals.stops), places, "int32")
    return map(Intervals, firsts, stops, keys, itertools.repeat(tensor.dtype))
