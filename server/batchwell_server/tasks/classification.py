"""`classification`: one class, several labels or a number, for a text or a pair of texts."""

import math
import re
from collections.abc import Mapping, Set
from itertools import chain
from typing import Annotated, Any

import numpy as np
from msgspec import Meta

from batchwell.errors import DataError, SpecError
from batchwell.v1.run_pb2 import Scatter, Tensor
from batchwell_server.core.arrays import Array, Bools, Ints, true_ranges
from batchwell_server.core.counts import Counts
from batchwell_server.core.examples import Examples
from batchwell_server.core.spec import check_choice
from batchwell_server.core.tokens import concatenate
from batchwell_server.sources.chunk import Chunk, Shape
from batchwell_server.sources.faults import Fault, quoted
from batchwell_server.tasks import overlong
from batchwell_server.tasks.encoder_inputs import EncoderInputs
from batchwell_server.tasks.labels import (
    MAX_LABELS,
    LabelMap,
    TooFewLabelsError,
    canonical,
    check_count,
    names_in,
)
from batchwell_server.tasks.task import Observation, Options
from batchwell_server.tensors.encodings import alternate, integers, tensor
from batchwell_server.tensors.frame import Frame
from batchwell_server.tensors.grid import IGNORED_LABEL
from batchwell_server.tensors.per_row import numbers
from batchwell_server.tokenizer.tokenizer import Tokenizer

# The values of `problem_type` in a transformers config.
SINGLE, MULTI, REGRESSION = "single_label_classification", "multi_label_classification", "regression"
_FLAGS = {"0": 0, "1": 1, "false": 0, "true": 1}
_MAX_SPARSE_CLASSES = 1000


class ClassificationOptions(Options, frozen=True):
    # Each option that is left out is inferred from the data.
    labels: Annotated[tuple[str | int, ...], Meta(max_length=MAX_LABELS)] = ()
    problem_type: str = ""
    # Whether a record's list has a 0 or 1 for every label, instead of the names or ids of those that apply.
    multi_hot: bool | None = None


class Classification(EncoderInputs[ClassificationOptions]):
    """A cached example has two parts. The second is empty unless `values["paired"]` is 1."""

    shapes = (Shape(("text", "text_pair", "label")), Shape(("text", "label")))
    overlong_choices = ("truncate", "truncate_left", "drop")
    why_not_packed = "a model gives one prediction for a row"
    avoids_filler = True

    def configure(self) -> None:
        options = self.options
        self.refuse_dense_mask()
        self.room_in(self.vocabulary.single)
        if options.problem_type:
            check_choice("problem_type", options.problem_type, (SINGLE, MULTI, REGRESSION))
        if options.problem_type == REGRESSION and len(options.labels) > 1:
            raise SpecError("A regression has one target. Pass its name alone in labels, or leave that out.")
        if options.multi_hot and options.problem_type in (SINGLE, REGRESSION):
            raise SpecError(f'multi_hot needs problem_type="{MULTI}". Pass that, or leave it out.')
        self.map = LabelMap(options.labels)
        self.label_names, self.problem_type = self.map.names, options.problem_type
        self.scans = True

    def observe(self, chunk: Chunk) -> set[Observation]:
        labels = chunk.columns["label"]
        names = {label for label in labels if isinstance(label, str)}
        lists = {tuple(label) for label in labels if not isinstance(label, str)}
        is_open = not self.problem_type and len(self.label_names) < 2
        # A single name in `labels` can only be a regression's target, so then any number means regression.
        # Otherwise only a fraction does.
        is_target = _is_number if self.label_names and not _is_number(self.label_names[0]) else _is_fraction
        if self.problem_type == REGRESSION or (is_open and any(map(is_target, names))):
            return {("kind", "number")}
        seen = {("name", name) for name in chain(names, *lists)}
        for one in lists:
            seen.add(
                ("flags", str(len(one)))
                if all(canonical(name) in _FLAGS for name in one)
                else ("kind", "list")
            )
        return seen

    def settle(self, seen: Mapping[str, Set[Observation]], complete: bool) -> dict[str, Any] | None:
        options, found = self.options, set[Observation]().union(*seen.values())
        if options.problem_type == REGRESSION or ("kind", "number") in found:
            return {"problem_type": REGRESSION, "labels": list(options.labels) or ["target"]}
        check_count(len(found))
        if not (complete or (found and options.labels)):
            return None
        widths = {int(value) for kind, value in found if kind == "flags"}
        has_lists = bool(widths or options.multi_hot or ("kind", "list") in found)
        problem_type = options.problem_type or (MULTI if has_lists else SINGLE)
        multi_hot = options.multi_hot
        if multi_hot is None:
            multi_hot = (
                problem_type == MULTI and ("kind", "list") not in found and len(widths) == 1 < min(widths)
            )
        names = [str(at) for at in range(max(widths, default=0))] if multi_hot else []
        names = list(self.map.names) or names or names_in(name for kind, name in found if kind == "name")
        if not options.labels:
            _check_distinct(names, may_be_lists=not options.problem_type)
        if not (options.labels or options.problem_type or has_lists):
            _check_not_quantities(names, len(found))
        if len(names) < 2:
            raise TooFewLabelsError(
                f"There is only the label {quoted(names)}, and a model would take that for a regression. "
                "Pass the names of all classes in the option labels."
            )
        return {"problem_type": problem_type, "labels": names, "multi_hot": multi_hot or None}

    def encode(self, chunk: Chunk, tokenizer: Tokenizer) -> Examples:
        texts, pairs = chunk.columns["text"], chunk.columns.get("text_pair", [None] * len(chunk))
        kept, targets = [], []
        for index, label in enumerate(chunk.columns["label"]):
            try:
                if pairs[index] is not None and not self.vocabulary.pair:
                    raise Fault("it has a text_pair, and the tokenizer takes no pairs")
                targets.append(self._target(label))
                kept.append(index)
                if any(text is not None and not text.strip() for text in (texts[index], pairs[index])):
                    chunk.count(index, "noted.empty_text")
            except KeyError as unknown:
                chunk.reject(index, "unknown_label", self.map.describe_unknown(unknown.args[0]))
            except Fault as fault:
                chunk.reject(index, fault.reason, fault.cause)
        parts = (tokenizer.encode([column[index] or "" for index in kept]) for column in (texts, pairs))
        paired = np.array([pairs[index] is not None for index in kept], np.uint8)
        return Examples(
            tuple(parts), chunk.records[kept], values={"label": self._pack(targets), "paired": paired}
        )

    def fit(self, examples: Examples, counts: Counts) -> Examples:
        vocabulary, paired = self.vocabulary, examples.values["paired"] > 0
        room = np.full(len(examples), self.room_in(vocabulary.single))
        if paired.any():
            room[paired] = self.room_in(vocabulary.pair)
        first, second = examples.parts
        lost = np.maximum(first.lengths + second.lengths - room, 0)
        if self.overlong == "drop":
            return examples.take(lost == 0)
        overlong.count_cuts(examples, lost, counts)
        limits = _longest_first(first.lengths, second.lengths, room)
        cut = (overlong.truncate(*one, self.overlong) for one in zip(examples.parts, limits, strict=True))
        return examples.with_parts(*cut)

    def add_noise(self, examples: Examples, key: int) -> Examples:
        """Add the special tokens. This task has no noise."""
        vocabulary, paired = self.vocabulary, examples.values["paired"] > 0
        rows = self.fill(vocabulary.single, examples.tokens.take(~paired))
        if paired.any():
            pairs = self.fill(vocabulary.pair, *examples.take(paired).parts)
            rows = concatenate([rows, pairs]).take(np.argsort(np.argsort(paired, kind="stable")))
        return examples.with_parts(rows)

    def count_labels(self, examples: Examples, leading: Bools | bool = True) -> Ints:
        return np.ones(len(examples), np.int64)

    def tensors(self, frame: Frame) -> dict[str, Tensor]:
        stored, rows = frame.examples.values["label"], frame.batch_rows
        if self.problem_type == REGRESSION:
            labels = numbers(stored, rows)
        elif self.problem_type == MULTI:
            count = len(self.label_names)
            flags = np.unpackbits(stored, axis=1, count=count).ravel()
            labels = tensor("float32", rows, np.full_like(rows, count), integers=integers(flags))
        else:
            lengths = integers(alternate(*true_ranges(~frame.filler), len(stored)))
            real = Scatter(lengths=lengths, values=integers(stored[~frame.filler]), fill=IGNORED_LABEL)
            labels = tensor("int64", rows, scatter=real)
        return self.inputs(frame) | {"labels": labels}

    def _target(self, label: str | list[str]) -> Any:
        """Return a number for a regression, a class id for a single label, or a list of ids for several."""
        if self.problem_type == MULTI and self.options.multi_hot:
            flags = [] if isinstance(label, str) else [_FLAGS.get(canonical(one)) for one in label]
            if len(flags) != len(self.label_names) or None in flags:
                raise Fault(f"its label is not a list of {len(self.label_names)} zeros and ones")
            return np.flatnonzero(np.array(flags)).tolist()
        if self.problem_type == MULTI:
            return self.map.ids([label] if isinstance(label, str) else label)
        if not isinstance(label, str):
            raise Fault(f'it has a list of labels (for those, pass the option problem_type="{MULTI}")')
        if self.problem_type == SINGLE:
            return self.map.ids([label])[0]
        if not abs(number := _as_number(label)) < 1e38:
            cause = (
                f'its label {quoted([label])} is no finite number (for classes, pass problem_type="{SINGLE}")'
            )
            raise Fault(cause, "unknown_label")
        return number

    def _pack(self, targets: list[Any]) -> Array:
        if self.problem_type != MULTI:
            return np.array(targets, np.float32 if self.problem_type == REGRESSION else np.uint32)
        flags = np.zeros((len(targets), len(self.label_names)), bool)
        flags[np.repeat(np.arange(len(targets)), list(map(len, targets))), list(chain(*targets))] = True
        return np.packbits(flags, axis=1)


def _check_distinct(names: list[str], may_be_lists: bool) -> None:
    """Refuse label names from the data that are more likely mistakes than separate classes."""
    by_case: dict[str, str] = {}
    for name in names:
        if (other := by_case.setdefault(name.casefold(), name)) != name:
            raise DataError(
                f"The labels {quoted([other, name])} differ only in case. Spell them alike, or if they are "
                "two classes, pass all names in the option labels."
            )
    for name in names if may_be_lists else ():
        items = [item.strip() for item in re.split("[,;|]", name)]
        if len(items) > 1 and all(
            item.casefold() in by_case or item.lstrip("-").isdecimal() for item in items
        ):
            raise DataError(
                f"The label {quoted([name])} may be several labels, or a number with a decimal comma. Write "
                f'those as a JSON list, or with a point. If it is one class, pass problem_type="{SINGLE}".'
            )


def _check_not_quantities(names: list[str], occurring: int) -> None:
    """Refuse whole numbers such as prices or years. Every number up to the largest would become a class."""
    if len(names) > max(_MAX_SPARSE_CLASSES, 2 * occurring):
        raise DataError(
            f"The labels are whole numbers up to {names[-1]}, of which only {occurring:,} occur. Pass the "
            f'option problem_type="{REGRESSION}", or if they are the ids of classes, "{SINGLE}".'
        )


def _as_number(label: str) -> float:
    try:
        return float(label)
    except ValueError:
        return math.nan


def _is_number(label: str) -> bool:
    return math.isfinite(_as_number(label))


def _is_fraction(label: str) -> bool:
    return _as_number(label) % 1 > 0


def _longest_first(first: Ints, second: Ints, room: Ints) -> tuple[Ints, Ints]:
    """The tokens that each text of a pair keeps, as with `truncation=True`.

    The longer text is cut first. If both are cut and `room` is odd, the longer keeps one token more.

    >>> _longest_first(np.array([9, 2, 8]), np.array([8, 9, 8]), np.array([7, 7, 7]))
    (array([4, 2, 3]), array([3, 5, 4]))
    """
    shorter = np.minimum(np.minimum(first, second), room // 2)
    first_is_longer = first > second
    return np.where(first_is_longer, room - shorter, shorter), np.where(
        first_is_longer, shorter, room - shorter
    )
