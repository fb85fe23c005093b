"""How a column's value becomes a label, a list of words or tags, or a list of passages."""

import math
import re
from decimal import Decimal
from typing import Any

from batchwell_server.sources.faults import Fault, kind_of, quoted
from batchwell_server.sources.remarks import Remarks
from batchwell_server.sources.values import parsed

# Matches a list that is written as text in a table cell. It doesn't match a range such as "[10, 20)", or a
# sentence that starts with "[1]".
_LIST = re.compile(r"""\s*\[(['"]|[\d\s,.]*\]\s*\Z|\d+,([\d\s,.]*|.*\]\s*)\Z)""")


def read_label(value: Any, _: Remarks) -> str | list[str]:
    """Read a label as text, so that the number 3 in JSON and "3" in a table are the same label.

    >>> [read_label(value, []) for value in (3, False, " sad ", '["a", 2]', "[0-10)")]
    ['3', 'false', 'sad', ['a', '2'], '[0-10)']
    """
    if isinstance(value, str) and _LIST.match(value):
        value = parsed(value, "the list of labels")
    return list(map(_name, value)) if isinstance(value, list) else _name(value)


def read_words(value: Any, _: Remarks) -> list[str]:
    words = _items(value, "the list of words")
    if not all(isinstance(word, str) for word in words):
        raise Fault("the words are not all strings")
    return words


def read_tags(value: Any, _: Remarks) -> list[str]:
    return list(map(_name, _items(value, "the list of tags")))


def read_passages(value: Any, _: Remarks) -> list[str]:
    """One text, or several."""
    if isinstance(value, str) and value.startswith('["') and value.endswith('"]'):
        try:
            value = parsed(value, "")
        except Fault:
            return [value]
    passages = value if isinstance(value, list) else [value]
    if wrong := [one for one in passages if not isinstance(one, str)]:
        raise Fault(f"a positive or a negative is {kind_of(wrong[0])}, not a string")
    return passages


def _name(value: Any) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    if not isinstance(value, str | int | float | Decimal):
        raise Fault(f"a label is {kind_of(value)}, not a name or a number")
    if (isinstance(value, float) and math.isnan(value)) or not str(value).strip():
        raise Fault(f"a label is missing ({quoted([value])})")
    return str(value).strip()


def _items(value: Any, what: str) -> list[Any]:
    """A table holds a list as JSON, or with spaces between its items."""
    if isinstance(value, str):
        value = parsed(value, what) if _LIST.match(value) else value.split()
    if not isinstance(value, list):
        raise Fault(f"{what} is {kind_of(value)}, not a list")
    return value
