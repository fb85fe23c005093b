"""CSV and TSV. Every value stays a string. The separator and the header are found from the first lines."""

import csv
import re
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain, islice
from typing import NamedTuple

import numpy as np

from batchwell._deliver.findings import count
from batchwell.errors import DataError
from batchwell_server.sources.faults import Fault, bad_encoding, oversized, quoted, too_large, unreadable
from batchwell_server.sources.formats.blocks import Block, Parsed, Record, Scan, cut, fold
from batchwell_server.sources.formats.lines import each_line
from batchwell_server.sources.limits import MAX_RECORD_BYTES

_SEPARATORS = ",\t;|"
_HEAD_LINES = 200
_HEAD_BYTES = 64 << 10
_TITLE_LINES = 20

_DECLARED = re.compile(r'"?sep=(.)"?\s*', re.IGNORECASE)
_UNDECODED = re.compile("[\udc80-\udcff]")

csv.field_size_limit(MAX_RECORD_BYTES)


class _Entry(NamedTuple):
    """A title, the header or a record. It may span lines."""

    line: int
    size: int
    values: list[str] | Fault
    # How many lines it has, if it has several and each of them could be a row of its own.
    merged_lines: int = 0
    # How many rows next to it repeat the header.
    headers: int = 0


@dataclass(frozen=True)
class _Table:
    separator: str
    # Column numbers, if there is no header.
    names: list[str] | list[int]
    # The line of the header, or the one above the first record.
    line: int
    # Whether a space follows each separator, as the header shows.
    spaced: bool = False

    @cached_property
    def keys(self) -> list[str | int]:
        """The names, with repeated ones numbered, so that their columns can be reported as unused."""
        seen = Counter[str | int]()
        keys: list[str | int] = []
        for name in self.names:
            seen[name] += 1
            keys.append(name if seen[name] == 1 else f"{name} ({seen[name]})".lstrip())
        return keys


def read_csv(scan: Scan) -> Iterator[Block]:
    return _read(scan, ",")


def read_tsv(scan: Scan) -> Iterator[Block]:
    return _read(scan, "\t")


def _read(scan: Scan, usual: str) -> Iterator[Block]:
    # A carriage return alone ends a line too.
    lines = (
        part.decode(errors="surrogateescape") for line in each_line(scan) for part in line.splitlines(True)
    )
    head, size = [], 0
    for line in lines:
        head.append(line)
        size += len(line)
        if len(head) >= _HEAD_LINES or (size >= _HEAD_BYTES and len(head) >= _TITLE_LINES):
            break
    table = _find_table(head, usual, scan)

    def parse(entries: list[_Entry], before: int) -> Parsed:
        return Parsed(
            [_record(entry.values, table) for entry in entries],
            before + np.arange(len(entries)),
            lambda index: f"{scan.name}, line {entries[index - before].line}",
            repeated_headers=[at for at, one in enumerate(entries, before) for _ in range(one.headers)],
            merged_lines={at: one.merged_lines for at, one in enumerate(entries) if one.merged_lines},
            all_text=True,
        )

    entries = _split(chain(head, lines), table.separator, scan.name, table.spaced)
    return cut(((entry.size, entry) for entry in _records(entries, table)), scan, parse)


def _records(entries: Iterable[_Entry], table: _Table) -> Iterator[_Entry]:
    """The entries below the header.

    Concatenated files repeat their header. Such a row is left out, and counted with the record before it.
    """
    header = table.names if len(table.names) > 1 else None
    previous, headers = None, 0
    for entry in entries:
        if entry.line <= table.line:
            continue
        if entry.values == header:
            headers += 1
            continue
        if previous:
            yield previous._replace(headers=headers) if headers else previous
            headers = 0
        previous = entry
    if previous:
        yield previous._replace(headers=headers)


def _split(lines: Iterable[str], separator: str, name: str, spaced: bool = False) -> Iterator[_Entry]:
    """Yield the entries that are not blank. After broken quoting, one line fails and reading goes on."""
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

    new_reader = partial(csv.reader, delimiter=separator, skipinitialspace=spaced, strict=True)
    reader = new_reader(feed())
    while True:
        values: list[str] | Fault
        try:
            values = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            again.extendleft(reversed(taken[1:]))
            del taken[1:]
            reader, size = new_reader(feed()), len(taken[0])
            if separator == "\t":  # Many TSV files use no quoting, so their quotes are text.
                values = taken[0].rstrip("\r\n").split("\t")
            else:
                values = (
                    too_large() if "limit" in str(error) else unreadable(f"the quoting is broken ({error})")
                )
        if isinstance(values, Fault) or any(map(str.strip, values)):
            yield _Entry(number, size, values, _count_merged(taken, values, separator) if taken[1:] else 0)
        number, size = number + len(taken), 0
        taken.clear()


def _count_merged(lines: list[str], values: list[str] | Fault, separator: str) -> int:
    """The entry's number of lines if each looks like a row of its own, and otherwise 0.

    Commas are common in prose, so two lines are not enough evidence unless the separator is a tab.
    """
    if isinstance(values, Fault) or len(values) < 2 or (separator != "\t" and len(lines) < 3):
        return 0
    return len(lines) if all(line.count(separator) == len(values) - 1 for line in lines) else 0


def _find_table(head: list[str], usual: str, scan: Scan) -> _Table:
    """Find the separator and the header, by trying each separator and counting known column names.

    `csv.Sniffer` and CleverCSV often miss the separator in tables of prose or below a title, and take many
    times as long. Another choice would also change the records that saved states refer to.
    """
    declared = _DECLARED.fullmatch(head[0]) if head else None
    numbers = [column for column in scan.known if isinstance(column, int)]
    best: tuple[int, float] = (-1, 0)
    table = _Table(usual, [], 0)
    for separator in declared[1] if declared else dict.fromkeys(usual + _SEPARATORS):
        split = islice(_split(head, separator, scan.name), bool(declared), None)
        if not (entries := [(entry.line, entry.values) for entry in split if isinstance(entry.values, list)]):
            continue
        width = Counter(len(values) for _, values in entries).most_common(1)[0][0]
        if numbers:
            # The spec selects columns by number. The first line is still a header if it has known names in
            # exactly those columns.
            line, first = entries[0]
            is_header = all(at < len(first) and fold(first[at]) in scan.known for at in numbers)
            found = _Table(separator, list(range(width)), line - (not is_header))
        else:
            line, names = _find_header(entries[:_TITLE_LINES], width, scan)
            if spaced := len(names) > 1 and all(name[:1] == " " for name in names[1:]):
                names = next(csv.reader([head[line - 1]], delimiter=separator, skipinitialspace=True))
            found = _Table(separator, names, line, spaced)
        regular = sum(len(values) == len(found.names) > 1 for _, values in entries) / len(entries)
        fit = (
            0 if numbers else _count_known(found.names, scan),
            regular * (separator == usual or regular > 0.9),
        )
        if fit > best:
            best, table = fit, found
    counts = Counter[str | int](table.names)
    if twice := [name for name, times in counts.items() if times > 1 and fold(name) in scan.needed]:
        raise DataError(f"{scan.name} has two columns named {quoted(twice)}. Rename one of them.")
    return table


def _find_header(entries: list[tuple[int, list[str]]], width: int, scan: Scan) -> tuple[int, list[str]]:
    """The header's line and names. Any lines above it are a title.

    Below the first full row, a line needs two known names, since a record may happen to hold one.
    """
    full = next((line for line, values in entries if sum(map(bool, values)) >= max(width, 2)), entries[-1][0])
    named = [entry for entry in entries if _count_known(entry[1], scan) >= (1 if entry[0] <= full else 2)]
    wide = [entry for entry in named if len(entry[1]) >= width and sum(map(bool, entry[1])) >= min(width, 2)]
    return (wide or named or [entry for entry in entries if len(entry[1]) >= width] or entries)[0]


def _count_known(names: Iterable[str | int], scan: Scan) -> int:
    return len(scan.known.intersection(map(fold, names)))


def _record(values: list[str] | Fault, table: _Table) -> Record | Fault:
    if isinstance(values, Fault):
        return values
    if any(not value.isascii() and _UNDECODED.search(value) for value in values):
        return bad_encoding()
    width = len(table.names)
    if len(values) != width and (
        any(values[width:]) or any(name != "" for name in table.names[len(values) :])
    ):
        return unreadable(
            f"the row has {count(len(values), 'value')} and the table has {count(width, 'column')} (a value "
            f"that holds {table.separator!r} or a line break needs double quotes)"
        )
    return dict(zip(table.keys, values, strict=False))
