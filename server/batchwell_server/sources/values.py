"""Structured values inside a record."""

import json
from typing import Any

from batchwell_server.sources.faults import Fault, quoted, too_deep
from batchwell_server.sources.limits import MAX_NESTING

_decode = json.JSONDecoder(strict=False).decode
_CONTAINERS = (dict, list)


def parsed(value: Any, what: str) -> Any:
    """Parse a string as JSON, since tables and many JSON files hold structured values that way."""
    if not isinstance(value, str):
        return value
    try:
        result = _decode(value)
        if "\\ud" in value or "\\uD" in value:
            json.dumps(result, ensure_ascii=False).encode()
    except ValueError:
        raise Fault(f"{what} is a string that is not valid JSON: {quoted([value])}") from None
    except RecursionError:
        raise too_deep() from None
    return result


def listed(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, list) else [value]


def check_depth(value: Any, depth: int = 1) -> None:
    """Refuse a value that is nested too deeply for a template to print."""
    if isinstance(value, _CONTAINERS):
        if depth > MAX_NESTING:
            raise too_deep()
        for item in value.values() if isinstance(value, dict) else value:
            if type(item) is not str and isinstance(item, _CONTAINERS):
                check_depth(item, depth + 1)
