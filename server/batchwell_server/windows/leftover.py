"""What is left of a window that was partly given under another `max_length` or layout."""

from typing import Annotated

import msgspec
import numpy as np

from batchwell.errors import SpecError
from batchwell_server.core.arrays import sum_each
from batchwell_server.core.examples import Examples, concatenate
from batchwell_server.core.tokens import Tokens
from batchwell_server.orders.order import Order, WindowId

# Changes within one window, each of which costs another layout of it.
MOST_CHANGES = 8
# In `Examples.values`, while an earlier layout is made again: an example's index before and after `Task.fit`,
# and the tokens of that piece that a layout has put into earlier rows.
WHOLE, PIECE, OFFSET = "whole", "piece", "offset"

_Count = Annotated[int, msgspec.Meta(ge=0, le=1 << 48)]


class Cutting(msgspec.Struct, frozen=True, omit_defaults=True):
    """The keywords that decide how the same tokens become rows."""

    max_length: _Count
    overlong: str = ""
    layout: str = "pad"
    align_examples: _Count = 1


class Given(msgspec.Struct, frozen=True, array_like=True):
    """The first rows of one layout of a window. Users keep these in checkpoints, as `WindowId.given`."""

    cutting: Cutting
    # `Order.sample`.
    sample: Annotated[float, msgspec.Meta(ge=0, le=1)]
    # As in the cursor.
    rows: _Count
    digest: int
    lead: _Count
    step_rows: Annotated[int, msgspec.Meta(ge=1, le=1 << 48)]


_decoder = msgspec.msgpack.Decoder(Annotated[list[Given], msgspec.Meta(max_length=MOST_CHANGES)])


def load_given(data: bytes) -> list[Given]:
    try:
        given: list[Given] = _decoder.decode(data) if data else []
    except msgspec.DecodeError as error:
        raise SpecError("The state's position is damaged. Load it as state_dict() gave it.") from error
    return given


def dump_given(given: list[Given]) -> bytes:
    return msgspec.msgpack.encode(given) if given else b""


def with_offsets(laid_out: Examples) -> Examples:
    pieces, starts = laid_out.values[PIECE], laid_out.tokens.starts
    firsts = np.full(pieces.max() + 1, starts.max())
    np.minimum.at(firsts, pieces, starts)
    return laid_out.with_values(**{OFFSET: starts - firsts[pieces]})


def leftover(whole: Examples, given: Examples, waiting: Examples) -> Examples:
    """The examples of which nothing was given, and the waiting pieces of the others.

    `given` and `waiting` are pieces of `whole`, and say of which example as `WHOLE`.
    """
    is_begun = np.zeros(len(whole), bool)
    is_begun[given.values[WHOLE]] = True
    pieces = waiting.take(is_begun[waiting.values[WHOLE]])
    if not len(pieces):
        return whole.take(~is_begun)
    # A split gives views of the same columns, so pieces that touch are one stretch of their example.
    pieces = pieces.take(np.argsort(pieces.tokens.starts))
    owners, starts, lengths = pieces.values[WHOLE], pieces.tokens.starts, pieces.tokens.lengths
    firsts = np.flatnonzero(np.r_[True, (np.diff(owners) != 0) | (np.diff(starts) != lengths[:-1])])
    joined = sum_each(lengths, np.diff(firsts, append=len(pieces)))
    stretches = whole.take(owners[firsts]).with_parts(Tokens(pieces.tokens.columns, starts[firsts], joined))
    return concatenate([whole.take(~is_begun), stretches])


def data_changed(order: Order, at: WindowId) -> SpecError:
    """For a window that is not what its position expects."""
    return SpecError(
        f"The data has changed since this position was reached, though not in size: see "
        f"{order.name_files(at)}. Restore it (and ignore, if you changed that), or go on with "
        'load_state_dict(state, allow=["files"]), or strict=False.'
    )
