"""What becomes of an example that is longer than its limit."""

import numpy as np

from batchwell_server.core.arrays import Bools, Ints, restart_positions
from batchwell_server.core.counts import Counts, identities_of
from batchwell_server.core.examples import Examples
from batchwell_server.core.tokens import Tokens


def fit(examples: Examples, limit: int, overlong: str, counts: Counts) -> Examples:
    """Bring every part to at most `limit` tokens. Only examples of one part can be split."""
    excess = [np.maximum(part.lengths - limit, 0) for part in examples.parts]
    too_long = np.any(excess, axis=0)
    if not too_long.any():
        return examples
    if overlong == "drop":
        return drop(examples, too_long, counts)
    if overlong == "split":
        counts.add("noted.split", examples, too_long)
        return split(examples, limit)
    count_cuts(examples, np.sum(excess, axis=0), counts)
    return examples.with_parts(*(truncate(part, limit, overlong) for part in examples.parts))


def drop(examples: Examples, too_long: Bools, counts: Counts) -> Examples:
    """Drop the examples. If their record has another example that stays, count their tokens as cut.

    The window counts only the records that vanish entirely, so these tokens would otherwise go uncounted.
    """
    if len(examples) and (examples.records[1:] == examples.records[:-1]).any():
        identities = identities_of(examples)
        lost = too_long & np.isin(identities, identities[~too_long])
        count_cuts(examples, lost * sum(part.lengths for part in examples.parts), counts)
    return examples.take(~too_long)


def truncate(tokens: Tokens, limit: Ints | int, overlong: str = "truncate") -> Tokens:
    """The first `limit` tokens of each sequence, or with "truncate_left" the last."""
    lengths = np.minimum(tokens.lengths, limit)
    return tokens.narrow(tokens.lengths - lengths if overlong == "truncate_left" else 0, lengths)


def split(examples: Examples, limit: int) -> Examples:
    """Split each example into pieces of `limit` tokens and a remainder. Each piece becomes an example."""
    pieces = np.maximum(-(-examples.tokens.lengths // limit), 1)
    repeated = examples.take(np.repeat(np.arange(len(examples)), pieces))
    skip = restart_positions(pieces) * limit
    return repeated.with_parts(
        repeated.tokens.narrow(skip, np.minimum(repeated.tokens.lengths - skip, limit))
    )


def count_lost_stops(whole: Examples, cut: Examples, counts: Counts) -> None:
    """Count the examples whose last label, the stop token, was cut off. Both must have the same examples."""
    shortened = np.flatnonzero(
        np.any([a.lengths != b.lengths for a, b in zip(whole.parts, cut.parts, strict=True)], axis=0)
    )
    if len(shortened):
        before, after = (
            sum(part.count_labels() for part in one.take(shortened).parts) for one in (whole, cut)
        )
        # An example with no label left is dropped later, so it isn't counted here.
        counts.add("noted.stop_cut", cut, shortened[(after > 0) & (after < before)])


def count_cuts(examples: Examples, lost: Ints, counts: Counts) -> None:
    """Report the tokens that each example lost."""
    counts.add("cut.examples", examples, lost > 0)
    counts.add("cut.tokens", examples, lost > 0, int(lost.sum()))
