"""Put a record's images where its conversation marks their places.

Content is read as text, so first `mark_parts` makes a mark in the text of each image part. Once the roles are
read, `place_images` splits the texts at their marks.
"""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from batchwell_server.core.images import StoredImage, TextWithImages
from batchwell_server.sources.columns import as_messages
from batchwell_server.sources.faults import Fault
from batchwell_server.sources.formats.blocks import Record
from batchwell_server.sources.parts import IMAGE_KEYS
from batchwell_server.sources.values import listed, parsed

_MISMATCH = "image_markers"
# It stands for the next image of the record's column.
_MARKER = "<image>"
# Or a mark for the image that a part brought itself, by its number. Unicode reserves the two characters.
_MARKS = re.compile(f"({_MARKER}|\ufdd0[0-9]{{1,9}}\ufdd1)")
_PART_TYPES = ("image", "image_url", "input_image")
_PART_SOURCES = ("image_url", "image", "url", "path", "image_path")
# A conversation may stand this deep in a record.
_DEPTH = 4


def mark_parts(record: Record) -> list[Any]:
    """Change the record's image parts to text parts. Gives the images that they held."""
    held: list[Any] = []

    def as_text(part: Any) -> Any:
        if not isinstance(part, dict):
            return part
        if part.get("type") not in _PART_TYPES and (part.get("type") or not any(map(part.get, IMAGE_KEYS))):
            return part
        # Its other keys stay, so that they are counted as unused.
        others = {key: value for key, value in part.items() if key not in _PART_SOURCES}
        if not (source := next(filter(None, map(part.get, _PART_SOURCES)), None)):
            return others | {"type": "text", "text": _MARKER}
        held.append(source)
        return others | {"type": "text", "text": f"\ufdd0{len(held) - 1}\ufdd1"}

    def visit(value: Any, depth: int) -> Any:
        """It copies, since the records of a transform may share their values."""
        if depth > _DEPTH or not isinstance(value, list | dict):
            return value
        if isinstance(value, list):
            return [visit(item, depth + 1) for item in value]
        keys = {str(key).lower(): key for key in value}
        if "role" not in keys and "from" not in keys:
            return {key: visit(item, depth + 1) for key, item in value.items()}
        contents = (keys[key] for key in ("content", "value") if isinstance(value.get(keys.get(key)), list))
        return value | {key: list(map(as_text, value[key])) for key in contents}

    def visit_column(value: Any) -> Any:
        """A table holds a conversation as JSON."""
        if isinstance(value, str) and value.startswith("[") and '"image' in value:
            with suppress(Fault):
                given = parsed(value, "the conversation")
                if (marked := visit(given, 1)) != given:
                    return json.dumps(marked)
        return visit(value, 1)

    record.update({key: visit_column(value) for key, value in record.items()})
    return held


def listed_images(value: Any) -> list[Any]:
    """The value of an image column. A table holds a list as JSON."""
    if isinstance(value, str) and value.startswith(('["', "[]")):
        value = parsed(value, "the list of images")
    return list(listed(value)) if value else []


def place_images(
    roles: Mapping[str, Any],
    in_column: Sequence[Any],
    in_parts: Sequence[Any],
    read: Callable[[Any], StoredImage],
) -> tuple[dict[str, Any], list[StoredImage]]:
    """The roles whose values change, and the record's images in their order. It may raise a Fault."""
    known: dict[int, StoredImage] = {}

    def read_once(source: Any) -> StoredImage:
        if id(source) not in known:
            known[id(source)] = read(source)
        return known[id(source)]

    asking = _asking_roles(roles)
    if in_column and not asking:
        raise Fault("it has an image, and no conversation or prompt to put it in", _MISMATCH)
    for role in {"response", "chosen", "rejected", "system"}.intersection(roles).difference(asking):
        if any(_MARKS.search(one["content"]) for one in as_messages(roles[role] or [], "")):
            raise Fault(f"its {role} marks the place of an image, which only a prompt may", _MISMATCH)
    placed = {
        role: _place(as_messages(roles[role], "user"), in_column, in_parts, read_once) for role in asking
    }
    sequences = [images for _, images in placed.values()]
    if any(images != sequences[0] for images in sequences):
        raise Fault("its chosen and its rejected conversation have different images", _MISMATCH)
    changed = {role: messages for role, (messages, images) in placed.items() if images}
    return changed, sequences[0] if sequences else []


def _asking_roles(roles: Mapping[str, Any]) -> list[str]:
    if "messages" in roles:
        return ["messages"]
    answers = (role for role in ("chosen", "rejected") if isinstance(roles.get(role), list))
    whole = [role for role in answers if roles[role][0]["role"] != "assistant"]
    # Beside whole conversations, a prompt that is a string only repeats their words.
    if whole and not isinstance(roles.get("prompt"), list):
        return whole
    return ["prompt"] if roles.get("prompt") is not None else []


def _place(
    messages: list[dict[str, Any]],
    in_column: Sequence[Any],
    in_parts: Sequence[Any],
    read: Callable[[Any], StoredImage],
) -> tuple[list[dict[str, Any]], list[StoredImage]]:
    contents = [message["content"] for message in messages]
    markers = sum(content.count(_MARKER) for content in contents)
    first = next((at for at, message in enumerate(messages) if message["role"] == "user"), None)
    if in_column and first is not None and not any(map(_MARKS.search, contents)):
        contents[first] = _MARKER * len(in_column) + contents[first]  # As TRL has it.
    elif in_column and not markers and first is not None:
        raise Fault(
            "it has images both in its messages and in a column, and no place is marked for those of the "
            "column (if they are the same, name that column in ignore)",
            _MISMATCH,
        )
    elif markers != len(in_column):
        raise Fault(
            f"it has {markers} {_MARKER} marker{'s' * (markers != 1)} and {len(in_column)} "
            f"image{'s' * (len(in_column) != 1)} (in a column named image or images, or the one that "
            'columns={"images": ...} names)',
            _MISMATCH,
        )
    waiting, placed, images = iter(in_column), [], []
    for message, content in zip(messages, contents, strict=True):
        first_text, *rest = _MARKS.split(content)
        if rest and message["role"] == "assistant":
            raise Fault("a reply marks the place of an image, which only a prompt may", _MISMATCH)
        parts: list[str | StoredImage] = [first_text]
        for mark, text in zip(rest[::2], rest[1::2], strict=True):
            if mark != _MARKER and int(mark[1:-1]) >= len(in_parts):
                raise Fault("its text holds U+FDD0, which is no character", _MISMATCH)
            images.append(read(next(waiting) if mark == _MARKER else in_parts[int(mark[1:-1])]))
            parts += [images[-1], text]
        with_images = TextWithImages.of([part for part in parts if part != ""])
        placed.append(message | {"content": with_images} if rest else message)
    return placed, images
