"""`pixel_values` from the bytes that they travel as: each byte is looked up in its channel's table."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from batchwell._expand.buffers import large_array
from batchwell._expand.encodings import Array, PixelBytes

# So many values are looked up at once, which keeps numpy's copy of the indices in the processor's cache.
_VALUES_AT_ONCE = 1 << 15


def restore_pixels(pixels: PixelBytes) -> Array:
    """On the CPU."""
    _, channels, size = pixels.data.shape
    whole = large_array(math.prod(pixels.shape), np.float32).reshape(-1, channels, pixels.frames, size)
    # Two bytes at a time halve the lookups. It takes channels of an even size.
    in_pairs = size % 2 == 0
    tables = _pair_tables(pixels.table.tobytes()) if in_pairs else pixels.table
    look_up = _look_up_small_units if channels * size <= _VALUES_AT_ONCE else _look_up_large_units
    for source, target, zeros in _stretches(pixels):
        data, values = pixels.data[source], whole[target]
        if in_pairs:
            data, values = data.view("<u2"), values.view("<u8")
        look_up(tables, data, values)
        whole[zeros] = 0
    return whole.reshape(pixels.shape)


def restore_pixels_on_device(pixels: PixelBytes, place: Callable[[Any], torch.Tensor]) -> torch.Tensor:
    """`place` copies an array to the device, so only a byte for each value goes there."""
    data, table = place(pixels.data), place(pixels.table.copy())
    whole = table.new_zeros((sum(pixels.units), len(table), pixels.frames, data.shape[2]))
    for source, target, _ in _stretches(pixels):
        for channel in range(len(table)):
            whole[target, channel] = table[channel][data[source, channel, None].int()]
    return whole.view(pixels.shape)


def _stretches(pixels: PixelBytes) -> Iterator[tuple[slice, slice, slice]]:
    """For each stretch of units: where it is in the data and in the tensor, and the zeros that follow it."""
    read = written = 0
    for real, zeros in zip(pixels.units[::2], pixels.units[1::2], strict=True):
        stop = written + real
        yield slice(read, read + real), slice(written, stop), slice(stop, stop + zeros)
        read, written = read + real, stop + zeros


@functools.lru_cache(maxsize=4)
def _pair_tables(table: bytes) -> Array:
    singles = np.frombuffer(table, "<u4").reshape(-1, 256).astype("<u8")
    pairs: Array = singles[:, :, None] << 32 | singles[:, None, :]
    return pairs.reshape(len(singles), -1)


def _look_up_small_units(tables: Array, data: Array, values: Array) -> None:
    """Look up all channels of many units at once, so that `values` is written from start to end.

    `data` is `[units, channels, size]`, and `values` is `[units, channels, frames, size]`.
    """
    units, channels, size = data.shape
    step = _VALUES_AT_ONCE // (channels * size)
    for unit in range(0, units, step):
        part = data[unit : unit + step]
        found = np.empty((channels, len(part), size), tables.dtype)
        for channel, table in enumerate(tables):
            table.take(part[:, channel], out=found[channel], mode="wrap")
        values[unit : unit + step] = found.swapaxes(0, 1)[:, :, None]


def _look_up_large_units(tables: Array, data: Array, values: Array) -> None:
    """Look up one channel of one unit at a time, straight into `values`."""
    for unit, channel, frame in np.ndindex(values.shape[:3]):
        for start in range(0, data.shape[2], _VALUES_AT_ONCE):
            part = slice(start, start + _VALUES_AT_ONCE)
            tables[channel].take(
                data[unit, channel, part], out=values[unit, channel, frame, part], mode="wrap"
            )
