"""From records to roles: where a role's values stand in a file, and taking them from there."""

import json
from collections.abc import Collection
from dataclasses import dataclass
from itertools import compress
from typing import Any

from batchwell_server.sources.faults import Fault, quoted
from batchwell_server.sources.formats.blocks import Record, fold
from batchwell_server.sources.messages import MEDIA_KEYS, Message, parsed, read_messages
from batchwell_server.sources.roles import ROLES

Column = str | int


@dataclass(frozen=True)
class Field:
    """Where a file keeps a role. A record's value is the first that it has under one of `columns`."""

    role: str
    columns: tuple[Column, ...]
    required: bool = False
    # Columns whose text follows the prompt after a blank line, and one that holds earlier turns.
    context: tuple[str, ...] = ()
    history: tuple[str, ...] = ()
    # Columns that belong to what a record asks, but can't be read into it: an image, a question's choices.
    attachments: tuple[str, ...] = ()

    @property
    def tops(self) -> set[Column]:
        """The folded names of the file's own columns that this may read."""
        columns = (*self.columns, *self.context, *self.history, *self.attachments, *ROLES[self.role].mask)
        return {top for column in columns for top in tops_of(column)}


def tops_of(column: Column) -> set[Column]:
    return {fold(column), fold(column.partition(".")[0])} if isinstance(column, str) else {column}


def pick(records: list[Record], keys: Collection[Column], columns: Collection[Column]) -> list[Any]:
    """Each record's first value under one of the columns, or None. `keys` holds all keys of the records.

    >>> pick([{"Text": "a"}, {"meta": {"texts": ["b"]}}, {}], ["Text", "meta"], ["text", "meta.texts.0"])
    ['a', 'b', None]
    """
    values: list[Any] = [None] * len(records)
    for number, (key, path) in enumerate(way for column in columns for way in _ways(column, keys)):
        found = (
            [_descend(record.get(key), path) for record in records]
            if path
            else [record.get(key) for record in records]
        )
        values = (
            [new if old is None else old for old, new in zip(values, found, strict=True)] if number else found
        )
    return values


def _ways(column: Column, keys: Collection[Column]) -> list[tuple[Column, list[str]]]:
    ways: list[tuple[Column, list[str]]] = [(key, []) for key in _spellings(column, keys)]
    if isinstance(column, str) and "." in column:
        top, *path = column.split(".")
        ways += [(key, path) for key in _spellings(top, keys)]
    return ways


def _spellings(column: Column, keys: Collection[Column]) -> list[Column]:
    folded = fold(column)
    return sorted((key for key in keys if fold(key) == folded), key=lambda key: (key != column, key))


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


def read_field(field: Field, records: list[Record], keys: Collection[Column]) -> tuple[list[Any], bool]:
    """The role's value for each record, or the Fault in its way, and whether any may be a Fault."""
    role = ROLES[field.role]
    values = pick(records, keys, field.columns)
    contexts, histories = pick(records, keys, field.context), pick(records, keys, field.history)
    masks = pick(records, keys, role.mask)
    padded = any(masks) and any(not isinstance(mask, list) or 0 in mask for mask in masks)
    if role.is_ready(values) and not (any(contexts) or 0 in contexts or any(histories) or padded):
        return values, False

    def read(record: Record, value: Any, context: Any, history: Any, mask: Any) -> Any:
        if value is None:
            lack = f"the record has no {quoted(field.columns[:1])}"
            present = (key for key in record if record[key] is not None)
            return Fault(f"{lack} (it has values for: {quoted(present)})") if field.required else None
        try:
            value = value if role.is_ready([value]) else role.read(value)
            if context not in (None, ""):
                value = _join(value, role.read(context))
            if history and (earlier := _earlier_turns(history)):
                value = earlier + as_messages(value, "user")
            return _without_padding(value, mask, field.role) if mask else value
        except Fault as fault:
            return fault

    return list(map(read, records, values, contexts, histories, masks)), True


def find_attachments(field: Field, records: list[Record], keys: Collection[Column]) -> dict[int, Fault]:
    """By index, the records whose text is only a part of what they ask."""
    faults: dict[int, Fault] = {}
    for name in field.attachments:
        if _spellings(name, keys):
            alone = json.dumps({field.role: field.columns[0]})
            fault = Fault(
                f'its "{name}" would be left out of the {field.role} (to allow it, pass columns={alone})',
                "not_text" if name in MEDIA_KEYS else "wrong_shape",
            )
            values = pick(records, keys, [name])
            faults |= {index: fault for index, value in enumerate(values) if value and value != "[]"}
    return faults


def as_messages(value: str | list[Message], role: str) -> list[Message]:
    return [{"role": role, "content": value}] if isinstance(value, str) else value


def _join(prompt: Any, context: Any) -> str:
    if not (isinstance(prompt, str) and isinstance(context, str)):
        raise Fault("the prompt and its input are not both strings")
    return f"{prompt}\n\n{context}" if prompt else context


def _earlier_turns(history: Any) -> list[Message]:
    pairs = parsed(history, "the history")
    if isinstance(pairs, list) and pairs and isinstance(pairs[0], dict):
        return read_messages(pairs)
    if not isinstance(pairs, list) or not all(
        isinstance(pair, list) and list(map(type, pair)) == [str, str] for pair in pairs
    ):
        raise Fault("the history is not a list of messages or of [prompt, response] pairs")
    roles = ("user", "assistant")
    return [{"role": role, "content": text} for pair in pairs for role, text in zip(roles, pair, strict=True)]


def _without_padding(ids: list[int], mask: Any, role: str) -> list[int]:
    mask = parsed(mask, "the attention_mask")
    if not isinstance(mask, list) or len(mask) != len(ids):
        raise Fault(f"the attention_mask does not have one value for each of the {len(ids)} {role}")
    return list(compress(ids, mask))
