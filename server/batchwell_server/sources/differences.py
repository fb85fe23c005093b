"""How a source's files differ from those of its pin."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from batchwell_server.sources.extents import File
from batchwell_server.sources.marks import NO_MARK, marks_of, time_mark
from batchwell_server.sources.pin import Pin, numbers_by_key

_NAMED = 5


@dataclass(frozen=True)
class Differences:
    removed: list[str] = field(default_factory=list)
    changed: list[str] = field(default_factory=list)
    added: list[str] = field(default_factory=list)
    # Written anew, with the same size and the same bytes as far as they were read: copies, or edits.
    doubtful: list[str] = field(default_factory=list)

    def __bool__(self) -> bool:
        return bool(self.removed or self.changed or self.added)

    def __str__(self) -> str:
        """
        >>> str(Differences(removed=["a.gz", "b.gz"], added=["c.gz"]))
        'removed: a.gz, b.gz; new: c.gz'
        """
        kinds = {"removed": self.removed, "changed": self.changed, "new": self.added}
        return "; ".join(f"{kind}: {some_of(names)}" for kind, names in kinds.items() if names)


def compare(pin: Pin, files: Sequence[File]) -> Differences:
    old, new = numbers_by_key(pin.outline.names), numbers_by_key(file.name for file in files)
    found = Differences(
        removed=[key[0] for key in old if key not in new], added=[key[0] for key in new if key not in old]
    )
    pairs = [(number, files[new[key]]) for key, number in old.items() if key in new]
    for (number, file), mark in zip(
        pairs, marks_of([file for _, file in pairs], pin.mark_bytes), strict=True
    ):
        has_marks = NO_MARK not in (mark, pin.marks[number])
        if file.size != pin.outline.sizes[number] or (has_marks and mark != pin.marks[number]):
            found.changed.append(file.name)
        elif time_mark(file, pin.mark_bytes) != pin.times[number]:
            found.doubtful.append(file.name)
    return found


def some_of(names: Sequence[str]) -> str:
    more = f" and {len(names) - _NAMED:,} more" if len(names) > _NAMED else ""
    return ", ".join(names[:_NAMED]) + more
