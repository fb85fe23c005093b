"""A place in the stream. Users keep positions in checkpoints, so every release must read this format."""

import zlib
from typing import Annotated

import msgspec

from batchwell.errors import SpecError
from batchwell_server.windows.order import WindowId

POSITION_VERSION = 1
MAX_COUNT = 1 << 48

_Count = Annotated[int, msgspec.Meta(ge=0, le=MAX_COUNT)]


class Cursor(msgspec.Struct, frozen=True, array_like=True):
    """The next row of one source."""

    epoch: _Count = 0
    group: _Count = 0
    window: _Count = 0
    row: _Count = 0
    # `Window.digest`, or 0 to take the window as it is.
    digest: int = 0
    # What `Window.row_order` got when the window was entered. No rows a step: it hasn't been entered yet.
    lead: _Count = 0
    step_rows: _Count = 0

    @property
    def at(self) -> WindowId:
        return WindowId(self.epoch, self.group, self.window)


class Position(msgspec.Struct, frozen=True, array_like=True):
    # The number of the next step.
    step: _Count
    # One a source, in the order of their names.
    cursors: tuple[Cursor, ...]
    # How often the mixture has drawn on each source.
    draws: tuple[_Count, ...]


_decoder = msgspec.msgpack.Decoder(Position)


def start_of(epoch: int, sources: int) -> Position:
    return Position(0, (Cursor(epoch),) * sources, (0,) * sources)


def dump_position(position: Position) -> bytes:
    """A version byte, the position as MessagePack, and the CRC-32 of both."""
    body = bytes([POSITION_VERSION]) + msgspec.msgpack.encode(position)
    return body + zlib.crc32(body).to_bytes(4, "little")


def load_position(data: bytes, sources: int) -> Position:
    body, checksum = data[:-4], data[-4:]
    if not body or zlib.crc32(body).to_bytes(4, "little") != checksum:
        raise damaged_position()
    if body[0] != POSITION_VERSION:
        raise SpecError("The state was saved by a newer batchwell than this server's. Upgrade the server.")
    try:
        position = _decoder.decode(body[1:])
    except msgspec.DecodeError as error:
        raise damaged_position() from error
    if not len(position.cursors) == len(position.draws) == sources:
        raise damaged_position()
    return position


def damaged_position() -> SpecError:
    return SpecError("The state's position is damaged. Load a state exactly as state_dict() gave it.")
