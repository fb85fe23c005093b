"""How a source's files differ from those of its pin."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from batchwell_server.sources.checksums import NO_CHECKSUM, checksums_of, time_hash
from batchwell_server.sources.extents import File
from batchwell_server.sources.pin import Pin, numbers_by_key

_NAMED = 5


@dataclass(frozen=True)
class Differences:
    removed: list[str] = field(default_factory=list)
    changed: list[str] = field(default_factory=list)
    added: list[str] = field(default_factory=list)
    # Files with a new time or ETag, but the same size and checksum. They are copies, or undetected edits.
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
    for (number, file), checksum in zip(
        pairs, checksums_of([file for _, file in pairs], pin.checksum_bytes), strict=True
    ):
        has_checksums = NO_CHECKSUM not in (checksum, pin.marks[number])
        if file.size != pin.outline.sizes[number] or (has_checksums and checksum != pin.marks[number]):
            found.changed.append(file.name)
        elif time_hash(file, pin.checksum_bytes) != pin.times[number]:
            found.doubtful.append(file.name)
    return found


def some_of(names: Sequence[str]) -> str:
    more = f" and {len(names) - _NAMED:,} more" if len(names) > _NAMED else ""
    return ", ".join(names[:_NAMED]) + more
