"""A block's records after their source's transform, filter, templates and loss weight, in that order."""

from collections.abc import Collection, Sequence
from copy import copy
from dataclasses import dataclass, replace
from decimal import Decimal
from itertools import chain, compress
from typing import Any, cast

import numpy as np

from batchwell_server.core.arrays import Array, Bools, Ints, restart_positions
from batchwell_server.core.spec import MAX_LOSS_WEIGHT
from batchwell_server.core.transform import Transform
from batchwell_server.sources.columns import Column, top_columns_of
from batchwell_server.sources.computed.expressions import Expression, compile_expression
from batchwell_server.sources.computed.operands import Cell, is_missing
from batchwell_server.sources.computed.transforms import OUTPUT_BITS, load_transform
from batchwell_server.sources.faults import Fault, kind_of
from batchwell_server.sources.formats.blocks import Parsed, Record
from batchwell_server.sources.ignored_columns import remove_ignored
from batchwell_server.sources.images.marks import mark_parts

# The reasons for skipping a record that was itself readable.
COMPUTING_REASONS = ("expression", "transform")

_NO_NUMBERS = np.zeros(0, np.int64)


@dataclass(frozen=True)
class Prepared:
    # Each record holds a template's value under the template's text as the key, since that is the name that
    # `columns` gives for the role.
    parsed: Parsed
    # The numbers of the records that the transform or the filter left out.
    filtered: Ints
    # One for each record, if the source has a `loss_weight`.
    loss_weights: Array | None = None
    # For each record, if images are read: those that its messages held, as `mark_parts` gives them.
    part_images: Sequence[Sequence[Any]] = ()
    # If images are read: the records as they were before that.
    unmarked: list[Record] | None = None


class Preparer:
    def __init__(
        self,
        transform: Transform | None,
        where: str,
        templates: Sequence[tuple[str, str]],
        loss_weight: str,
        image_columns: tuple[Column, ...] = (),
    ) -> None:
        """`templates` are pairs of a role and its template."""
        self.transform = transform
        self.image_columns = image_columns
        self.where = compile_expression("where", where) if where else None
        self.templates = {
            text: compile_expression(f'columns["{role}"]', text, is_template=True) for role, text in templates
        }
        self.loss_weight = compile_expression("loss_weight", loss_weight) if loss_weight else None
        self.expressions = [one for one in (self.where, *self.templates.values(), self.loss_weight) if one]
        # All that the expressions read.
        self.columns = tuple(dict.fromkeys(name for one in self.expressions for name in one.columns))

    def without_filter(self) -> "Preparer":
        unfiltered = copy(self)
        unfiltered.where = None
        return unfiltered

    def transformed(self, parsed: Parsed, ignore: Collection[str]) -> Prepared:
        """Apply the transform. Record numbers get `OUTPUT_BITS` more bits, which number its outputs."""
        if ignore and (self.transform or self.expressions):
            records = _without_faults(parsed.records)
            remove_ignored(records, frozenset[Column]().union(*records), ignore)
        if not self.transform:
            return Prepared(parsed, _NO_NUMBERS)
        outputs = load_transform(self.transform).apply(parsed.records)
        counts = np.fromiter(map(len, outputs), np.int64, len(outputs))
        numbers, firsts = parsed.numbers << OUTPUT_BITS, counts.cumsum() - counts
        made = Parsed(
            list(chain.from_iterable(outputs)),
            numbers.repeat(counts) + restart_positions(counts),
            lambda number: parsed.locate(number >> OUTPUT_BITS),
            repeated_headers=[number << OUTPUT_BITS for number in parsed.repeated_headers],
            merged_lines={int(firsts[at]): lines for at, lines in parsed.merged_lines.items() if counts[at]},
            beside=parsed.beside,
            all_text=parsed.all_text,
        )
        return Prepared(made, numbers[counts == 0])

    def prepare(self, parsed: Parsed, ignore: Collection[str]) -> Prepared:
        prepared = self._computed(parsed, ignore)
        if not self.image_columns:
            return prepared
        records = _without_faults(prepared.parsed.records)
        if ignore:
            remove_ignored(records, frozenset[Column]().union(*records), ignore)
        unmarked = list(map(copy, records))
        return replace(prepared, part_images=list(map(mark_parts, records)), unmarked=unmarked)

    def _computed(self, parsed: Parsed, ignore: Collection[str]) -> Prepared:
        prepared = self.transformed(parsed, ignore)
        if not self.expressions:
            return prepared
        parsed, filtered, weights = prepared.parsed, prepared.filtered, None
        keys = frozenset[Column]().union(*_without_faults(parsed.records))
        if self.where:
            parsed, matches = _evaluate(self.where, parsed, keys)
            if not all(matches):
                kept = np.fromiter(map(bool, matches), bool, len(matches))
                parsed, filtered = _take(parsed, kept), np.append(filtered, parsed.numbers[~kept])
        for text, template in self.templates.items():
            parsed, values = _evaluate(template, parsed, keys)
            for record, value in zip(_without_faults(parsed.records), values, strict=True):
                record[text] = value
        if self.templates and parsed.verbatim:
            parsed = _with_computed_verbatim(parsed, list(self.templates))
        if self.loss_weight:
            parsed, values = _evaluate(self.loss_weight, parsed, keys)
            values = list(map(_read_weight, values))
            parsed = _with_faults(parsed, values)
            weights = np.array([1 if isinstance(one, Fault) else one for one in values], np.float32)
        return Prepared(parsed, filtered, weights)


def top_columns_read_by(expressions: Collection[Expression | None]) -> frozenset[Column]:
    return frozenset(
        top for one in expressions if one for name in one.columns for top in top_columns_of(name)
    )


def _without_faults(records: list[Record | Fault]) -> list[Record]:
    if Fault not in set(map(type, records)):
        return cast(list[Record], records)
    return [{} if isinstance(one, Fault) else one for one in records]


def _evaluate(expression: Expression, parsed: Parsed, keys: Collection[Column]) -> tuple[Parsed, list[Any]]:
    """Evaluate the expression for each record, and return the records and the values.

    Both have a Fault for a record that already was one, or on which the expression fails.
    """
    records = _without_faults(parsed.records)
    values = expression.evaluate(
        records, keys, parsed.all_text, lambda index: parsed.locate(int(parsed.numbers[index]))
    )
    if records is not parsed.records:
        values = [
            old if isinstance(old, Fault) else new for old, new in zip(parsed.records, values, strict=True)
        ]
    return _with_faults(parsed, values), values


def _with_faults(parsed: Parsed, values: list[Any]) -> Parsed:
    if Fault not in set(map(type, values)):
        return parsed
    pairs = zip(parsed.records, values, strict=True)
    return replace(parsed, records=[value if isinstance(value, Fault) else one for one, value in pairs])


def _take(parsed: Parsed, kept: Bools) -> Parsed:
    indices, verbatim = np.flatnonzero(kept), parsed.verbatim
    merged = {int(indices.searchsorted(at)): lines for at, lines in parsed.merged_lines.items() if kept[at]}
    return replace(
        parsed,
        records=list(compress(parsed.records, kept.tolist())),
        numbers=parsed.numbers[kept],
        verbatim=verbatim and (lambda index: verbatim(int(indices[index]))),
        filled={name: filled[kept] for name, filled in parsed.filled.items()},
        merged_lines=merged,
    )


def _with_computed_verbatim(parsed: Parsed, names: list[str]) -> Parsed:
    def verbatim(index: int) -> Record | Fault:
        assert parsed.verbatim
        computed, written = parsed.records[index], parsed.verbatim(index)
        if isinstance(computed, Fault) or isinstance(written, Fault):
            return computed
        return written | {name: computed[name] for name in names}

    return replace(parsed, verbatim=verbatim)


def _read_weight(value: Any) -> float | Fault:
    if isinstance(value, Fault):
        return value
    number = value.number() if isinstance(value, Cell) else value
    if isinstance(number, int | float | Decimal) and 0 <= number <= MAX_LOSS_WEIGHT:
        return float(number)
    what = (
        "no value"
        if is_missing(value)
        else f"{value!r:.40}"
        if isinstance(value, str | int | float)
        else kind_of(value)
    )
    return Fault(f"loss_weight gives {what}, not a number from 0 to {MAX_LOSS_WEIGHT:,}", "expression")
