"""A packet that is ready for the wire, and its form in the cache."""

import struct
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from batchwell.v1.service_pb2 import PixelPiece, StreamBatchesResponse

# A cached packet is its message, its end position, and this trailer. The trailer holds the position's size in
# bytes, and the numbers of tokens and of pads.
_TRAILER = struct.Struct("<IQQ")
_PIECE_BYTES = 1 << 20
# A wire type of protobuf.
_LENGTH_DELIMITED = 2


class Packet(NamedTuple):
    # A serialized `StreamBatchesResponse`.
    message: bytes
    # The position at which the next packet starts. It is empty if the epoch is over.
    end: bytes
    tokens: int
    pads: int
    # The pixels of each image. A packet with images is not cached.
    pixels: Sequence[bytes | memoryview] = ()

    def messages(self) -> Iterator[bytes]:
        """Yield the messages to send: first the pixels in pieces, and then the packet itself."""
        total, offset = sum(map(len, self.pixels)), 0
        for image in self.pixels:
            for start in range(0, len(image), _PIECE_BYTES):
                yield _pixel_message(total, offset + start, memoryview(image)[start : start + _PIECE_BYTES])
            offset += len(image)
        yield self.message


def _pixel_message(total: int, offset: int, data: memoryview) -> bytes:
    """Serialize a response with a `PixelPiece`. This copies the pixels once, and protobuf would five times.

    >>> piece = PixelPiece(total=900, offset=300, data=bytes(200))
    >>> expected = StreamBatchesResponse(pixel_piece=piece).SerializeToString()
    >>> _pixel_message(900, 300, memoryview(piece.data)) == expected
    True
    """
    head = PixelPiece(total=total, offset=offset).SerializeToString()
    head += _field_start(PixelPiece.DATA_FIELD_NUMBER, len(data))
    return _field_start(StreamBatchesResponse.PIXEL_PIECE_FIELD_NUMBER, len(head) + len(data)) + head + data


def _field_start(number: int, size: int) -> bytes:
    """What protobuf writes before a field of `size` bytes: its tag and its size, at 7 bits per byte."""
    encoded = bytearray()
    for value in (number << 3 | _LENGTH_DELIMITED, size):
        while value > 0x7F:
            encoded.append(value & 0x7F | 0x80)
            value >>= 7
        encoded.append(value)
    return bytes(encoded)


def dump_packet(packet: Packet) -> bytes:
    return b"".join([packet.message, packet.end, _TRAILER.pack(len(packet.end), packet.tokens, packet.pads)])


def load_packet(stored: memoryview) -> Packet:
    """
    >>> load_packet(memoryview(dump_packet(Packet(b"batches", b"there", 7, 1))))
    Packet(message=b'batches', end=b'there', tokens=7, pads=1, pixels=())
    """
    size, tokens, pads = _TRAILER.unpack(stored[-_TRAILER.size :])
    border = len(stored) - _TRAILER.size - size
    return Packet(bytes(stored[:border]), bytes(stored[border : border + size]), tokens, pads)
