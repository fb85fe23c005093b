"""What a format is given and what it gives: the records of one chunk after another, as the file has them."""

import io
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Any, TypeVar

from batchwell_server.core.arrays import Bools, Ints
from batchwell_server.sources.content import joined
from batchwell_server.sources.extents import ChunkSizes, Extent
from batchwell_server.sources.faults import Fault
from batchwell_server.sources.file_kind import FileKind
from batchwell_server.sources.meter import Meter

Item = TypeVar("Item")

# A record's values by column. Columns with no name have numbers.
Record = dict[Any, Any]


@dataclass(frozen=True, kw_only=True)
class Scan:
    """One extent, and how to read it."""

    extent: Extent
    form: FileKind
    sizes: ChunkSizes
    # Columns by which a header is recognised, and those that must be read. Names are folded.
    known: frozenset[str | int]
    needed: frozenset[str | int]
    # Further columns to read, which don't count for a chunk's size. None: the rest needs no account.
    extras: frozenset[str | int] | None = None
    # For a transform, which may read anything: all columns are needed, bar these. None: only the above.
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
        return joined(self.form.pieces(self.extent.file, self.meter))

    def progress(self, offset: int) -> float:
        """The share of the file that lies before this offset in what `open` gave."""
        return self.meter.stored_offset(offset) / max(self.extent.file.size, 1)


@dataclass(frozen=True)
class Parsed:
    """A block's records, with a Fault for each that can't be read."""

    records: list[Record | Fault]
    # What become `Chunk.records` and `Chunk.locate`.
    numbers: Ints
    locate: Callable[[int], str]
    # All columns of a file whose records have only those that were needed.
    unread: Sequence[str] = ()
    # A record once more, with fractions as the text that they were written in.
    verbatim: Callable[[int], Record | Fault] | None = None
    # For each column that the records lack: which of them have a value in it.
    filled: Mapping[str, Bools] = field(default_factory=dict)
    # For each row that only repeats a table's header, and is no record: the number of a record beside it.
    repeated_headers: Sequence[int] = ()
    # By index, the records that may be several rows which a stray quote has joined, with their lines.
    merged_lines: Mapping[int, int] = field(default_factory=dict)
    # The keys with a value beside a JSON document's array of records, each in the block that passes it.
    beside: Sequence[str] = ()
    # Whether the format has no types, so that a number is written as text.
    all_text: bool = False
    # What the first release read differently in these records, if anything.
    corrected: str = ""


@dataclass(frozen=True)
class Block:
    """A chunk's records, parsed on demand so that passing over them is cheap."""

    parse: Callable[[], Parsed]
    last: bool
    # About what share of the extent has been read with this block. It paces the extents of a window.
    progress: float = 1
    # Its bytes of records, which are far more than was asked for where one record is.
    size: int = 0


@lru_cache(maxsize=4096)
def fold(name: str | int) -> str | int:
    """What the spellings of a column's name have in common.

    >>> fold(" System Prompt")
    'system_prompt'
    """
    return name.strip().lower().replace(" ", "_").replace("-", "_") if isinstance(name, str) else name


def cut(
    items: Iterable[tuple[int, Item]], scan: Scan, parse: Callable[[list[Item], int], Parsed]
) -> Iterator[Block]:
    """Blocks of items that come with their sizes. `parse` gets a block's items, and how many came before."""
    held: list[Item] = []
    index = before = start = offset = 0
    for size, item in items:
        if offset - start >= scan.sizes.of(index):
            yield Block(partial(parse, held, before), False, scan.progress(offset), offset - start)
            held, before, index, start = [], before + len(held), index + 1, offset
        held.append(item)
        offset += size
    yield Block(partial(parse, held, before), last=True, size=offset - start)
