"""A place in the stream. Users keep positions in checkpoints, so every release must read these formats.

Version 1 is for the legacy order. It has the fields of `Position` up to `draws`, and those of `SourceCursor`
before `offsets`. Version 2 is for the other orders, and has all fields.
"""

import zlib
from collections.abc import Callable, Sequence
from fractions import Fraction
from operator import attrgetter
from typing import Annotated

import msgspec
from msgspec.structs import astuple, replace

from batchwell.errors import SpecError
from batchwell_server.core.randomness import derive
from batchwell_server.core.spec import Spec
from batchwell_server.orders.order import WindowId
from batchwell_server.orders.passes import PASSES_PER_EPOCH

MAX_COUNT = 1 << 48

_VERSIONS = (1, 2)
_FIELDS_IN_VERSION_1 = 7
_MAX_HALVINGS = 6

_Count = Annotated[int, msgspec.Meta(ge=0, le=MAX_COUNT)]
_Tokens = Annotated[int, msgspec.Meta(ge=0, le=1 << 56)]
_Share = Annotated[float, msgspec.Meta(ge=0, le=1)]
_Amount = Annotated[float, msgspec.Meta(ge=-1e18, le=1e18)]


class SourceCursor(msgspec.Struct, frozen=True, array_like=True):
    """The next row of one source."""

    # The number of the pass.
    epoch: _Count = 0
    group: _Count = 0
    window: _Count = 0
    row: _Count = 0
    # `WindowFacts.digest`, or 0 to accept the window without a check.
    digest: int = 0
    # Rows that the open step still needed when this window began, and the rows of a step at that time.
    # `step_rows` is 0 until then.
    lead: _Count = 0
    step_rows: _Count = 0
    # `WindowId.offsets`.
    offsets: bytes = b""
    # In a mixture: the salt of the source's random key, and how often its window size is halved. They follow
    # from its name and weight when it starts, and are stored so that the name and the weight can change
    # later.
    salt: _Count = 0
    halvings: _Count = 0
    # What the source has delivered. `passes` counts the passes before the current one.
    tokens: _Tokens = 0
    examples: _Count = 0
    passes: _Amount = 0.0
    # Estimates of the share of the current pass that lies before the window, and before the row.
    entered: _Share = 0.0
    reached: _Share = 0.0
    # `WindowId.given`.
    given: bytes = b""

    @property
    def at(self) -> WindowId:
        return WindowId(self.epoch, self.group, self.window, self.offsets, self.given)

    def at_start_of(self, at: WindowId) -> "SourceCursor":
        return replace(self, **msgspec.structs.asdict(at), row=0, digest=0, lead=0, step_rows=0)


class Balance(msgspec.Struct, frozen=True, array_like=True):
    """What a mixture carries over from before its present weights."""

    # The token count at which the present weights began.
    since: _Tokens = 0
    # One per source, or empty if all are 0. With weights: how many draws the source was behind its share at
    # `since`. With `epochs`: its `Order.time` when the sources last changed. From there, each is spread
    # evenly over the rest of the epoch.
    credits: tuple[_Amount, ...] = ()


class Parked(msgspec.Struct, frozen=True, array_like=True):
    """A source that was taken out of the mixture, in case it comes back."""

    name: str
    # A digest of its entries in the fingerprint, except its weight and its epochs.
    digest: str
    epochs: float | None
    cursor: SourceCursor


class Position(msgspec.Struct, frozen=True, array_like=True):
    # The number of the next step.
    step: _Count
    # One for each source, in the order of their names.
    cursors: tuple[SourceCursor, ...]
    # What the mixture has drawn from each source since `balance.since`. The unit is tokens under
    # weight_by="tokens". Otherwise it is rows, or steps if each step comes from one source.
    draws: tuple[_Tokens, ...]
    balance: Balance = Balance()
    parked: tuple[Parked, ...] = ()
    # The tokens of sources that are no longer in the mixture.
    other_tokens: _Tokens = 0

    @property
    def tokens(self) -> int:
        return self.other_tokens + sum(cursor.tokens for cursor in self.cursors)

    def epoch(self, has_epochs: bool) -> int:
        return min(map(_epoch_of, self.cursors)) // (PASSES_PER_EPOCH if has_epochs else 1)


_epoch_of: Callable[[SourceCursor], int] = attrgetter("epoch")
_decoder = msgspec.msgpack.Decoder(Position)


def start_of(epoch: int, spec: Spec) -> Position:
    first = epoch * PASSES_PER_EPOCH if spec.has_epochs else epoch
    if first > MAX_COUNT:
        raise SpecError(f"The epoch is {epoch:,}. Pass one up to {MAX_COUNT // PASSES_PER_EPOCH:,}.")
    cursors = [SourceCursor(first)] * len(spec.sources)
    if len(cursors) > 1 and not spec.is_legacy:
        salts = [derive(0, source.name) >> 32 for source in spec.sources]
        halvings = window_halvings([source.weight for source in spec.sources])
        cursors = [
            SourceCursor(first, salt=salt, halvings=n) for salt, n in zip(salts, halvings, strict=True)
        ]
    return Position(0, tuple(cursors), (0,) * len(cursors))


def window_halvings(weights: Sequence[float]) -> list[int]:
    """How often to halve each source's `shuffle_window`, to end at two to four times the source's share.

    The windows of all sources then last for about the same number of steps, and their total memory is
    bounded. A small share counts as `1 / len(weights)`, because a later stage may raise it.

    >>> window_halvings([70, 20, 3, 3, 2, 1, 1, 0])
    [0, 1, 2, 2, 2, 2, 2, 2]
    """
    total = sum(exact := list(map(Fraction, weights)), Fraction())
    counted = (max(weight, total / len(exact)) for weight in exact)
    return [min(max((total // (2 * weight)).bit_length() - 1, 0), _MAX_HALVINGS) for weight in counted]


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
    if {len(position.cursors), len(position.draws), len(position.balance.credits) or sources} != {sources}:
        raise damaged_position()
    return position


def damaged_position() -> SpecError:
    return SpecError("The state's position is damaged. Load a state exactly as state_dict() gave it.")
