"""The interface of a format: it gets a `Scan`, and yields a `Block` of raw records for each chunk."""

import io
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Any, TypeVar

from batchwell_server.core.arrays import Bools, Ints
from batchwell_server.sources.extents import ChunkSizes, Extent
from batchwell_server.sources.faults import Fault
from batchwell_server.sources.file_kind import FileKind
from batchwell_server.sources.progress_meter import Meter

Item = TypeVar("Item")

# A record's values by column. Columns with no name have numbers.
Record = dict[Any, Any]


@dataclass(frozen=True, kw_only=True)
class Scan:
    """One extent, and how to read it."""

    extent: Extent
    form: FileKind
    sizes: ChunkSizes
    # The columns by which a header is recognised, and those that must be read. Names go through `fold`.
    known: frozenset[str | int]
    needed: frozenset[str | int]
    # Further columns to read, which don't count towards a chunk's size. None marks a sample, for which unread
    # columns are not reported.
    extras: frozenset[str | int] | None = None
    # Set for a transform, which may read anything: then all columns but these are needed.
    all_but: tuple[str, ...] | None = None
    meter: Meter = field(default_factory=Meter, compare=False)

    @property
    def name(self) -> str:
        return self.extent.file.name

    @property
    def is_sample(self) -> bool:
        """Whether it only looks at the first records, which are read again to make chunks of them."""
        return self.extras is None

    def open(self) -> io.BufferedReader:
        return self.form.open(self.extent.file, self.meter)

    def progress(self, offset: int) -> float:
        """The share of the file that lies before this offset in what `open` gave."""
        return self.meter.stored_offset(offset) / max(self.extent.file.size, 1)


@dataclass(frozen=True)
class Parsed:
    """A block's records, with a Fault for each that can't be read."""

    records: list[Record | Fault]
    # These become `Chunk.records` and `Chunk.locate`.
    numbers: Ints
    locate: Callable[[int], str]
    # For a columnar file, whose records hold only the needed columns: the names of all its columns.
    unread: Sequence[str] = ()
    # Parses the record at an index again, with floats kept as the text that they were written as.
    verbatim: Callable[[int], Record | Fault] | None = None
    # For each column that was not read: which records have a value in it.
    filled: Mapping[str, Bools] = field(default_factory=dict)
    # For each skipped row that repeats a table's header: the number of a record next to it.
    repeated_headers: Sequence[int] = ()
    # The records that may be several rows joined by a stray quote: their number of lines, by index.
    merged_lines: Mapping[int, int] = field(default_factory=dict)
    # The non-empty keys beside a JSON document's array of records. Each is in the block that reads past it.
    beside: Sequence[str] = ()
    # Whether the format has no types, so that a number is written as text.
    all_text: bool = False
    # What the first release read differently in these records, if anything.
    corrected: str = ""


@dataclass(frozen=True)
class Block:
    """A chunk's records. They are parsed on demand, so that skipping a chunk is cheap."""

    parse: Callable[[], Parsed]
    last: bool
    # Roughly the share of the extent read so far. Orders use it to finish a group's extents together.
    progress: float = 1
    # The bytes of its records. One long record can make that far more than the chunk size.
    size: int = 0


@lru_cache(maxsize=4096)
def fold(name: str | int) -> str | int:
    """Normalize a column's name, so that its different spellings compare equal.

    >>> fold(" System Prompt")
    'system_prompt'
    """
    return name.strip().lower().replace(" ", "_").replace("-", "_") if isinstance(name, str) else name


def cut(
    items: Iterable[tuple[int, Item]], scan: Scan, parse: Callable[[list[Item], int], Parsed]
) -> Iterator[Block]:
    """Group (size, item) pairs into blocks. `parse` gets a block's items, and how many came before them."""
    held: list[Item] = []
    index = before = start = offset = 0
    for size, item in items:
        if offset - start >= scan.sizes.of(index):
            yield Block(partial(parse, held, before), False, scan.progress(offset), offset - start)
            held, before, index, start = [], before + len(held), index + 1, offset
        held.append(item)
        offset += size
    yield Block(partial(parse, held, before), last=True, size=offset - start)
