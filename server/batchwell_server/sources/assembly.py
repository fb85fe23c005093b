"""From a block's records to a chunk: read the roles, drop the records to skip, and count unused fields."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any, cast

import numpy as np

from batchwell_server.core.examples import LOSS_WEIGHT
from batchwell_server.core.images import StoredImage
from batchwell_server.sources.chunk import Chunk, Reading
from batchwell_server.sources.columns import (
    Column,
    Field,
    attachment_fault,
    find_attachments,
    pick,
    present_of,
    read_field,
    repeats,
    spelling_of,
)
from batchwell_server.sources.computed.preparation import Prepared
from batchwell_server.sources.computed.transforms import OUTPUT_BITS
from batchwell_server.sources.extras import SKIP_ROLES, Extra, add_extra, reason_to_skip
from batchwell_server.sources.faults import Fault
from batchwell_server.sources.findings import Findings
from batchwell_server.sources.formats.blocks import Block, Parsed, Record
from batchwell_server.sources.ignored_columns import is_ignored, remove_ignored
from batchwell_server.sources.images.files import ImageFinder
from batchwell_server.sources.images.marks import listed_images, place_images
from batchwell_server.sources.kept_columns import kept_values
from batchwell_server.sources.remarks import Remarks
from batchwell_server.sources.roles import ROLES
from batchwell_server.sources.split import in_validation
from batchwell_server.sources.suspects import TEXT_KINDS, RecordUse, is_flag, marks_place_of, suspect_kind
from batchwell_server.sources.unused import Leftover, Use, find_leftovers, with_values
from batchwell_server.sources.weights import GRADED

# This many of a chunk's records are compared, to see whether a column only repeats other columns.
_COMPARED_RECORDS = 32


@dataclass(frozen=True)
class FileShape:
    """Which columns of a file hold the roles that a task reads."""

    fields: tuple[Field, ...] = ()
    extras: tuple[Extra, ...] = ()
    record_use: RecordUse = RecordUse()  # noqa: RUF009 (it is a tuple)
    # If the first release read this file differently: the keyword (`format` or `encoding`) that it ignored.
    corrected: str = ""
    # Unread columns that need no warning, because in the first records they hold only flags or repeated text.
    harmless: frozenset[str] = frozenset()
    # As in `Scan`.
    needed: frozenset[Column] = frozenset()
    extra_columns: frozenset[Column] = frozenset()


def assemble(
    block: Block,
    prepared: Prepared,
    shape: FileShape,
    reading: Reading,
    computed_from: Sequence[Column],
    finder: ImageFinder | None = None,
) -> Chunk:
    """`computed_from` are the columns that expressions have read."""
    return _Assembly(prepared.parsed, shape, reading).chunk(block, prepared, computed_from, finder)


class _Assembly:
    def __init__(self, parsed: Parsed, shape: FileShape, reading: Reading) -> None:
        self._parsed, self._shape, self._reading = parsed, shape, reading
        self._records, self._faults = cast(list[Record], parsed.records), dict[int, Fault]()
        if Fault in set(map(type, self._records)):
            self._faults = {at: one for at, one in enumerate(parsed.records) if isinstance(one, Fault)}
            self._records = [{} if isinstance(one, Fault) else one for one in parsed.records]
        self._keys = frozenset[Column]().union(*self._records)
        if reading.ignore:
            remove_ignored(self._records, self._keys, reading.ignore)
        self._extras = [extra for extra in shape.extras if present_of(extra.columns, self._keys)]
        self._columns: dict[str, list[Any]] = {}
        self._names: dict[str, str] = {}
        self._remarks: dict[int, Remarks] = defaultdict(list)
        self._uses: list[Use] = []
        self._images: list[list[StoredImage]] = []
        self._findings = Findings(shape.record_use, reading.ignore)

    def chunk(
        self, block: Block, prepared: Prepared, computed_from: Sequence[Column], finder: ImageFinder | None
    ) -> Chunk:
        parsed = self._parsed
        self._findings.counts["read"] = len(self._records) + len(prepared.filtered)
        if len(prepared.filtered):
            self._findings.add("skipped.filtered", int(prepared.filtered.min()), len(prepared.filtered))
        if repeated := parsed.repeated_headers:
            self._findings.counts["read"] += len(repeated)
            self._findings.add("skipped.repeated_header", repeated[0], len(repeated))
        if parsed.merged_lines:
            self._findings.counts["merged_lines"] = sum(parsed.merged_lines.values())
        for field in self._shape.fields:
            self._read(field)
        if finder:
            self._place_images(prepared, finder)
        self._reject_unread_media()
        if not self._reading.takes_weights:
            graded = (index for index, remarks in self._remarks.items() if GRADED in remarks)
            fault = Fault("a message has a weight other than 0 and 1, which this task has no use for")
            self._faults = dict.fromkeys(graded, fault) | self._faults
        self._uses += map(Use, (*self._reading.keep, *computed_from))
        values = kept_values(prepared.unmarked or self._records, self._keys, self._reading.keep)
        if prepared.loss_weights is not None:
            values[LOSS_WEIGHT] = prepared.loss_weights
        chunk = Chunk(
            columns=self._columns,
            names=self._names,
            records=parsed.numbers,
            output_bits=OUTPUT_BITS if self._reading.transform else 0,
            values=values,
            images=self._images,
            last=block.last,
            progress=block.progress,
            size=block.size,
            findings=self._findings,
            on_error=self._reading.on_error,
            settings=self._reading.settings,
            locate=parsed.locate,
        )
        for corrected in filter(None, (self._shape.corrected, parsed.corrected)):
            self._findings.counts[f"corrected.{corrected}"] += 1
        for index in parsed.merged_lines:
            self._remarks[index].append("noted.merged_lines")
        left_out = self._leave_out(chunk)
        for extra in self._extras:
            if extra.role not in SKIP_ROLES:
                self._add(extra, left_out)
        self._count_unused(chunk, left_out)
        if not left_out:
            return chunk
        kept = [index not in left_out for index in range(len(chunk))]
        columns = {role: list(compress(values, kept)) for role, values in self._columns.items()}
        mask = np.array(kept, bool)
        values = {name: one[mask] for name, one in chunk.values.items()}
        images = list(compress(self._images, kept))
        return replace(chunk, columns=columns, records=parsed.numbers[mask], values=values, images=images)

    def _place_images(self, prepared: Prepared, finder: ImageFinder) -> None:
        columns = self._reading.image_columns
        self._images = [[] for _ in self._records]
        self._use_first(columns, None)
        for index, value in enumerate(pick(self._records, self._keys, columns)):
            if index in self._faults:
                continue
            roles = {role: values[index] for role, values in self._columns.items()}
            try:
                sources = listed_images(value), prepared.part_images[index]
                changed, self._images[index] = place_images(roles, *sources, finder.read)
            except Fault as fault:
                self._faults[index] = fault
            else:
                for role, messages in changed.items():
                    self._columns[role][index] = messages

    def _read(self, field: Field) -> None:
        records, keys = self._records, self._keys
        values, may_be_faulty = read_field(field, records, keys, self._remarks)
        if may_be_faulty:
            self._keep_numbers_verbatim(values, field)
            self._faults = {at: one for at, one in enumerate(values) if isinstance(one, Fault)} | self._faults
        self._faults = find_attachments(field, records, keys) | self._faults
        missing = 0 if field.required else values.count(None)
        if field.required or missing < len(values):
            self._columns[field.role] = values
            self._names[field.role] = spelling_of(field.columns, keys)
        # Context, history and mask columns count as used only in records that have the role itself.
        present = (
            [at for at, one in enumerate(values) if one is not None] if 0 < missing < len(values) else None
        )
        self._use_first(field.columns, None)
        if missing < len(values):
            for columns in filter(None, (field.context, field.history, ROLES[field.role].mask)):
                self._use_first(columns, present)

    def _use_first(self, columns: tuple[Column, ...], among: list[int] | None) -> None:
        """Mark as used, in each record, the first of `columns` with a value: the one that `pick` reads."""
        found = present_of(columns, self._keys)
        for column in found:
            self._uses.append(Use(column, among))
            if column != found[-1]:
                values = pick(self._records, self._keys, [column])
                among = [at for at in (range(len(values)) if among is None else among) if values[at] is None]

    def _keep_numbers_verbatim(self, values: list[Any], field: Field) -> None:
        """Keep numbers as they were written, so that the answer 2.50 becomes "2.50" and not "2.5"."""
        verbatim = self._parsed.verbatim
        for column in (*field.columns, *field.context) if verbatim else ():
            for index, value in enumerate(pick(self._records, self._keys, [column])):
                if type(value) is float and isinstance(values[index], str):
                    values[index] = read_field(field, [self._verbatim(index)], self._keys)[0][0]

    def _verbatim(self, index: int) -> Record:
        if not self._parsed.verbatim:
            return self._records[index]
        record = cast(Record, self._parsed.verbatim(index))
        remove_ignored([record], list(record), self._reading.ignore)
        return record

    def _reject_unread_media(self) -> None:
        """Reject records whose text has a placeholder, such as "<image>", for media in an unread column."""
        field = next((field for field in self._shape.fields if field.attachments), None)
        for name in sorted(map(str, (*self._keys, *self._parsed.filled))) if field else ():
            if suspect_kind(name, self._shape.record_use) != "media" or is_ignored(
                name, self._reading.ignore
            ):
                continue
            assert field
            if name in self._parsed.filled:
                indices = np.flatnonzero(self._parsed.filled[name]).tolist()
            else:
                values = pick(self._records, self._keys, [name])
                indices = [index for index in with_values(values) if not is_flag(values[index], "media")]
            for index in set(indices) - self._faults.keys():
                if marks_place_of(name, str(self._columns[field.role][index])):
                    self._faults[index] = attachment_fault(field, name, "not_text")
                    self._findings.counts["corrected.media"] += 1

    def _leave_out(self, chunk: Chunk) -> set[int]:
        """The records that are broken, that belong to the other split, or that say not to train on them."""
        reading, faults = self._reading, self._faults
        for index in sorted(faults):
            chunk.reject(index, faults[index].reason, faults[index].cause)
        left_out = set(faults)
        if reading.split:
            held_out = reading.split == "train"
            others = [
                index
                for index, decider in self._split_deciders(chunk)
                if in_validation(self._columns, decider, reading.validation_share, self._images) == held_out
            ]
            if others:
                self._findings.add("skipped.other_split", int(chunk.records[others[0]]), len(others))
            left_out.update(others)
        if LOSS_WEIGHT in chunk.values:
            for index in sorted(set(np.flatnonzero(chunk.values[LOSS_WEIGHT] == 0).tolist()) - left_out):
                chunk.count(index, "skipped.zero_weight")
                left_out.add(index)
        for extra in self._extras:
            for column, values, indices in self._values_of(extra) if extra.role in SKIP_ROLES else ():
                reasons = {at: reason_to_skip(extra.role, values[at]) for at in indices if at not in left_out}
                self._uses.append(Use(column, [at for at in reasons if reasons[at] is not None]))
                for index in (at for at in reasons if reasons[at]):
                    chunk.count(index, f"skipped.{reasons[index]}")
                    self._findings.counts["corrected.weights"] += 1
                    left_out.add(index)
        return left_out

    def _split_deciders(self, chunk: Chunk) -> Iterable[tuple[int, int]]:
        """Pair each valid record with the record that decides its split.

        That is the record itself, or the first of those that a transform made from the same input record.
        """
        valid = [index for index in range(len(chunk)) if index not in self._faults]
        if not chunk.output_bits:
            return zip(valid, valid, strict=True)
        origins = chunk.records[valid] >> chunk.output_bits
        return zip(valid, (valid[at] for at in origins.searchsorted(origins).tolist()), strict=True)

    def _values_of(self, extra: Extra) -> list[tuple[Column, list[Any], Sequence[int]]]:
        """For each of the extra's columns that is present: its values, and the records that have one."""
        present = present_of(extra.columns, self._keys)
        picked = ((column, pick(self._records, self._keys, [column])) for column in present)
        return [(column, values, with_values(values)) for column, values in picked]

    def _add(self, extra: Extra, left_out: set[int]) -> None:
        done = set(left_out)
        for column, values, indices in self._values_of(extra):
            name, used = spelling_of([column], self._keys), []
            for index in (at for at in indices if at not in done):
                value, remarks = values[index], Remarks()
                if type(value) is float:
                    value = pick([self._verbatim(index)], self._keys, [column])[0]
                record = {role: column[index] for role, column in self._columns.items()}
                if add_extra(extra.role, name, value, record, remarks):
                    used.append(index)
                    self._remarks[index] += (one.replace("unused.", f"unused.{name}", 1) for one in remarks)
                    for role, changed in record.items():
                        if role not in self._columns:
                            self._columns[role], self._names[role] = [None] * len(values), name
                        self._columns[role][index] = changed
            done.update(used)
            self._uses.append(Use(column, used))

    def _count_unused(self, chunk: Chunk, left_out: set[int]) -> None:
        findings, records = self._findings, chunk.records
        for index in sorted(self._remarks.keys() - left_out):
            for key in dict.fromkeys(self._remarks[index]):
                if key.startswith("unused."):
                    chunk.leave_unused(index, key.removeprefix("unused."))
                else:
                    chunk.count(index, key)
        for name, indices, values in self._leftovers():
            if left_out:
                indices = [index for index in indices if index not in left_out]
            if not indices:
                continue
            if (kind := suspect_kind(name, self._shape.record_use)) and name not in self._shape.harmless:
                suspect = self._first_with_new_content(indices, values, kind) if values else indices[0]
                if suspect is not None:
                    findings.add_suspect(name, records.item(suspect), kind)
            findings.add_unused(name, records.item(indices[0]), len(indices))
        for name in self._parsed.beside if len(chunk) else ():
            chunk.leave_unused(0, name)

    def _leftovers(self) -> list[Leftover]:
        """The fields that nothing read. A column that was not parsed at all comes without values."""
        # A column that the spec selects by number is also present under its name, so mark that as used too.
        names = self._parsed.unread
        named = [Use(names[at]) for at in self._keys if type(at) is int and at < len(names)] if names else []
        leftovers = list(find_leftovers(self._records, self._keys, self._uses + named))
        for name, filled in self._parsed.filled.items():
            indices = np.flatnonzero(filled).tolist() if b"\0" in filled.tobytes() else range(len(filled))
            leftovers.append((name, indices, []))
        return leftovers

    def _first_with_new_content(self, indices: Sequence[int], values: Sequence[Any], kind: str) -> int | None:
        """The first record in which the field adds something to what was read, if there is one.

        Many datasets repeat a prompt or an answer in a separate column, and leaving that unread loses
        nothing.
        """
        columns = self._columns.values() if kind in TEXT_KINDS else ()
        for index in indices[:_COMPARED_RECORDS]:
            value = values[index]
            if not (columns and repeats(value, [column[index] for column in columns])) and not is_flag(
                value, kind
            ):
                return index
        return None
