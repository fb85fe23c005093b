"""What a format is given and what it gives: the records of one chunk after another, as the file has them."""

import io
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from batchwell_server.core.arrays import Ints
from batchwell_server.sources.extents import Extent
from batchwell_server.sources.faults import Fault
from batchwell_server.sources.form import Form

Item = TypeVar("Item")

# A record's values by column. Columns with no name have numbers.
Record = dict[Any, Any]


@dataclass(frozen=True, kw_only=True)
class Scan:
    """One extent, and how to read it."""

    extent: Extent
    form: Form
    chunk_bytes: int
    # Columns by which a header is recognised, and those that must be read. Names are folded.
    known: frozenset[str | int]
    needed: frozenset[str | int]

    @property
    def name(self) -> str:
        return self.extent.file.name

    def open(self) -> io.BufferedReader:
        return self.form.open(self.extent.file)


@dataclass(frozen=True)
class Parsed:
    """A block's records, with a Fault for each that can't be read."""

    records: list[Record | Fault]
    # What become `Chunk.records` and `Chunk.locate`.
    numbers: Ints
    locate: Callable[[int], str]
    # Columns that the file has and the records lack, as they were not needed.
    unread: Sequence[str] = ()
    # A record once more, with fractions as the text that they were written in.
    verbatim: Callable[[int], Record | Fault] | None = None


@dataclass(frozen=True)
class Block:
    """A chunk's records, parsed on demand so that passing over them is cheap."""

    parse: Callable[[], Parsed]
    last: bool


def fold(name: str | int) -> str | int:
    """What the spellings of a column's name have in common.

    >>> fold(" System Prompt")
    'system_prompt'
    """
    return name.strip().lower().replace(" ", "_").replace("-", "_") if isinstance(name, str) else name


def cut(
    items: Iterable[tuple[int, Item]], chunk_bytes: int, parse: Callable[[list[Item], int], Parsed]
) -> Iterator[Block]:
    """Blocks of items that come with their sizes. `parse` gets a block's items, and how many came before."""
    held: list[Item] = []
    held_bytes = before = 0
    for size, item in items:
        if held_bytes >= chunk_bytes:
            yield Block(partial(parse, held, before), last=False)
            held, held_bytes, before = [], 0, before + len(held)
        held.append(item)
        held_bytes += size
    yield Block(partial(parse, held, before), last=True)
