"""A packet that is ready for the wire, and its form in the cache."""

import struct
from typing import NamedTuple

# After the message and the end position: the position's size, the tokens and the pads.
_TRAILER = struct.Struct("<IQQ")


class Packet(NamedTuple):
    # A serialized `StreamBatchesResponse`.
    message: bytes
    # The position at which the next packet starts. Empty: the epoch is over.
    end: bytes
    tokens: int
    pads: int


def dump_packet(packet: Packet) -> bytes:
    return b"".join([packet.message, packet.end, _TRAILER.pack(len(packet.end), packet.tokens, packet.pads)])


def load_packet(stored: memoryview) -> Packet:
    """
    >>> load_packet(memoryview(dump_packet(Packet(b"batches", b"there", 7, 1))))
    Packet(message=b'batches', end=b'there', tokens=7, pads=1)
    """
    size, tokens, pads = _TRAILER.unpack(stored[-_TRAILER.size :])
    border = len(stored) - _TRAILER.size - size
    return Packet(bytes(stored[:border]), bytes(stored[border : border + size]), tokens, pads)
