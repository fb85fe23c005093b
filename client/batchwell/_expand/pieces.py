"""The pixels of a packet, which come before it in pieces."""

import numpy as np

from batchwell._expand.buffers import large_array
from batchwell._expand.encodings import NO_PIXELS, Array
from batchwell.v1.service_pb2 import PixelPiece


class PixelPieces:
    def __init__(self) -> None:
        self._data, self._filled = NO_PIXELS, 0

    def add(self, piece: PixelPiece) -> None:
        if not piece.offset:
            self._data, self._filled = large_array(piece.total, np.uint8), 0
        data = np.frombuffer(piece.data, np.uint8)
        self._data[self._filled : self._filled + len(data)] = data
        self._filled += len(data)

    def take(self) -> Array:
        data, self._data, self._filled = self._data[: self._filled], NO_PIXELS, 0
        return data
