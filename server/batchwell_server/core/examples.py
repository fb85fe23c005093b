"""Examples: what a task makes of records, and what layouts put into rows."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from batchwell_server.core import tokens
from batchwell_server.core.arrays import Array, Ints
from batchwell_server.core.tokens import Tokens


@dataclass(frozen=True)
class Examples:
    """Every field has one entry an example."""

    # One sequence for most tasks. Two for an encoder's input and its target, or for a preference pair.
    parts: tuple[Tokens, ...]
    # The record that it came from, as `Chunk.records` numbers it.
    records: Ints
    # The index of the record's file. A task leaves it out: the window sets it.
    files: Ints | None = None
    # For prompts: the answer in the data, as an array of `str` objects.
    references: Array | None = None

    def __len__(self) -> int:
        return len(self.records)

    @property
    def tokens(self) -> Tokens:
        """The first sequence, which for most tasks is the only one."""
        return self.parts[0]

    @property
    def nbytes(self) -> int:
        """Roughly the memory that they hold on to, with what a window adds for each."""
        columns = (column for part in self.parts for column in part.columns.values())
        texts = 0 if self.references is None else sum(map(len, self.references))
        return sum(column.nbytes for column in columns) + texts + 128 * (len(self) + 16)

    def take(self, which: Array) -> "Examples":
        """The examples at these indices, or where this mask is True."""
        return Examples(
            tuple(part.take(which) for part in self.parts),
            self.records[which],
            None if self.files is None else self.files[which],
            None if self.references is None else self.references[which],
        )

    def with_parts(self, *parts: Tokens) -> "Examples":
        return replace(self, parts=parts)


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
    )
