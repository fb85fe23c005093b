"""From records to roles: which columns of a file hold a role, and reading its values from them."""

import json
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import compress
from typing import Any

from batchwell_server.sources.faults import Fault, quoted
from batchwell_server.sources.formats.blocks import Record, fold
from batchwell_server.sources.messages import Message, moved, read_messages
from batchwell_server.sources.parts import IMAGE_KEYS, MEDIA_KEYS
from batchwell_server.sources.remarks import Remarks
from batchwell_server.sources.roles import ROLES
from batchwell_server.sources.suspects import marks_place_of
from batchwell_server.sources.values import parsed

Column = str | int


@dataclass(frozen=True)
class Field:
    """The columns that hold a role. Each record uses the first of `columns` in which it has a value."""

    role: str
    columns: tuple[Column, ...]
    required: bool = False
    # `context` is appended to the prompt after a blank line. `history` holds earlier turns.
    context: tuple[str, ...] = ()
    history: tuple[str, ...] = ()
    # Columns that are part of the question but can't be read as its text, such as an image or answer choices.
    attachments: tuple[str, ...] = ()

    @property
    def top_columns(self) -> set[Column]:
        """The folded names of the top-level columns that this may read."""
        columns = (*self.columns, *self.context, *self.history, *self.attachments, *ROLES[self.role].mask)
        return {top for column in columns for top in top_columns_of(column)}


def top_columns_of(column: Column) -> set[Column]:
    return {fold(column), fold(column.partition(".")[0])} if isinstance(column, str) else {column}


def pick(records: list[Record], keys: Collection[Column], columns: Collection[Column]) -> list[Any]:
    """Each record's first value under one of the columns, or None. `keys` holds all keys of the records.

    >>> pick([{"Text": "a"}, {"meta": {"texts": ["b"]}}, {}], ["Text", "meta"], ["text", "meta.texts.0"])
    ['a', 'b', None]
    """
    values: list[Any] = [None] * len(records)
    for number, (key, path) in enumerate(way for column in columns for way in paths_to(column, keys)):
        found = (
            [_descend(record.get(key), path) for record in records]
            if path
            else [record.get(key) for record in records]
        )
        values = (
            [new if old is None else old for old, new in zip(values, found, strict=True)] if number else found
        )
    return values


def spelling_of(columns: Iterable[Column], keys: Collection[Column]) -> str:
    """The first of these columns that the records have, as they spell it."""
    ways = (way for column in columns for way in paths_to(column, keys))
    return next((".".join([str(key), *path]) for key, path in ways), "")


def paths_to(column: Column, keys: Collection[Column]) -> Sequence[tuple[Column, list[str]]]:
    """The keys that may hold a column, best first, each with the path to follow inside its value."""
    return _paths_to(column, frozenset(keys))


@lru_cache(maxsize=1024)
def _paths_to(column: Column, keys: frozenset[Column]) -> Sequence[tuple[Column, list[str]]]:
    """Cached, since a file's chunks mostly have the same keys."""
    ways: list[tuple[Column, list[str]]] = [(key, []) for key in _spellings(column, keys)]
    if isinstance(column, str) and "." in column:
        top, *path = column.split(".")
        ways += [(key, path) for key in _spellings(top, keys)]
    return ways


def present_of(columns: tuple[Column, ...], keys: Collection[Column]) -> Sequence[Column]:
    """Those of the columns that the records may have."""
    return _present_of(columns, frozenset(keys)) if columns else ()


@lru_cache(maxsize=1024)
def _present_of(columns: tuple[Column, ...], keys: frozenset[Column]) -> Sequence[Column]:
    return [column for column in columns if _paths_to(column, keys)]


def _spellings(column: Column, keys: Collection[Column]) -> list[Column]:
    folded = fold(column)
    found = [key for key in keys if fold(key) == folded]
    return sorted(found, key=lambda key: (key != column, key)) if len(found) > 1 else found


def _descend(value: Any, path: list[str]) -> Any:
    for part in path:
        if isinstance(value, list):
            value = value[int(part)] if part.isdecimal() and int(part) < len(value) else None
        elif isinstance(value, dict):
            value = (
                value[part] if part in value else next((value[key] for key in _spellings(part, value)), None)
            )
        else:
            return None
    return value


def read_field(
    field: Field, records: list[Record], keys: Collection[Column], remarks: dict[int, Remarks] | None = None
) -> tuple[list[Any], bool]:
    """The role's value or a Fault for each record, and whether any of them may be a Fault.

    `remarks` are by the index of the record.
    """
    role = ROLES[field.role]
    values = pick(records, keys, field.columns)
    if not present_of((*field.context, *field.history, *role.mask), keys) and role.is_ready(values):
        return values, False
    contexts, histories = pick(records, keys, field.context), pick(records, keys, field.history)
    masks = pick(records, keys, role.mask)
    padded = any(masks) and any(not isinstance(mask, list) or mask.count(1) < len(mask) for mask in masks)
    if role.is_ready(values) and not (any(contexts) or 0 in contexts or any(histories) or padded):
        return values, False

    pending: Remarks = []
    name, history_name = spelling_of(field.columns, keys), spelling_of(field.history, keys)

    def flush_remarks(index: int, column: str) -> None:
        if pending and remarks is not None:
            remarks.setdefault(index, []).extend(
                one.replace("unused.", f"unused.{column}", 1) for one in pending
            )
        pending.clear()

    def read(index: int, value: Any, context: Any, history: Any, mask: Any) -> Any:
        if value is None:
            return _missing_column(field, records[index]) if field.required else None
        try:
            value = value if role.is_ready([value]) else role.read(value, pending)
            if pending:
                flush_remarks(index, name)
            if context not in (None, ""):
                value = _join(value, role.read(context, pending))
            if history and (earlier := _earlier_turns(history, pending)):
                value = moved(earlier, history_name) + as_messages(value, "user")
                flush_remarks(index, history_name)
            if mask:
                value = _without_padding(value, mask, field.role, pending)
                flush_remarks(index, spelling_of(role.mask, keys))
            return value
        except Fault as fault:
            pending.clear()
            return fault

    return list(map(read, range(len(records)), values, contexts, histories, masks)), True


def _missing_column(field: Field, record: Record) -> Fault:
    present = (key for key in record if record[key] is not None)
    return Fault(f"the record has no {quoted(field.columns[:1])} (it has values for: {quoted(present)})")


def find_attachments(field: Field, records: list[Record], keys: Collection[Column]) -> dict[int, Fault]:
    """A Fault, by index, for each record whose question would be incomplete without an attachment."""
    faults: dict[int, Fault] = {}
    for name in map(str, present_of(field.attachments, keys)):
        fault = attachment_fault(field, name, "not_text" if name in MEDIA_KEYS else "wrong_shape")
        values = pick(records, keys, [name])
        faults |= {index: fault for index, value in enumerate(values) if value and value != "[]"}
    return faults


def attachment_fault(field: Field, name: str, reason: str) -> Fault:
    ignore, alone = json.dumps([name], ensure_ascii=False), json.dumps({field.role: field.columns[0]})
    remedy = f"to allow it, pass ignore={ignore} or columns={alone}"
    if name in IMAGE_KEYS:
        remedy += "; to read images, pass processor=True"
    elif marks_place_of(name, "<image>"):
        remedy += f"; to read images, pass processor=True and columns={json.dumps({'images': name})}"
    return Fault(f'its "{name}" would be left out of the {field.role} ({remedy})', reason)


def repeats(value: Any, read: Collection[Any], depth: int = 0) -> bool:
    """Whether all the text in a value also occurs in the values that were read from its record.

    >>> repeats([{"role": "user", "content": "Why? "}], ["Why? Say.", None]), repeats(7, ["7"])
    (True, False)
    """
    if isinstance(value, str):
        words = value.strip()
        for one in read:
            if type(one) is str and words in one:
                return True
            for item in one if type(one) is list else ():
                if isinstance(item, dict) and type(text := item.get("content")) is str and words in text:
                    return True
        return not words
    if isinstance(value, dict):
        value = [
            item for key, item in value.items() if key not in ("role", "from", "type") and item is not None
        ]
    return isinstance(value, list) and depth < 8 and all(repeats(item, read, depth + 1) for item in value)


def as_messages(value: str | list[Message], role: str) -> list[Message]:
    return [{"role": role, "content": value}] if isinstance(value, str) else value


def _join(prompt: Any, context: Any) -> str:
    if not (isinstance(prompt, str) and isinstance(context, str)):
        raise Fault("the prompt and its input are not both strings")
    return f"{prompt}\n\n{context}" if prompt else context


def _earlier_turns(history: Any, remarks: Remarks) -> list[Message]:
    pairs = parsed(history, "the history")
    if isinstance(pairs, list) and pairs and isinstance(pairs[0], dict):
        return read_messages(pairs, remarks)
    if not isinstance(pairs, list) or not all(
        isinstance(pair, list) and list(map(type, pair)) == [str, str] for pair in pairs
    ):
        raise Fault("the history is not a list of messages or of [prompt, response] pairs")
    roles = ("user", "assistant")
    return [{"role": role, "content": text} for pair in pairs for role, text in zip(roles, pair, strict=True)]


def _without_padding(ids: list[int], mask: Any, role: str, remarks: Remarks) -> list[int]:
    mask = parsed(mask, "the attention_mask")
    if not isinstance(mask, list) or len(mask) != len(ids):
        raise Fault(f"the attention_mask does not have one value for each of the {len(ids)} {role}")
    if mask.count(0) + mask.count(1) < len(mask):
        remarks.append("unused.")  # Some trainers number the examples of a packed row in it.
    return list(compress(ids, mask))
