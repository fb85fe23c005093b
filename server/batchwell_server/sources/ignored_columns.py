"""The keyword `ignore`: fields that are taken out of every record before it is read."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import Any

from batchwell_server.sources.faults import Fault
from batchwell_server.sources.formats.blocks import Record, fold
from batchwell_server.sources.values import parsed


def is_ignored(name: str | int, ignore: Collection[str]) -> bool:
    """Whether `ignore` names this field, or a field that contains it.

    >>> [is_ignored(name, ["meta", "2"]) for name in ("Meta.url", "metal", 2)]
    [True, False, True]
    """
    return any(f"{fold(str(name))}.".startswith(f"{fold(one)}.") for one in ignore)


def remove_ignored(records: Sequence[Record], keys: Collection[str | int], ignore: Collection[str]) -> None:
    """Remove the fields in place. A dotted name leads into objects, and into every item of a list."""
    for key in keys:
        if is_ignored(key, ignore):
            for record in records:
                record.pop(key, None)
            continue
        start = f"{fold(str(key))}."
        for name in (str(fold(one)) for one in ignore):
            if name.startswith(start):
                for record in records:
                    _remove_inside(record, key, name.removeprefix(start).split("."))


def _remove_inside(owner: dict[Any, Any], key: Any, path: list[str]) -> bool:
    """Return whether anything was removed. Only then is a JSON string replaced by its parsed value."""
    value: Any = owner.get(key)
    if isinstance(value, str) and value.startswith(("[", "{")):
        with suppress(Fault):
            value = parsed(value, "")
    found = False
    for item in value if isinstance(value, list) else [value]:
        for inner in [inner for inner in item if fold(inner) == path[0]] if isinstance(item, dict) else ():
            if path[1:]:
                found |= _remove_inside(item, inner, path[1:])
            else:
                del item[inner]
                found = True
    if found:
        owner[key] = value
    return found
