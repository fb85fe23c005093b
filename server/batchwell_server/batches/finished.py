"""A run that is ready for the wire, and its form in the cache."""

import struct
from typing import NamedTuple

# After the message and the end position: the position's size, the tokens and the pads.
_TRAILER = struct.Struct("<IQQ")


class FinishedRun(NamedTuple):
    # A serialized `StreamBatchesResponse`.
    message: bytes
    # The position at which the next run starts. Empty: the epoch is over.
    end: bytes
    tokens: int
    pads: int


def dump_run(run: FinishedRun) -> bytes:
    return b"".join([run.message, run.end, _TRAILER.pack(len(run.end), run.tokens, run.pads)])


def load_run(stored: memoryview) -> FinishedRun:
    """
    >>> load_run(memoryview(dump_run(FinishedRun(b"batches", b"there", 7, 1))))
    FinishedRun(message=b'batches', end=b'there', tokens=7, pads=1)
    """
    size, tokens, pads = _TRAILER.unpack(stored[-_TRAILER.size :])
    border = len(stored) - _TRAILER.size - size
    return FinishedRun(bytes(stored[:border]), bytes(stored[border : border + size]), tokens, pads)
