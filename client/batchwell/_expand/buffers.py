"""Large arrays in memory that earlier ones have left, as fresh pages cost more than filling them."""

import weakref
from collections import deque
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

# Enough for a batch's two large tensors and the bytes of its pixels, twice.
_KEPT = 6

# A deque's `append` and `popleft` are safe in any thread, and from the garbage collector.
_free: deque[NDArray[np.uint8]] = deque(maxlen=_KEPT)


def large_array(count: int, dtype: DTypeLike) -> NDArray[Any]:
    """As `np.empty`. Its memory is used again once no view or tensor of it is left."""
    size = count * np.dtype(dtype).itemsize
    buffer = _take(size)
    # Through a memoryview, this array and not the buffer is the base of all its views.
    array: NDArray[Any] = np.frombuffer(buffer.data, dtype, count)
    weakref.finalize(array, _free.append, buffer).atexit = False
    return array


def _take(size: int) -> NDArray[np.uint8]:
    for _ in range(len(_free)):
        try:
            buffer = _free.popleft()
        except IndexError:  # Another thread has taken it.
            break
        if size <= len(buffer) <= 4 * size:
            return buffer
        _free.append(buffer)
    # With room for a larger batch. Pages that are never written take no memory.
    return np.empty(2 * size, np.uint8)
