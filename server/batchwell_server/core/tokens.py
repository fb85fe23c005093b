"""Sequences of tokens, held as ranges of flat arrays so that cutting and shuffling copy no token."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from batchwell_server.core.arrays import Array, Ints, count_true, gather, indices_of, starts_of


@dataclass(frozen=True)
class Tokens:
    """Sequence i is `[starts[i] : starts[i] + lengths[i]]` of every column.

    A column has one value per token. Four are known to all stages, and a task may add its own:

    - `ids`: unsigned, always there.
    - `trained`: bool, whether the token has a label. Absent: every token has.
    - `targets`: unsigned, the label of a trained token. Absent: its id.
    - `weights`: float32, the factor for a trained token's loss. Absent: 1.
    """

    columns: Mapping[str, Array]
    starts: Ints
    lengths: Ints

    @classmethod
    def of(cls, lengths: Array, /, **columns: Array) -> "Tokens":
        """Sequences that lie end to end in their columns."""
        lengths = np.asarray(lengths, np.int64)
        return cls(columns, starts_of(lengths), lengths)

    def __len__(self) -> int:
        return len(self.lengths)

    def take(self, which: Array) -> "Tokens":
        """The sequences at these indices, or where this mask is True."""
        return Tokens(self.columns, self.starts[which], self.lengths[which])

    def narrow(self, skip: Ints | int, lengths: Ints) -> "Tokens":
        """Of each sequence, the `lengths` tokens after its first `skip`."""
        return Tokens(self.columns, self.starts + skip, lengths)

    def flat(self, name: str) -> Array:
        """One column of the sequences, end to end. Don't write to it."""
        if name in self.columns:
            return gather(self.columns[name], self.starts, self.lengths)
        if name == "targets":
            return self.flat("ids")
        if name == "weights":
            return np.ones(self.lengths.sum(), np.float32)
        return np.full(self.lengths.sum(), name == "trained")

    def compact(self) -> "Tokens":
        """The same sequences, end to end, with nothing else in the columns."""
        return Tokens.of(self.lengths, **{name: self.flat(name) for name in self.columns})

    def copy(self) -> "Tokens":
        """As `compact`, and never a view."""
        return Tokens.of(self.lengths, **{name: self.flat(name).copy() for name in self.columns})

    def with_columns(self, **columns: Array) -> "Tokens":
        """These sequences with new or replaced columns, given end to end."""
        kept = {name: self.flat(name) for name in self.columns if name not in columns}
        return Tokens.of(self.lengths, **kept, **columns)

    def count_labels(self, skip: Ints | int = 0) -> Ints:
        """The labels of each sequence, after its first `skip` tokens."""
        skipped = np.minimum(self.lengths, skip)
        if "trained" not in self.columns:
            return self.lengths - skipped
        return count_true(self.columns["trained"], self.starts + skipped, self.starts + self.lengths)

    def tolist(self, name: str = "ids") -> list[list[int]]:
        values, starts = self.flat(name).tolist(), starts_of(self.lengths)
        return [values[start : start + length] for start, length in zip(starts, self.lengths, strict=True)]


def concatenate(parts: Sequence[Tokens]) -> Tokens:
    """The sequences of all parts. A task's own column is zero for a part that lacks it."""
    if len(parts) == 1:
        return parts[0]
    filled = [part for part in parts if len(part)] or parts
    names = dict.fromkeys(name for part in filled for name in part.columns)
    columns = {name: np.concatenate([part.flat(name) for part in filled]) for name in names}
    return Tokens.of(np.concatenate([part.lengths for part in parts]), **columns)


def join(*parts: Tokens) -> Tokens:
    """Sequence i of every part, one after the other.

    >>> words = Tokens.of([2, 1], ids=np.array([11, 12, 13], np.uint16))
    >>> join(constant([7], 2), words, constant([8, 9], 2)).tolist()
    [[7, 11, 12, 8, 9], [7, 13, 8, 9]]
    """
    count = len(parts[0])
    in_turn = np.arange(count * len(parts)).reshape(len(parts), count).T.ravel()
    pieces = concatenate(parts).take(in_turn).compact()
    return Tokens.of(pieces.lengths.reshape(count, len(parts)).sum(axis=1), **pieces.columns)


def constant(ids: Sequence[int], count: int, **flags: bool) -> Tokens:
    """The same ids `count` times, with a bool column for each flag."""
    values = np.array(ids, id_type(max(ids, default=0) + 1))
    lengths = np.full(count, len(ids))
    which = indices_of(np.zeros(count, np.int64), lengths)
    columns = {name: np.full(len(which), flag) for name, flag in flags.items()}
    return Tokens.of(lengths, ids=values[which], **columns)


def strip_end(tokens: Tokens, token: int) -> Tokens:
    """The sequences without the copies of `token` that they end in.

    >>> strip_end(Tokens.of([4, 1], ids=np.array([7, 5, 7, 7, 7])), 7).tolist()
    [[7, 5], []]
    """
    ids, lengths = tokens.columns["ids"], tokens.lengths.copy()
    ending = np.flatnonzero(lengths)
    while len(ending := ending[ids[tokens.starts[ending] + lengths[ending] - 1] == token]):
        lengths[ending] -= 1
        ending = ending[lengths[ending] > 0]
    return tokens.narrow(0, lengths)


def shared_start(ones: Tokens, others: Tokens) -> Ints:
    """The length of the common prefix of each pair of sequences."""
    lengths = np.minimum(ones.lengths, others.lengths)
    differs = ones.narrow(0, lengths).flat("ids") != others.narrow(0, lengths).flat("ids")
    places, starts = np.flatnonzero(np.append(differs, True)), starts_of(lengths)
    shared: Ints = np.minimum(places[np.searchsorted(places, starts)] - starts, lengths)
    return shared


def id_type(vocabulary_size: int) -> type[np.uint16] | type[np.uint32]:
    """The narrowest type for ids of a vocabulary."""
    return np.uint16 if vocabulary_size <= 1 << 16 else np.uint32
