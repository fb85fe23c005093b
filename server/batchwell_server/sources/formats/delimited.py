"""CSV and TSV. Every value stays a string. The separator and the header are found from the first lines."""

import csv
import re
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from typing import NamedTuple

import numpy as np

from batchwell.errors import DataError
from batchwell_server.sources.faults import Fault, bad_encoding, quoted, too_large, unreadable
from batchwell_server.sources.formats.blocks import Block, Records, Row, Scan, cut, fold
from batchwell_server.sources.formats.lines import each_line, oversized
from batchwell_server.sources.limits import MAX_RECORD_BYTES

_SEPARATORS = ",\t;|"
_HEAD_LINES = 200
_HEAD_BYTES = 64 << 10
_TITLE_ROWS = 20

_DECLARED = re.compile(r'"?sep=(.)"?\s*', re.IGNORECASE)
_UNDECODED = re.compile("[\udc80-\udcff]")

csv.field_size_limit(MAX_RECORD_BYTES)


class _Cells(NamedTuple):
    line: int
    size: int
    values: list[str] | Fault


@dataclass(frozen=True)
class _Table:
    separator: str
    # Numbers where there is no header.
    names: list[str] | list[int]
    # The line of the header, or the one above the first record.
    line: int


def read_csv(scan: Scan) -> Iterator[Block]:
    return _read(scan, ",")


def read_tsv(scan: Scan) -> Iterator[Block]:
    return _read(scan, "\t")


def _read(scan: Scan, usual: str) -> Iterator[Block]:
    lines = (line.decode(errors="surrogateescape") for line in each_line(scan))
    head, size = [], 0
    for line in lines:
        head.append(line)
        size += len(line)
        if len(head) >= _HEAD_LINES or (size >= _HEAD_BYTES and len(head) >= _TITLE_ROWS):
            break
    table = _find_table(head, usual, scan)

    def parse(rows: list[_Cells], before: int) -> Records:
        return Records(
            [_row(cells.values, table) for cells in rows],
            before + np.arange(len(rows)),
            lambda index: f"{scan.name}, line {rows[index - before].line}",
        )

    rows = _split(chain(head, lines), table.separator, scan.name)
    # Files that were joined repeat their header.
    records = ((row.size, row) for row in rows if row.line > table.line and row.values != table.names)
    return cut(records, scan.chunk_bytes, parse)


def _split(lines: Iterable[str], separator: str, name: str) -> Iterator[_Cells]:
    """The rows that are not blank. Broken quoting costs one line, and reading goes on with the next."""
    source, again, taken = iter(lines), deque[str](), list[str]()
    number, size = 1, 0

    def feed() -> Iterator[str]:
        nonlocal size
        while (line := again.popleft() if again else next(source, None)) is not None:
            taken.append(line)
            size += len(line)
            if size > MAX_RECORD_BYTES:
                raise oversized(f"{name}, line {number}")
            yield line

    reader = csv.reader(feed(), delimiter=separator, strict=True)
    while True:
        values: list[str] | Fault
        try:
            values = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            again.extendleft(reversed(taken[1:]))
            del taken[1:]
            reader, size = csv.reader(feed(), delimiter=separator, strict=True), len(taken[0])
            if separator == "\t":  # Many TSV files know no quoting, so their quotes are text.
                values = taken[0].rstrip("\r\n").split("\t")
            else:
                values = (
                    too_large() if "limit" in str(error) else unreadable(f"the quoting is broken ({error})")
                )
        if isinstance(values, Fault) or any(map(str.strip, values)):
            yield _Cells(number, size, values)
        number, size = number + len(taken), 0
        taken.clear()


def _find_table(head: list[str], usual: str, scan: Scan) -> _Table:
    declared = _DECLARED.fullmatch(head[0]) if head else None
    separators = declared[1] if declared else dict.fromkeys(usual + _SEPARATORS)
    readings = [_try_table(head, separator, bool(declared), scan) for separator in separators]
    table = max(readings, key=lambda reading: reading[0])[1]
    counts = Counter(name for name in map(fold, table.names) if name in scan.needed)
    if twice := [name for name, count in counts.items() if count > 1 and table.names.count(name) > 1]:  # type: ignore[arg-type]
        raise DataError(f"{scan.name} has two columns named {quoted(twice)}. Rename one of them.")
    return table


def _try_table(
    head: list[str], separator: str, declared: bool, scan: Scan
) -> tuple[tuple[float, ...], _Table]:
    """The table that this separator gives, and how well it fits."""
    split = islice(_split(head, separator, scan.name), declared, None)
    rows = [(row.line, row.values) for row in split if isinstance(row.values, list)]
    if not rows:
        return (), _Table(separator, [], declared)
    width, regular = Counter(len(values) for _, values in rows).most_common(1)[0]
    fit = (regular / len(rows) if width > 1 else 0,)

    def known(values: list[str]) -> int:
        return len(scan.known.intersection(map(fold, values)))

    # The header is the first full row with a known name. What stands above it is a title.
    titled = [(line, values) for line, values in rows[:_TITLE_ROWS] if known(values)]
    full = next((line, values) for line, values in rows if len(values) == width)
    line, names = next(((line, values) for line, values in titled if len(values) >= width), full)
    if any(isinstance(column, int) for column in scan.known):
        # Numbers are for a file with no header, but a first row of nothing but known names is no record.
        line, names = rows[0]
        is_header = known(names) == len(names)
        return fit, _Table(separator, list(range(width)), line if is_header else line - 1)
    if not known(names) and titled:
        line, names = titled[0]
    return (known(names), *fit), _Table(separator, names, line)


def _row(values: list[str] | Fault, table: _Table) -> Row | Fault:
    if isinstance(values, Fault):
        return values
    if any(not value.isascii() and _UNDECODED.search(value) for value in values):
        return bad_encoding()
    width = len(table.names)
    if len(values) != width and (
        any(values[width:]) or any(name != "" for name in table.names[len(values) :])
    ):
        return unreadable(
            f"the row has {len(values)} values and the table has {width} columns (a value that holds "
            f"{table.separator!r} or a line break needs double quotes)"
        )
    return dict(zip(table.names, values, strict=False))
