"""Memory for a stream's tensors, used again once the trainer has let go of it.

Fresh memory costs a page fault for every 4 KiB, which is several times the work of filling it.
"""

import weakref
from collections import defaultdict, deque
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

_SMALLEST_REUSED = 1 << 16
_SPARES_OF_A_SIZE = 12


class Buffers:
    def __init__(self) -> None:
        self._spare: defaultdict[int, deque[NDArray[np.uint8]]] = defaultdict(
            lambda: deque(maxlen=_SPARES_OF_A_SIZE)
        )

    def empty(self, count: int, dtype: DTypeLike) -> NDArray[Any]:
        """As `np.empty`. The memory comes back when the array and all its views and tensors are gone."""
        size = count * np.dtype(dtype).itemsize
        if size < _SMALLEST_REUSED:
            return np.empty(count, dtype)
        capacity = 1 << (size - 1).bit_length()
        spare = self._spare[capacity]
        memory = spare.pop() if spare else np.empty(capacity, np.uint8)
        # Through a memoryview, so that numpy makes views refer to `array` and not straight to `memory`.
        array = np.frombuffer(memory.data, dtype, count)
        weakref.finalize(array, _give_back, weakref.ref(spare), memory)
        return array


def _give_back(spare: "weakref.ref[deque[NDArray[np.uint8]]]", memory: NDArray[np.uint8]) -> None:
    if (alive := spare()) is not None:
        alive.append(memory)
