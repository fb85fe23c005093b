"""The counters from reading and encoding a chunk, and the records that they refer to."""

from array import array
from collections import Counter
from collections.abc import Collection

from batchwell_server.sources.ignored_columns import is_ignored
from batchwell_server.sources.suspects import RecordUse, suspect_kind

# Limits the number of counters, for data in which every record has keys of its own.
_MAX_UNUSED_NAMES = 100
_MAX_NAME_LENGTH = 100
_OTHER_FIELDS = "(other fields)"


class Findings:
    """The keys of `counts`:

    | key | counts |
    |---|---|
    | `read` | all records met |
    | `skipped.<reason>` | those left out |
    | `noted.<note>` | those that deserve a look |
    | `unused.<field>` | those with a value that nothing read |
    | `suspect.<kind>.<field>` | above 0 if that field is worth a warning. The kind picks the remedy |
    | `corrected.<what>` | above 0 if the first release may have made other ids, or kept other records |
    """

    def __init__(self, record_use: RecordUse, ignore: Collection[str]) -> None:
        self._setting = record_use
        self.counts: Counter[str] = Counter()
        # For each key, values of `Chunk.records`: all counted records for a note, and else only the first.
        self.records: dict[str, array[int]] = {}
        self._ignore = ignore
        self._fields: set[str] = set()

    def add(self, key: str, record: int, count: int = 1) -> None:
        """Count this many records, of which `record` is the first."""
        if (known := self.records.get(key)) is None:
            self.counts[key], self.records[key] = count, array("q", [record])
            return
        self.counts[key] += count
        if key.startswith("noted."):
            known.append(record)
        elif record < known[0]:
            known[0] = record

    def add_note(self, key: str, records: list[int]) -> None:
        self.counts[key] += len(records)
        self.records.setdefault(key, array("q")).fromlist(records)

    def add_unused(self, field: str, record: int, count: int = 1) -> None:
        if name := self._name(field):
            self.add(f"unused.{name}", record, count)

    def add_suspect(self, field: str, record: int, kind: str | None = None) -> None:
        """Flag an unused field for a warning. By default, `kind` follows from its name. "" flags nothing."""
        kind = suspect_kind(field, self._setting) if kind is None else kind
        if kind and (name := self._name(field, bounded=False)):
            self.add(f"suspect.{kind}.{name}", record)

    def _name(self, field: str, bounded: bool = True) -> str:
        """The field's name in a counter, or "" if `ignore` names it."""
        if len(self._fields) >= _MAX_UNUSED_NAMES * (1 if bounded else 2) and field not in self._fields:
            return _OTHER_FIELDS
        self._fields.add(field)
        if self._ignore and is_ignored(field, self._ignore):
            return ""
        name = field[:_MAX_NAME_LENGTH]
        return name if name.isascii() else name.encode(errors="replace").decode()
