"""Examples: what a task makes of records, and what layouts put into rows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import DTypeLike

from batchwell_server.core import tokens
from batchwell_server.core.arrays import Array, Ints
from batchwell_server.core.tokens import Tokens

# The names in `Examples.values` that have a meaning outside the tasks.
# The columns that `keep` names, as a JSON object.
KEPT = "kept"
# If a transform made several records from one: the index, among those, of this example's record.
OUTPUT = "output"
# The record's factor for the loss of all its labels.
LOSS_WEIGHT = "loss_weight"


@dataclass(frozen=True)
class Examples:
    """Every field has one entry per example."""

    # One sequence for most tasks. Two for an encoder's input and its target, or for a preference pair.
    parts: tuple[Tokens, ...]
    # The record that it came from, as `Chunk.records` numbers it.
    records: Ints
    # The index of the record's file. Tasks leave it unset, and the window fills it in.
    files: Ints | None = None
    # For prompts: the answer in the data, as an array of `str` objects.
    references: Array | None = None
    # Other values per example, by name: a numeric array of shape `[examples]` or `[examples, K]`, or an array
    # of `bytes` objects. When an example is split, every piece gets its values. Filler, and examples that
    # lack a name which others have, get `blank_values`.
    values: Mapping[str, Array] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.records)

    @property
    def tokens(self) -> Tokens:
        """The first sequence, which for most tasks is the only one."""
        return self.parts[0]

    @property
    def nbytes(self) -> int:
        """Roughly the memory that they use, including what a window adds per example."""
        columns = (column for part in self.parts for column in part.columns.values())
        texts = 0 if self.references is None else sum(map(len, self.references))
        for values in self.values.values():
            texts += values.nbytes + (sum(map(len, values)) + 32 * len(self) if values.dtype == object else 0)
        return sum(column.nbytes for column in columns) + texts + 128 * (len(self) + 16)

    def take(self, which: Array) -> "Examples":
        """The examples at these indices, or where this mask is True."""
        return Examples(
            tuple(part.take(which) for part in self.parts),
            self.records[which],
            None if self.files is None else self.files[which],
            None if self.references is None else self.references[which],
            {name: values[which] for name, values in self.values.items()},
        )

    def with_parts(self, *parts: Tokens) -> "Examples":
        return replace(self, parts=parts)

    def with_values(self, **values: Array) -> "Examples":
        return replace(self, values={**self.values, **values})


def blank_values(name: str, count: int, dtype: DTypeLike, shape: Sequence[int] = ()) -> Array:
    """Zeros or empty bytes, but a loss weight of 1."""
    blank = b"" if np.dtype(dtype) == object else int(name == LOSS_WEIGHT)
    return np.full((count, *shape), blank, dtype)


def concatenate(groups: Sequence[Examples]) -> Examples:
    """The examples of all groups, which come from one task. There must be at least one group."""
    groups = [group for group in groups if len(group)] or groups[:1]
    if len(groups) == 1:
        return groups[0]
    files = [group.files for group in groups if group.files is not None]
    references = [group.references for group in groups if group.references is not None]
    return Examples(
        tuple(tokens.concatenate(parts) for parts in zip(*(group.parts for group in groups), strict=True)),
        np.concatenate([group.records for group in groups]),
        np.concatenate(files) if files else None,
        np.concatenate(references) if references else None,
        _concatenate_values(groups),
    )


def _concatenate_values(groups: Sequence[Examples]) -> dict[str, Array]:
    samples = {name: values for group in groups for name, values in group.values.items()}
    return {
        name: np.concatenate(
            [
                group.values[name]
                if name in group.values
                else blank_values(name, len(group), sample.dtype, sample.shape[1:])
                for group in groups
            ]
        )
        for name, sample in sorted(samples.items())
    }
