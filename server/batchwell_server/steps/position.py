"""A place in the stream. Users keep positions in checkpoints, so every release must read these formats.

Version 1 is of the legacy order. It ends after `draws`, and its cursors end before `offsets`. Version 2 is of
the other orders.
"""

import zlib
from collections.abc import Sequence
from fractions import Fraction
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
_MOST_HALVINGS = 6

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
    # What the source has given to the stream. `passes` counts those before the open one.
    tokens: _Tokens = 0
    examples: _Count = 0
    passes: _Amount = 0.0
    # Estimates of the share of the open pass that lies before the window, and before the row.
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

    # The tokens at which those weights began.
    since: _Tokens = 0
    # For each source, or empty for all 0. With weights: the draws that it was behind its share then.
    # With `epochs`: `Order.time` when the sources last changed, from which all are spread over what is left.
    credits: tuple[_Amount, ...] = ()


class Parked(msgspec.Struct, frozen=True, array_like=True):
    """A source that was taken out of the mixture, in case it comes back."""

    name: str
    # Of its entries in the fingerprint, bar its weight and its epochs.
    digest: str
    epochs: float | None
    cursor: SourceCursor


class Position(msgspec.Struct, frozen=True, array_like=True):
    # The number of the next step.
    step: _Count
    # One for each source, in the order of their names.
    cursors: tuple[SourceCursor, ...]
    # What the mixture has drawn from each source since `balance.since`: tokens under weight_by="tokens", and
    # else rows, or steps where it takes those whole.
    draws: tuple[_Tokens, ...]
    balance: Balance = Balance()
    parked: tuple[Parked, ...] = ()
    # Of the sources that are no longer in the mixture.
    other_tokens: _Tokens = 0

    @property
    def tokens(self) -> int:
        return self.other_tokens + sum(cursor.tokens for cursor in self.cursors)

    def epoch(self, has_epochs: bool) -> int:
        return min(cursor.epoch for cursor in self.cursors) // (PASSES_PER_EPOCH if has_epochs else 1)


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
    """How often each source's `shuffle_window` is halved: to between two and four times its share.

    The windows of all sources then last about equally many steps, and their memory has a limit. A share
    counts as at least an equal one, because a later stage may raise it.

    >>> window_halvings([70, 20, 3, 3, 2, 1, 1, 0])
    [0, 1, 2, 2, 2, 2, 2, 2]
    """
    total = sum(exact := list(map(Fraction, weights)), Fraction())
    counted = (max(weight, total / len(exact)) for weight in exact)
    return [min(max((total // (2 * weight)).bit_length() - 1, 0), _MOST_HALVINGS) for weight in counted]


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
