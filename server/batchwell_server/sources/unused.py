"""Which of a chunk's columns have values that nothing read. It works a column at a time, to stay cheap."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from operator import itemgetter
from typing import Any, NamedTuple

from batchwell_server.sources.columns import Column, paths_to
from batchwell_server.sources.formats.blocks import Record
from batchwell_server.sources.remarks import has_value

_NUMBERS = frozenset((bool, int, float))


class Use(NamedTuple):
    """A column that was read in these records (None: in all). Its first spelling with a value is read."""

    column: Column
    records: Collection[int] | None = None


# A field's name, the indices of the records that have a value in it, and the value of every record.
Leftover = tuple[str, Sequence[int], Sequence[Any]]


def find_leftovers(
    records: Sequence[Record], keys: Collection[Column], uses: Sequence[Use], prefix: str = ""
) -> Iterator[Leftover]:
    """
    >>> records = [{"t": {"en": "a", "de": "b"}, "id": 0}, {"t": {"en": "c"}, "url": ""}]
    >>> [one[:2] for one in find_leftovers(records, ["t", "id", "url"], [Use("t.en")])]
    [('id', [0]), ('t.de', [0])]
    """
    unread = set(keys)
    # For each key: the records in which its whole value was read, and the uses of fields inside it.
    read: dict[Column, set[int]] = defaultdict(set)
    inside: dict[Column, list[Use]] = defaultdict(list)
    for use in uses:
        ways = paths_to(use.column, keys)
        waiting = use.records
        for key, path in ways:
            if path:
                inside[key].append(Use(".".join(path), waiting))
            elif waiting is None:
                unread.discard(key)
            else:
                read[key].update(waiting)
            if len(ways) > 1 and not path:
                among = range(len(records)) if waiting is None else waiting
                waiting = [index for index in among if records[index].get(key) is None]

    ordered = sorted(unread, key=str)
    for key, values in zip(ordered, _by_column(records, ordered), strict=True):
        if key in read:
            values = [None if index in read[key] else value for index, value in enumerate(values)]
        name = f"{prefix}{'(no name)' if key == '' else key}"
        if key in inside:
            yield from _find_inside(name, values, inside[key])
        elif indices := with_values(values):
            yield name, indices, values


def _by_column(records: Sequence[Record], keys: list[Column]) -> Iterable[Sequence[Any]]:
    if len(keys) > 1 and records:
        with suppress(KeyError):  # Mostly, every record has every key.
            return zip(*map(itemgetter(*keys), records), strict=True)
    return ([record.get(key) for record in records] for key in keys)


def with_values(values: Sequence[Any]) -> Sequence[int]:
    # A column that holds JSON as text may have "[]" for nothing.
    if values and all(values) and not (type(values[0]) is str and values[0][0] in "[{"):
        return range(len(values))
    if _NUMBERS.issuperset(map(type, values)):  # Such as flags or counts, of which many are 0.
        return range(len(values))
    return [index for index, value in enumerate(values) if value is not None and has_value(value)]


def _find_inside(name: str, values: Sequence[Any], uses: list[Use]) -> Iterator[Leftover]:
    """The leftovers of a column that was read only in part. The unread items of a list share the name "*"."""
    items = {part for use in uses for part in [str(use.column).partition(".")[0]] if part.isdecimal()}

    def as_object(value: Any) -> Record:
        if type(value) is list:
            others = [item for at, item in enumerate(value) if str(at) not in items and has_value(item)]
            return {at: value[int(at)] for at in items if int(at) < len(value)} | {"*": others}
        return {}

    objects = [value if type(value) is dict else as_object(value) for value in values]
    if not all(objects):
        plain = [None if type(value) in (dict, list) else value for value in values]
        if indices := with_values(plain):
            yield name, indices, plain
    yield from find_leftovers(objects, set[Column]().union(*objects), uses, f"{name}.")
