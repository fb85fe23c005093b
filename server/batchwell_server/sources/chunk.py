"""A chunk: consecutive records of one file, by role."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from batchwell.errors import DataError
from batchwell_server.core.arrays import Array, Ints
from batchwell_server.core.images import StoredImage
from batchwell_server.core.transform import Transform
from batchwell_server.sources.extents import ChunkSizes
from batchwell_server.sources.findings import Findings
from batchwell_server.sources.images.files import ImageRoots
from batchwell_server.sources.parts import IMAGE_KEYS


@dataclass(frozen=True)
class Shape:
    """A set of roles that a task can read."""

    required: tuple[str, ...]
    optional: tuple[str, ...] = ()
    # Roles that are read if a record has them, but don't affect detection: "response" or any of
    # `EXTRA_ROLES`.
    extras: tuple[str, ...] = ()
    # False for prompts to generate from. Their weights and labels are not used.
    trained: bool = True


@dataclass(frozen=True, kw_only=True)
class Reading:
    """All the settings that decide which records an extent gives, and in what form."""

    # What the task accepts, in its order of preference.
    shapes: tuple[Shape, ...]
    # As `Task.source_settings` gives them.
    settings: Any = None
    # The rest is as in the spec.
    columns: Mapping[str, str | int] = field(default_factory=dict)
    format: str = ""
    encoding: str = ""
    split: str = ""
    validation_share: float = 0.0
    ignore: tuple[str, ...] = ()
    keep: tuple[str, ...] = ()
    transform: Transform | None = None
    where: str = ""
    loss_weight: str = ""
    on_error: str = "raise"
    # Whether a message may have a weight other than 0 and 1.
    takes_weights: bool = True
    # Where images may be read. None: a record with one is refused.
    images: ImageRoots | None = None
    sizes: ChunkSizes

    @property
    def image_columns(self) -> tuple[str | int, ...]:
        if not self.images:
            return ()
        return (self.columns["images"],) if "images" in self.columns else IMAGE_KEYS

    @property
    def templates(self) -> tuple[tuple[str, str], ...]:
        """The (role, template) pairs for the entries of `columns` that are templates."""
        return tuple(
            (role, one) for role, one in self.columns.items() if isinstance(one, str) and "{{" in one
        )


@dataclass(frozen=True, kw_only=True)
class Chunk:
    """`columns` holds the roles of one shape, each with one value a record.

    | role | value |
    |---|---|
    | `text`, `system` | a string |
    | `messages` | a list of messages |
    | `prompt`, `response`, `chosen`, `rejected` | a string, or a list of messages |
    | `reasoning` | a string, for the last reply |
    | `tools`, `documents` | a list of dicts |
    | `template_args` | a dict |
    | `input_ids`, `labels`, `loss_mask` | a list of integers |
    | `text_pair`, `anchor` | a string |
    | `label`, `score` | a string, even for a number, or a list of strings |
    | `words`, `tags`, `positive`, `negative` | a list of strings |
    | `margin` and the other `NUMBER_ROLES` | a float |

    An optional role may be absent, or None for some records. A role that only a larger shape requires counts
    as optional. A chunk with no records may have no columns.

    A message is a dict in OpenAI's form with no None in it. It always has `role` and a string `content`, and
    the `arguments` of a tool call are parsed. Other keys, such as `weight`, are as in the file. A message
    that is not to be trained has the weight 0, however the file says so. If only a part of it is not trained,
    it has an `Untrained`.
    """

    columns: Mapping[str, list[Any]]
    # By role: its column, as the file spells it.
    names: Mapping[str, str]
    # For each record: the byte offset of its line in a line-based file, or else its index in the file. With a
    # transform, this is shifted left by `output_bits`, and the low bits number the transform's outputs.
    records: Ints
    output_bits: int = 0
    # What each record's examples get as `Examples.values`. A task need not pass them on.
    values: Mapping[str, Array] = field(default_factory=dict)
    # With `Reading.images`: each record's images, in order. Content with images is a `TextWithImages`.
    images: Sequence[Sequence[StoredImage]] = ()
    # Whether the extent has no further chunk.
    last: bool
    # As in `Block`.
    progress: float = 1
    size: int = 0
    # A task adds what it finds.
    findings: Findings
    on_error: str
    # As in `Reading`.
    settings: Any = None
    # Describes a value of `records`: "chats/part-03.jsonl, line 1208". It may have to read the file.
    locate: Callable[[int], str]

    def __len__(self) -> int:
        return len(self.records)

    @property
    def counts(self) -> Counter[str]:
        return self.findings.counts

    def count(self, index: int, key: str) -> None:
        self.findings.add(key, int(self.records[index]))

    def leave_unused(self, index: int, field: str, kind: str | None = None) -> None:
        """Count a field that the record's example lacks. By default, `kind` follows from the field's name."""
        record = int(self.records[index])
        self.findings.add_suspect(field, record, kind)
        self.findings.add_unused(field, record)

    def reject(self, index: int, reason: str, cause: str) -> None:
        """Raise an error that names the record, or count it under `reason` for the caller to leave out."""
        if self.on_error == "raise":
            raise record_error(self.locate(int(self.records[index])), cause)
        self.count(index, f"skipped.{reason}")


def record_error(place: str, cause: str) -> DataError:
    return DataError(f'{place}: {cause}.\nFix the record, or pass on_error="skip" to leave such records out.')
