"""A mixture's weights at each point of a run. Saved positions depend on every number here."""

from bisect import bisect_right
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

from batchwell_server.core.shares import MAX_TOKENS
from batchwell_server.core.spec import Spec

# A ramp is divided into this many equal periods, each with the weights at its midpoint.
_RAMP_PERIODS = 256


class Period(NamedTuple):
    """A stretch of the run, in tokens, over which the weights stay the same."""

    start: int
    end: int
    # They add up to 1.
    shares: tuple[float, ...]
    is_before_stages: bool = False


def period_at(spec: Spec, tokens: int) -> Period:
    """The period that applies to the next row after `tokens` tokens."""
    begun = bisect_right(spec.stages, tokens, key=lambda stage: stage.after_tokens)
    end = spec.stages[begun].after_tokens if begun < len(spec.stages) else 2 * MAX_TOKENS
    first = [source.weight for source in spec.sources]
    if not begun:
        return Period(0, end, _shares(first), is_before_stages=True)
    stage = spec.stages[begun - 1]
    start, ramp, new = stage.after_tokens, stage.ramp_tokens, _shares(stage.weights)
    if tokens >= start + ramp:
        return Period(start + ramp, end, new)
    old = _shares(spec.stages[begun - 2].weights if begun > 1 else first)
    index = (tokens - start) * _RAMP_PERIODS // ramp
    start, end = (start + -(-number * ramp // _RAMP_PERIODS) for number in (index, index + 1))
    done = (index + 0.5) / _RAMP_PERIODS
    return Period(start, end, tuple(a + (b - a) * done for a, b in zip(old, new, strict=True)))


def expected_tokens(spec: Spec, row_tokens: Sequence[float]) -> list[float]:
    """The tokens that each source gives up to `max_tokens`. `row_tokens` has its mean tokens per row."""
    taken, start = [0.0] * len(spec.sources), 0
    sizes = [1.0] * len(taken) if spec.weight_by == "tokens" else row_tokens
    while start < spec.max_tokens:
        period = period_at(spec, start)
        parts = [share * size for share, size in zip(period.shares, sizes, strict=True)]
        length = min(period.end, spec.max_tokens) - start
        taken = [
            so_far + length * part / (sum(parts) or 1) for so_far, part in zip(taken, parts, strict=True)
        ]
        start = period.end
    return taken


def _shares(weights: Sequence[float]) -> tuple[float, ...]:
    total = sum(exact := list(map(Fraction, weights)))
    return tuple(float(weight / total) for weight in exact)
