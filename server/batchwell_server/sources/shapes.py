"""Which of a task's shapes a file has, and in which columns. Its first records decide."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from batchwell.errors import DataError, SpecError
from batchwell_server.sources.chunk import Shape
from batchwell_server.sources.columns import Column, Field, as_messages, pick, read_field, top_columns_of
from batchwell_server.sources.faults import Fault, quoted
from batchwell_server.sources.formats.blocks import Record, fold
from batchwell_server.sources.parts import MEDIA_KEYS
from batchwell_server.sources.roles import COMMON_ROLES, EXTRA_ROLES, NUMBERED_NEGATIVES, ROLES

# By the prompt's column: further columns that are part of the prompt, as in Alpaca.
_CONTEXTS: dict[Column, tuple[str, ...]] = {
    "instruction": ("input", "context"),
    "question": ("context", "passage"),
    "query": ("context",),
}
_HISTORY = ("history",)
# The roles that hold a record's question, each with the columns without which it would be incomplete.
_ATTACHMENTS = {"messages": MEDIA_KEYS, "prompt": (*MEDIA_KEYS, "choices", "options"), "chosen": MEDIA_KEYS}
# Fallback columns for optional roles: the reference answer of a prompt, and the turns before a preference
# pair.
_FALLBACKS = {"response": ("reward_model.ground_truth",), "prompt": ("conversations", "messages")}
# Tried only if no shape fits otherwise: pairs of whole conversations, as ms-swift has them.
_LAST_RESORTS: dict[str, tuple[Column, ...]] = {
    "chosen": ("chosen_messages", "chosen_conversations", "messages", "conversations"),
    "rejected": ("rejected_messages", "rejected_conversations"),
}
# Common names for a classifier's columns, besides the names of the roles.
_TEXT_PAIRS = (
    *(("sentence1", "sentence2"), ("premise", "hypothesis"), ("question1", "question2")),
    *(("text1", "text2"), ("text_a", "text_b"), ("question", "sentence"), ("question", "passage")),
)
_CLASSES = ("labels", "category", "class", "intent", "sentiment", "target", "score")


@dataclass(frozen=True)
class Sample:
    """A file's first records, and the names of its columns."""

    name: str
    records: list[Record]
    keys: list[Column]
    # A table's column names in order, which also gives their numbers.
    header: Sequence[str] = ()

    @cached_property
    def _folded_keys(self) -> set[Column]:
        return set(map(fold, self.keys))

    def has(self, column: Column) -> bool:
        if fold(column) in self._folded_keys:
            return True
        if isinstance(column, int) or "." not in column:
            return False
        return any(value is not None for value in pick(self.records, self.keys, [column]))

    def values(self, field: Field) -> list[Any]:
        """None where a record has no usable value."""
        values, _ = read_field(field, self.records, self.keys)
        return [None if isinstance(value, Fault) else value for value in values]

    def refusal(self, problem: str, columns: Mapping[str, Column]) -> str:
        names: list[Column] = []
        for key in self.keys:
            value = self.records[0].get(key)
            names += [f"{key}.{inner}" for inner in value] if isinstance(value, dict) and value else [key]
        return (
            f"{self.name} {problem}. Its columns: {quoted(names)}.\nSay which to read, as in "
            f"columns={json.dumps(columns, ensure_ascii=False)}. With no header, number them from 0."
        )


def known_columns(columns: Mapping[str, Column], shapes: Sequence[Shape]) -> frozenset[Column]:
    """Every top-level column that detection may look at."""
    roles = {*COMMON_ROLES, *(role for shape in shapes for role in (*shape.required, *shape.optional))}
    usual = [name for role in roles for name in (*ROLES[role].names, *ROLES[role].aliases) if name != 0]
    if "text_pair" in roles:
        usual += [*_CLASSES, *(name for pair in _TEXT_PAIRS for name in pair)]
    extra = [
        name
        for names in (*_CONTEXTS.values(), *_FALLBACKS.values(), *_LAST_RESORTS.values(), _HISTORY)
        for name in names
    ]
    return frozenset(top for column in (*usual, *extra, *columns.values()) for top in top_columns_of(column))


def possible_shapes(shapes: Sequence[Shape], columns: Mapping[str, Column]) -> list[Shape]:
    """The task's shapes that have all the roles in `columns`."""
    possible = [
        shape for shape in shapes if set(columns) <= {*shape.required, *shape.optional, *shape.extras}
    ]
    if not possible:
        unlisted = set(NUMBERED_NEGATIVES) - {"negative_1", "negative_2"}
        choices = [
            " and ".join(shape.required) + f" (optionally {', '.join(spare)})" * bool(spare)
            for shape in shapes
            for spare in [[one for one in shape.optional + shape.extras if one not in unlisted]]
        ]
        raise SpecError(
            f"columns has the roles {quoted(columns)}, but this task reads {', or '.join(choices)}. "
            "Pass the roles of one of these, each with its column."
        )
    return possible


def detect(
    sample: Sample, shapes: Sequence[Shape], columns: Mapping[str, Column]
) -> tuple[Shape, tuple[Field, ...]]:
    if not columns:
        _check_not_by_column(sample)
    for role, column in columns.items():
        if not sample.has(column):
            raise DataError(sample.refusal(f"has no column {quoted([column])}", {**columns, role: "..."}))
    if any("text_pair" in shape.required for shape in shapes):
        columns = {**_classifier_columns(sample, columns), **columns}
    # If the spec names a response column, prefer a shape with a prompt to appending it to the messages.
    own = [one for one in shapes if set(columns) <= {*one.required, *one.optional, *EXTRA_ROLES}]
    fits = (
        _fits(sample, own, columns) or _fits(sample, shapes, columns) or _last_fits(sample, shapes, columns)
    )
    if not fits:
        wanted = ", or ".join(" and ".join(shape.required) for shape in shapes)
        shape = max(shapes, key=lambda shape: len(shape.required))
        # Suggest only the missing roles, since naming a prompt in `columns` turns off its context.
        missing = [role for role in shape.required if not _candidates(sample, role, True, False, columns)]
        example = dict.fromkeys(missing, "...") | dict(columns)
        raise DataError(sample.refusal(f"has no columns that are known to hold {wanted}", example))
    usable = [fields for fields in fits if all(_is_usable(sample, one) for one in fields if one.required)]
    best, *others = usable or list(fits)[:1]
    for other in others:
        if not _agree(sample, best, other):
            problem = f"can be read in two ways, as {_columns(best)} or as {_columns(other)}"
            example = _columns([field for field in best if not field.context]) or _columns(best)
            raise DataError(sample.refusal(problem.replace("'", '"'), {**example, **columns}))
    question_field = next((field for field in best if field.required and field.role in _ATTACHMENTS), None)
    return fits[best], tuple(
        replace(field, attachments=_ATTACHMENTS[field.role])
        if field is question_field and field.role not in columns
        else field
        for field in best
    )


def _fits(
    sample: Sample, shapes: Sequence[Shape], columns: Mapping[str, Column]
) -> dict[tuple[Field, ...], Shape]:
    shapes = [_with_later_roles(shape, shapes) for shape in shapes]
    spare = {role for shape in shapes for role in shape.optional}
    return {fields: shape for shape in shapes if (fields := _fit(sample, shape, columns, spare))}


def _last_fits(
    sample: Sample, shapes: Sequence[Shape], columns: Mapping[str, Column]
) -> dict[tuple[Field, ...], Shape]:
    found = dict(columns)
    for role, names in _LAST_RESORTS.items():
        if role in found or _candidates(sample, role, True, False, columns):
            continue
        for name in names:
            # Conversations that end in no reply are a prompt.
            if any(
                one and one[-1]["role"] == "assistant" for one in sample.values(Field("messages", (name,)))
            ):
                found[role] = name
                break
    return _fits(sample, shapes, found)


def _classifier_columns(sample: Sample, given: Mapping[str, Column]) -> dict[str, Column]:
    found: dict[str, Column] = {}
    taken = set(map(fold, given.values()))
    if not ({"text", "text_pair"} & given.keys() or sample.has("text")):
        pairs = (pair for pair in _TEXT_PAIRS if all(map(sample.has, pair)) and taken.isdisjoint(pair))
        found |= zip(("text", "text_pair"), next(pairs, ()), strict=False)
    if not ("label" in given or sample.has("label")):
        names = [name for name in _CLASSES if sample.has(name) and name not in taken]
        if len(names) > 1 and names[0] != "labels":
            problem = f"has several columns that may hold the label, {quoted(names)}"
            raise DataError(sample.refusal(problem, {**given, "label": names[0]}))
        if names:
            found["label"] = names[0]
    return found


def _check_not_by_column(sample: Sample) -> None:
    """Refuse one object of columns, which is what pandas' `to_json` writes by default."""
    values = sample.records[0].values()
    if values and all(
        isinstance(one, dict) and one and all(map(str.isdecimal, map(str, one))) for one in values
    ):
        raise DataError(
            f"{sample.name} is saved column by column. Save one record per line, as with pandas' "
            'to_json(path, orient="records", lines=True).'
        )


def _with_later_roles(shape: Shape, shapes: Sequence[Shape]) -> Shape:
    """Add the roles of larger shapes as optional ones, since they may first appear after the sample."""
    fuller = [other for other in shapes if set(other.required) > set(shape.required)]
    later = [role for other in fuller for role in other.required if role not in shape.required]
    return replace(shape, optional=tuple(dict.fromkeys((*shape.optional, *later))))


def _fit(sample: Sample, shape: Shape, columns: Mapping[str, Column], spare: set[str]) -> tuple[Field, ...]:
    """The shape's fields in this file, or () if a required role has no column."""
    options = {
        role: [Field(role, (columns[role],), role in shape.required)]
        if role in columns
        else _candidates(sample, role, role in shape.required, role in spare, columns)
        for role in (*shape.required, *shape.optional)
    }
    if not all(options[role] for role in shape.required):
        return ()
    # If each required role has a column with its standard name, columns with an alias don't compete.
    certain = all(role in columns or _is_named(options[role][0]) for role in shape.required)
    fields = []
    for role, candidates in options.items():
        # Any later record may bring an optional role.
        best, *rivals = candidates or [Field(role, ROLES[role].names)]
        for rival in rivals:
            outranked = _is_named(best) and not _is_named(rival) and (certain or not best.required)
            if not outranked and sample.values(rival) != sample.values(best):
                problem = f"has two columns that may hold the {role}, {quoted(best.columns + rival.columns)}"
                raise DataError(sample.refusal(problem, {**columns, role: best.columns[0]}))
        fields.append(best)
    return tuple(fields)


def _candidates(
    sample: Sample, role: str, required: bool, spare: bool, given: Mapping[str, Column]
) -> list[Field]:
    taken = set(map(fold, given.values()))

    def field(column: Column) -> Field:
        if role != "prompt":
            return Field(role, (column,), required)
        context = tuple(name for name in _CONTEXTS.get(column, ()) if name not in taken)
        return Field(role, (column,), required, context, _HISTORY if taken.isdisjoint(_HISTORY) else ())

    names = [name for name in (*ROLES[role].names, *ROLES[role].aliases) if name not in taken]
    found = [field(name) for name in names if sample.has(name) and (name != 0 or sample.keys == [0])]
    joined = {name for one in found for name in one.context}
    found = [one for one in found if one.columns[0] not in joined]
    usable = [one for one in found if _is_usable(sample, one)]
    for fallback in map(field, _FALLBACKS.get(role, ()) if spare and not usable else ()):
        values = list(filter(None, sample.values(fallback)))
        if values and (role != "prompt" or as_messages(values[0], "user")[-1]["role"] != "assistant"):
            return [fallback]
    # A column with no usable value is still the one to name in the record's error.
    if usable or required:
        return usable or found[:1]
    # A column that is empty in the sample may have values later.
    return [
        one for one in found if not _is_named(one) and not any(pick(sample.records, sample.keys, one.columns))
    ]


def _is_named(field: Field) -> bool:
    return field.columns[0] in ROLES[field.role].names


def _is_usable(sample: Sample, field: Field) -> bool:
    return any(sample.values(field))


def _agree(sample: Sample, first: Sequence[Field], second: Sequence[Field]) -> bool:
    """Whether the `second` fields only repeat text of the `first`, like a prompt beside its conversation."""

    def words(fields: Sequence[Field]) -> list[list[str]]:
        records = zip(*(sample.values(field) for field in fields if field.required), strict=True)
        return [[text for value in record for text in _texts(value)] for record in records]

    pairs = zip(words(first), words(second), strict=True)
    return all(
        any(text.strip() in other for other in kept) for kept, extra in pairs if kept for text in extra
    )


def _texts(value: Any) -> list[str]:
    if isinstance(value, list) and value and isinstance(value[0], dict):
        return [message["content"] for message in value]
    return [] if value is None else [str(value)]


def _columns(fields: Sequence[Field]) -> dict[str, Column]:
    return {field.role: field.columns[0] for field in fields if field.required}
