"""A place in the stream. Users keep positions in checkpoints, so every release must read these formats.

Version 1 is of the legacy order, and its cursors end before `offsets`. Version 2 is of the other orders.
"""

import zlib
from typing import Annotated

import msgspec
from msgspec.structs import astuple

from batchwell.errors import SpecError
from batchwell_server.core.randomness import derive
from batchwell_server.core.spec import Spec
from batchwell_server.orders.order import WindowId
from batchwell_server.steps.mixture import window_halvings

MAX_COUNT = 1 << 48

_VERSIONS = (1, 2)
_FIELDS_IN_VERSION_1 = 7

_Count = Annotated[int, msgspec.Meta(ge=0, le=MAX_COUNT)]


class Cursor(msgspec.Struct, frozen=True, array_like=True):
    """The next row of one source."""

    epoch: _Count = 0
    group: _Count = 0
    window: _Count = 0
    row: _Count = 0
    # `WindowFacts.digest`, or 0 to take the window as it is.
    digest: int = 0
    # Rows that the open step still needed when this window began, and the rows of a step at that time.
    # `step_rows` is 0 until then.
    lead: _Count = 0
    step_rows: _Count = 0
    # `WindowId.offsets`.
    offsets: bytes = b""
    # In a mixture: what sets the source's randomness apart, and how often its window is halved.
    # They follow from its name and its weight when it starts, and are kept so that both can change.
    salt: _Count = 0
    halvings: _Count = 0

    @property
    def at(self) -> WindowId:
        return WindowId(self.epoch, self.group, self.window, self.offsets)

    def at_start_of(self, at: WindowId) -> "Cursor":
        return Cursor(
            at.epoch, at.group, at.window, offsets=at.offsets, salt=self.salt, halvings=self.halvings
        )


class Position(msgspec.Struct, frozen=True, array_like=True):
    # The number of the next step.
    step: _Count
    # One for each source, in the order of their names.
    cursors: tuple[Cursor, ...]
    # How often the mixture has drawn on each source.
    draws: tuple[_Count, ...]


_decoder = msgspec.msgpack.Decoder(Position)


def start_of(epoch: int, spec: Spec) -> Position:
    cursors = [Cursor(epoch)] * len(spec.sources)
    if len(cursors) > 1 and not spec.is_legacy:
        salts = [derive(0, source.name) >> 32 for source in spec.sources]
        halvings = window_halvings([source.weight for source in spec.sources])
        cursors = [Cursor(epoch, salt=salt, halvings=n) for salt, n in zip(salts, halvings, strict=True)]
    return Position(0, tuple(cursors), (0,) * len(cursors))


def dump_position(position: Position, spec: Spec) -> bytes:
    """A version byte, the position as MessagePack, and the CRC-32 of both."""
    if spec.is_legacy:
        cursors = [astuple(cursor)[:_FIELDS_IN_VERSION_1] for cursor in position.cursors]
        body = b"\1" + msgspec.msgpack.encode((position.step, cursors, position.draws))
    else:
        body = b"\2" + msgspec.msgpack.encode(position)
    return body + zlib.crc32(body).to_bytes(4, "little")


def load_position(data: bytes, sources: int) -> Position:
    body, checksum = data[:-4], data[-4:]
    if not body or zlib.crc32(body).to_bytes(4, "little") != checksum:
        raise damaged_position()
    if body[0] not in _VERSIONS:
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
