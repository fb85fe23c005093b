"""A chunk: consecutive records of one file, by role."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from batchwell.errors import DataError
from batchwell_server.core.arrays import Ints
from batchwell_server.sources.extents import ChunkSizes


@dataclass(frozen=True)
class Shape:
    """A set of roles that a task can read."""

    required: tuple[str, ...]
    optional: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Reading:
    """All that decides which records an extent gives, and in what form."""

    # What the task accepts, in its order of preference.
    shapes: tuple[Shape, ...]
    # The rest is as in the spec.
    columns: Mapping[str, str | int] = field(default_factory=dict)
    format: str = ""
    encoding: str = ""
    split: str = ""
    validation_share: float = 0.0
    on_error: str = "raise"
    sizes: ChunkSizes


@dataclass(frozen=True, kw_only=True)
class Chunk:
    """`columns` holds the roles of one shape, each with one value a record.

    | role | value |
    |---|---|
    | `text`, `system` | a string |
    | `messages` | a list of messages |
    | `prompt`, `response`, `chosen`, `rejected` | a string, or a list of messages |
    | `tools` | a list of dicts |
    | `input_ids`, `labels`, `loss_mask` | a list of integers |

    An optional role may be absent, or None for some records. One that only a fuller shape requires counts as
    optional. A chunk with no record may have no column.
    A message is a dict in OpenAI's form with no None in it. It always has `role` and a string `content`,
    and the `arguments` of a tool call are parsed. Other keys, such as `weight`, are as in the file.
    """

    columns: Mapping[str, list[Any]]
    # Of each record: the byte offset of its line in a line-based file, else its index in the file.
    records: Ints
    # Whether the extent has no further chunk.
    last: bool
    # As `Block.progress`.
    progress: float = 1
    # "read" is all records met, and "skipped.<reason>" those left out. A task adds what it finds.
    counts: Counter[str]
    on_error: str
    # Words for a value of `records`: "chats/part-03.jsonl, line 1208". It may have to read the file.
    locate: Callable[[int], str]

    def __len__(self) -> int:
        return len(self.records)

    def reject(self, index: int, reason: str, cause: str) -> None:
        """Raise an error that names the record, or count it under `reason` for the caller to leave out."""
        if self.on_error == "raise":
            raise record_error(self.locate(int(self.records[index])), cause)
        self.counts[f"skipped.{reason}"] += 1


def record_error(place: str, cause: str) -> DataError:
    return DataError(f'{place}: {cause}.\nFix the record, or pass on_error="skip" to leave such records out.')
