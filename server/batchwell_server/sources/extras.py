"""Optional columns beside a shape's own, such as a context, reasoning or a weight.

They don't affect the detected shape, the split or the size of a chunk, so the order doesn't depend on them. A
value that can't be used doesn't fail its record: it is reported as unused.
"""

import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from batchwell_server.sources.chunk import Shape
from batchwell_server.sources.columns import Column, Field, as_messages, pick, repeats
from batchwell_server.sources.faults import Fault
from batchwell_server.sources.formats.blocks import fold
from batchwell_server.sources.messages import moved
from batchwell_server.sources.parts import REASONING_FIELDS
from batchwell_server.sources.remarks import Remarks, has_value
from batchwell_server.sources.roles import EXTRA_ROLES, NUMBER_ROLES, ROLES
from batchwell_server.sources.shapes import Sample
from batchwell_server.sources.values import check_depth, listed, parsed

# The roles of one record.
Values = dict[str, Any]

# The roles that say whether a record is trained at all.
SKIP_ROLES = ("weight", "label")
# Matches a one-word tag, such as "off" or "customer_support". That is neither a context nor reasoning.
_TAG = re.compile(r"[A-Za-z][a-z]{0,19}([_-][A-Za-z]{1,20}){0,3}|TRUE|FALSE|N/A|[01]")
_YES_OR_NO = re.compile(r"\s*(?:(true|yes)|false|no)\b", re.IGNORECASE)


@dataclass(frozen=True)
class Extra:
    role: str
    # Tried in order.
    columns: tuple[Column, ...]


def find_extras(
    sample: Sample, shape: Shape, fields: tuple[Field, ...], given: Mapping[str, Column]
) -> tuple[Extra, ...]:
    by_role = {field.role: field for field in fields}
    names: dict[str, tuple[Column, ...]] = {role: EXTRA_ROLES.get(role, ()) for role in shape.extras}
    if "prompt" in by_role and "prompt" not in given:
        names["context"] = ("context",)
    if "response" in names:
        names["response"] = ROLES["response"].names
        # Beside complete conversations, columns such as "answer" only hold a short answer. So the aliases
        # count only if some conversation lacks its final reply.
        if any(one and one[-1]["role"] != "assistant" for one in sample.values(by_role["messages"])):
            names["response"] += ROLES["response"].aliases + ("reward_model.ground_truth",) * (
                not shape.trained
            )
    if shape.trained:
        names["weight"] = ("weight", "loss_weight", "sample_weight")
        if {"messages", "response"} & set(shape.required) and "label" not in shape.required:
            names["label"] = ("label", "kto_tag")
    taken = {fold(column) for field in fields for column in field.columns} | set(map(fold, given.values()))
    taken |= {fold(name) for at, name in enumerate(sample.header) if at in taken}
    return tuple(
        Extra(role, (given[role],) if role in given else tuple(one for one in usual if one not in taken))
        for role, usual in names.items()
    )


def without_misnamed(
    extras: tuple[Extra, ...],
    sample: Sample,
    fields: tuple[Field, ...],
    trained: bool,
    given: Collection[str],
) -> tuple[Extra, ...]:
    """Leave out the columns whose first values don't match what their name suggests."""
    replies = next((sample.values(one) for one in fields if one.role in ("messages", "response")), [])

    def fits(role: str, column: Column) -> bool:
        values = pick(sample.records, sample.keys, [column])
        if (role, column) == ("weight", "weight"):  # It may be a physical weight, or a number of votes.
            return all(_is_share(value) for value in values if has_value(value))
        if role != "label" and not (role == "response" and trained):
            return True
        pairs = [
            (value, as_messages(reply, "assistant")[-1])
            for value, reply in zip(values, replies, strict=True)
            if reply and has_value(value)
        ]
        if role == "label":
            return _labels_rate_replies(
                [(reason_to_skip(role, value), last["content"]) for value, last in pairs]
            )
        # If the column differs from the reply in complete conversations, it doesn't hold the missing replies
        # of the others either.
        return all(last["role"] != "assistant" or repeats(value, [[last]]) for value, last in pairs)

    return tuple(
        Extra(one.role, tuple(name for name in one.columns if one.role in given or fits(one.role, name)))
        for one in extras
    )


def _is_share(value: Any) -> bool:
    try:
        return not (float(value) < 0 or float(value) > 1)
    except (TypeError, ValueError, OverflowError):
        return False


def _labels_rate_replies(pairs: list[tuple[str | None, str]]) -> bool:
    """Whether the labels rate the replies as good or bad. Each pair has a `reason_to_skip` and a reply.

    They don't if "false" is one class of many, or if they are the answers to yes-or-no questions.
    """
    if any(reason is None for reason, _ in pairs):
        return False
    answers = [(said := _YES_OR_NO.match(reply)) and bool(said[1]) != bool(reason) for reason, reply in pairs]
    return not (all(answers) and {reason for reason, _ in pairs} == {"", "undesirable"})


def reason_to_skip(role: str, value: Any) -> str | None:
    """Why this weight or label skips its record. It is "" for a trained record, and None if it is unclear.

    >>> [reason_to_skip("label", value) for value in (False, "TRUE", 0)]
    ['undesirable', '', None]
    """
    if role == "label":
        # The numbers 0 and 1 don't count, since they may be class ids.
        return {"false": "undesirable", "true": ""}.get(
            value.strip().lower() if type(value) is str else repr(value).lower()
        )
    if isinstance(value, str):
        value = {"0": 0, "0.0": 0, "1": 1, "1.0": 1}.get(value.strip())
    return "zero_weight" if value == 0 else "" if value == 1 else None


def add_extra(role: str, column: str, value: Any, values: Values, remarks: Remarks) -> bool:
    """Merge an extra column's value into the record's `values`, and return whether it was used."""
    try:
        used = _READERS[role](value, values, remarks)
    except Fault:
        return False
    if used:
        remarks.append(f"corrected.{role}")
        if role == "response":
            values["messages"] = values["messages"] + moved(values.pop("response"), column)
    return used


def _add_context(context: Any, values: Values, _: Remarks) -> bool:
    prompt = values.get("prompt")
    if not (isinstance(context, str) and isinstance(prompt, str)) or _TAG.fullmatch(context):
        return False
    words = " ".join(context.split())
    if any(words in " ".join(text.split()) for text in (prompt, values.get("system") or "")):
        return False
    values["prompt"] = f"{prompt}\n\n{context}" if prompt else context
    return True


def _add_response(response: Any, values: Values, remarks: Remarks) -> bool:
    if values["messages"][-1]["role"] == "assistant" or (isinstance(response, str) and response.isspace()):
        return False
    values["response"] = as_messages(ROLES["response"].read(response, remarks), "assistant")
    return True


def _add_reasoning(reasoning: Any, values: Values, _: Remarks) -> bool:
    last = as_messages(values.get("messages") or values.get("response") or "", "assistant")[-1]
    if (
        not isinstance(reasoning, str)
        or _TAG.fullmatch(reasoning)
        or last["role"] != "assistant"
        or any(map(last.get, REASONING_FIELDS))
        or "</think>" in last["content"]
        or reasoning.strip() in last["content"]
    ):
        return False
    values["reasoning"] = reasoning
    return True


def _add_documents(value: Any, values: Values, _: Remarks) -> bool:
    is_json = isinstance(value, str) and value.startswith(('[{"', '["', '{"'))
    documents = listed(parsed(value, "") if is_json else value)
    check_depth(documents)
    if not all(isinstance(one, str | dict) for one in documents) or repeats(documents, values.values()):
        return False
    values["documents"] = [{"text": one} if isinstance(one, str) else one for one in documents]
    return True


def _add_template_args(value: Any, values: Values, _: Remarks) -> bool:
    if not isinstance(arguments := parsed(value, ""), dict):
        return False
    check_depth(arguments)
    # Arrow fills in a null for each key that only other records have.
    values["template_args"] = {str(name): one for name, one in arguments.items() if one is not None}
    return True


def _add_number(role: str, value: Any, values: Values, _: Remarks) -> bool:
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        return False
    if not abs(number) < 1e38:  # It is NaN, or more than a float32 holds.
        return False
    values[role] = number
    return True


_READERS: dict[str, Callable[[Any, Values, Remarks], bool]] = {
    "context": _add_context,
    "response": _add_response,
    "reasoning": _add_reasoning,
    "documents": _add_documents,
    "template_args": _add_template_args,
    **{role: partial(_add_number, role) for role in NUMBER_ROLES},
}
