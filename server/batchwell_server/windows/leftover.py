"""Finds the undelivered examples of a window that was partly delivered before the spec or a file changed.

The spec may have had another `max_length` or layout. In this module, "given" means delivered to the trainer.
"""

import zlib
from typing import Annotated

import msgspec
import numpy as np
import xxhash

from batchwell.errors import SpecError
from batchwell_server.core.arrays import Ints, sum_each
from batchwell_server.core.examples import Examples, concatenate
from batchwell_server.orders.order import Order, WindowId

# The limit on changes within one window. Each change means that the window is laid out once more.
MOST_CHANGES = 8
# Keys of `Examples.values` that are used while an earlier layout is rebuilt. `WHOLE` is an example's index
# before `Task.fit`, and `PIECE` its index after it. `OFFSET` is the number of that piece's tokens that come
# before this part of it, where the layout has cut the piece across rows.
WHOLE, PIECE, OFFSET = "whole", "piece", "offset"
# Two more such keys. `FIRST` is an example's index in the window's content, and `SKIP` is the number of
# tokens that are missing from its start.
FIRST, SKIP = "first", "skip"
_MAX_UNPACKED_BYTES = 16 << 20

_Count = Annotated[int, msgspec.Meta(ge=0, le=1 << 48)]


class Cutting(msgspec.Struct, frozen=True, omit_defaults=True):
    """The keywords that decide how the same tokens become rows."""

    max_length: _Count
    overlong: str = ""
    layout: str = "pad"
    align_examples: _Count = 1


class Given(msgspec.Struct, frozen=True, array_like=True, tag=0):
    """The rows that were delivered under one layout of a window.

    Users keep these in checkpoints, as `WindowId.given`.
    """

    cutting: Cutting
    # `Order.sample`.
    sample: Annotated[float, msgspec.Meta(ge=0, le=1)]
    # `rows` is `SourceCursor.row`. The other three are the cursor's fields of the same names.
    rows: _Count
    digest: int
    lead: _Count
    step_rows: Annotated[int, msgspec.Meta(ge=1, le=1 << 48)]


class Rest(msgspec.Struct, frozen=True, array_like=True, tag=1):
    """Replaces a `Given` whose layout can't be rebuilt because a file has changed."""

    # Both are compressed with zlib. `begun` has one bit per example, which is set if any of it was delivered.
    # `stretches` describes the undelivered ranges of those examples with three arrays of 32-bit numbers: the
    # example's index, the range's first token, and its length.
    begun: bytes
    stretches: bytes
    # The result of `digest_as_read`, or 0 to accept the window without a check.
    digest: int


_decoder = msgspec.msgpack.Decoder(Annotated[list[Given | Rest], msgspec.Meta(max_length=MOST_CHANGES)])


def load_given(data: bytes) -> list[Given | Rest]:
    try:
        given: list[Given | Rest] = _decoder.decode(data) if data else []
    except msgspec.DecodeError as error:
        raise _damaged() from error
    return given


def dump_given(given: list[Given | Rest]) -> bytes:
    return msgspec.msgpack.encode(given) if given else b""


def with_offsets(laid_out: Examples) -> Examples:
    pieces, starts = laid_out.values[PIECE], laid_out.tokens.starts
    firsts = np.full(pieces.max() + 1, starts.max())
    np.minimum.at(firsts, pieces, starts)
    return laid_out.with_values(**{OFFSET: starts - firsts[pieces]})


def leftover(whole: Examples, given: Examples, waiting: Examples) -> Examples:
    """Return the examples of which nothing was delivered, and the undelivered pieces of the others.

    `given` and `waiting` are the delivered and undelivered pieces of `whole`. Each piece has the index of its
    example in `values[WHOLE]`.
    """
    is_begun = np.zeros(len(whole), bool)
    is_begun[given.values[WHOLE]] = True
    pieces = waiting.take(is_begun[waiting.values[WHOLE]])
    if not len(pieces):
        return whole.take(~is_begun)
    # Splitting returns views of the same columns, so adjacent pieces form one range of their example.
    pieces = pieces.take(np.argsort(pieces.tokens.starts))
    owners, starts, lengths = pieces.values[WHOLE], pieces.tokens.starts, pieces.tokens.lengths
    firsts = np.flatnonzero(np.r_[True, (np.diff(owners) != 0) | (np.diff(starts) != lengths[:-1])])
    joined = sum_each(lengths, np.diff(firsts, append=len(pieces)))
    owners = owners[firsts]
    stretches = _narrow(whole.take(owners), starts[firsts] - whole.tokens.starts[owners], joined)
    return concatenate([whole.take(~is_begun), stretches])


def only_rest(whole: Examples, rest: Rest) -> Examples:
    try:
        begun, packed = (
            zlib.decompressobj().decompress(one, _MAX_UNPACKED_BYTES) for one in (rest.begun, rest.stretches)
        )
        owners, skips, lengths = np.frombuffer(packed, "<u4").reshape(3, -1).astype(np.int64)
    except (ValueError, zlib.error) as error:
        raise _damaged() from error
    untouched = whole.take(np.unpackbits(np.frombuffer(begun + b"\0", np.uint8), count=len(whole)) == 0)
    if len(whole.parts) != 1 or not (fits := owners < len(whole)).any():
        return untouched
    fits[fits] = (skips + lengths)[fits] <= whole.tokens.lengths[owners[fits]]
    return concatenate([untouched, _narrow(whole.take(owners[fits]), skips[fits], lengths[fits])])


def digest_as_read(examples: Examples) -> int:
    lengths = (part.lengths.astype("<i8").tobytes() for part in examples.parts)
    return xxhash.xxh3_64_intdigest(b"".join(lengths)) or 1


def _narrow(examples: Examples, skips: Ints, lengths: Ints) -> Examples:
    narrowed = examples.with_parts(examples.tokens.narrow(skips, lengths))
    return narrowed.with_values(**{SKIP: examples.values[SKIP] + skips})


def _damaged() -> SpecError:
    return SpecError("The state's position is damaged. Load it as state_dict() gave it.")


def data_changed(order: Order, at: WindowId) -> SpecError:
    """Return the error for a window whose digest differs from the one in the position."""
    return SpecError(
        f"The data has changed since this position was reached, though not in size: see "
        f"{order.name_files(at)}. Restore it (and ignore, if you changed that), or go on with "
        'load_state_dict(state, allow=["files"]), or strict=False.'
    )
