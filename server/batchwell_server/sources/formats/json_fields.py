"""Arrow's JSON type. `datasets` stores a field in it whose values are of several types.

That is the content of most chats with images: a list of parts in a question, and a string in its reply.
"""

from typing import Any

from batchwell_server.sources.faults import Fault
from batchwell_server.sources.values import parsed


def has_json(kind: Any) -> bool:
    """Whether an Arrow type or schema has such a field, at any depth."""
    return "extension<arrow.json>" in str(kind)


def decode_json(value: Any, kind: Any, name: str = "") -> Any:
    """A value of this Arrow type, with the text of its JSON fields parsed."""
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [decode_json(item, kind.value_type) for item in value]
    if isinstance(value, dict) and hasattr(kind, "get_field_index"):
        return {key: decode_json(item, kind.field(key).type, key) for key, item in value.items()}
    if getattr(kind, "extension_name", "") != "arrow.json":
        return value
    try:
        decoded = parsed(value, name)
    except Fault:
        return value
    # `datasets` puts no quotes around a string that is valid JSON, such as the reply "3" or "[4, 5]".
    is_words = name in ("content", "value") and not (isinstance(decoded, str | None) or _are_parts(decoded))
    return value if is_words else decoded


def _are_parts(content: Any) -> bool:
    return (
        isinstance(content, list)
        and bool(content)
        and all(
            isinstance(one, dict) and ("type" in one or one.keys() <= {"text", "image"}) for one in content
        )
    )
