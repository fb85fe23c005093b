"""Counter keys that reading a value reports, beside the value itself."""

from collections.abc import Collection, Mapping
from typing import Any

# Keys of `Chunk.counts`. In an unused field's name, such as "unused..content.annotations", the caller still
# has to insert the column between the first two dots.
Remarks = list[str]


def has_value(value: Any) -> bool:
    """Whether a value is not empty. 0 and False are values, and "[]" and "{}" (from a table) are not."""
    return value not in ("[]", "{}") if value else value == 0


def remark_others(given: Mapping[str, Any], used: Collection[str], path: str, remarks: Remarks) -> None:
    """Report the keys of `given` that are not in `used`. `path` is the object's path inside its column."""
    remarks += [f"unused.{path}.{key}" for key in given if key not in used and has_value(given[key])]
