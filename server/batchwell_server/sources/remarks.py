"""What the reading of one value finds to tell, beside the value itself."""

from collections.abc import Collection, Mapping
from typing import Any

# Keys of `Chunk.counts`. An unused field's name still lacks its column: "unused..content.annotations".
Remarks = list[str]


def has_value(value: Any) -> bool:
    """0 and False are values. So that a table reads like JSON, "[]" is none."""
    return value not in ("[]", "{}") if value else value == 0


def remark_others(given: Mapping[str, Any], used: Collection[str], path: str, remarks: Remarks) -> None:
    """Report the keys that were not used of an object that stands at `path` in its column."""
    remarks += [f"unused.{path}.{key}" for key in given if key not in used and has_value(given[key])]
