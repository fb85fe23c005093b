"""Convert conversations from the forms in which they are published to OpenAI's."""

import difflib
import json
import unicodedata
from dataclasses import replace
from functools import lru_cache
from typing import Any

from batchwell_server.core.spec import MAX_LOSS_WEIGHT
from batchwell_server.sources.faults import Fault, kind_of, quoted
from batchwell_server.sources.parts import MEDIA_KEYS, REASONING_FIELDS, is_part, not_text, read_part
from batchwell_server.sources.remarks import Remarks, has_value, remark_others
from batchwell_server.sources.tools import read_call
from batchwell_server.sources.values import check_depth, listed, parsed
from batchwell_server.sources.weights import (
    GRADED,
    UNTRAINED,
    WEIGHT_KEYS,
    Untrained,
    is_factor,
    set_untrained,
    stated_weights,
    untrained_of,
)

Message = dict[str, Any]

_USUAL_ROLES = ("system", "user", "assistant")
_SPEAKERS = {
    "human": "user",
    "prompter": "user",
    **dict.fromkeys(("gpt", "chatgpt", "bot", "model", "ai", "bing", "bard"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response", "tool_response", "ipython"), "tool"),
}
_CALLERS = ("function_call", "tool_call")
_KEYS = {"role": "role", "from": "role", "content": "content", "value": "content"}
# Most messages have none of these keys, and take a fast path.
_STRUCTURAL_KEYS = frozenset((*MEDIA_KEYS, "tool_calls", "function_call", UNTRAINED))
_OTHER_WEIGHT_KEYS = frozenset(WEIGHT_KEYS) - {"weight"}


class MovedMessage(dict[str, Any]):
    """A message that was moved into a conversation from another column. Its unused keys count under that."""

    def __init__(self, message: Message, column: str) -> None:
        super().__init__(message)
        self.column = column


def moved(messages: list[Message], column: str) -> list[Message]:
    return [MovedMessage(message, column) if len(message) > 2 else message for message in messages]


def read_messages(value: Any, remarks: Remarks) -> list[Message]:
    """
    >>> read_messages([{"from": "human", "value": "Hi"}, {"from": "gpt", "value": [{"text": "Yes?"}]}], [])
    [{'role': 'user', 'content': 'Hi'}, {'role': 'assistant', 'content': 'Yes?'}]
    """
    value = parsed(value, "the conversation")
    if not isinstance(value, list) or not value:
        raise Fault(
            f"the conversation is {'empty' if value == [] else kind_of(value)}, not a list of messages"
        )
    messages: list[Message] = []
    for number, given in enumerate(value, 1):
        try:
            message, is_call = _read_message(given, remarks)
        except Fault as fault:
            raise Fault(f"message {number} {fault.cause}", fault.reason) from None
        # A function turn belongs to the assistant's turn just before it.
        if is_call and messages and messages[-1]["role"] == "assistant":
            _add_calls(messages[-1], message, remarks)
        else:
            messages.append(message)
    return messages


def _read_message(given: Any, remarks: Remarks) -> tuple[Message, bool]:
    if not isinstance(given, dict):
        raise Fault(f"is {kind_of(given)}, not an object")
    others: Message = {
        _KEYS.get(key.lower()) or key: value for key, value in given.items() if value is not None
    }
    if len(others) < len(given):
        _report_duplicate_keys(given, others, remarks)
    role = others.pop("role", None)
    if not isinstance(role, str) or not role.strip():
        raise Fault(f'has no "role" (its keys: {quoted(given)})')
    role = _read_role(role)
    content = others.pop("content", None)
    is_call = role in _CALLERS
    if isinstance(content, str) and not is_call and _STRUCTURAL_KEYS.isdisjoint(others):
        message = {"role": role, "content": content, **others}
        if others:
            check_depth(others)
            _read_weight(message, remarks)
        return message, False

    if media := [key for key in MEDIA_KEYS if others.get(key)]:
        raise not_text(media[0])
    check_depth(others)
    if UNTRAINED in others:
        remarks.append(f"unused..{UNTRAINED}")
        del others[UNTRAINED]
    calls = _take_calls(others)
    if is_call:
        remarks += [f"unused.{path}" for path, _ in calls]
        calls = [(_content_path(given), call) for call in listed(parsed(content, "has a function call that"))]
        role, content = "assistant", None
    if content is None and not calls and not any(map(others.get, REASONING_FIELDS)):
        nulls = [key for key in given if given[key] is None]
        raise Fault(
            f'has no "content" (its keys: {quoted(given)}{f"; null: {quoted(nulls)}" if nulls else ""})'
        )
    read_calls = [read_call(call, path, remarks) for path, call in calls]
    message = {"role": role, "content": content or "", **others}
    if calls:
        message["tool_calls"] = [call for call, _ in read_calls]
    _read_weight(message, remarks)
    if content is not None and not isinstance(content, str):
        _read_parts(message, content, _content_path(given), remarks)
    if any(weight is not None for _, weight in read_calls):
        _weigh_calls(message, [weight for _, weight in read_calls], remarks)
    return message, is_call


def _report_duplicate_keys(given: Message, read: Message, remarks: Remarks) -> None:
    """Report the unread key of a message that has both `content` and `value`, or both `role` and `from`."""
    for key, value in given.items():
        if (
            value is not None
            and (name := _KEYS.get(key.lower()))
            and has_value(value)
            and value != read[name]
        ):
            remarks.append(f"unused..{key}")


def _content_path(given: Message) -> str:
    return next((f".{key}" for key in reversed(given) if _KEYS.get(key.lower()) == "content"), ".content")


@lru_cache(maxsize=256)
def _read_role(given: str) -> str:
    """Normalize a role, and refuse a near miss of a usual one.

    A template may have roles of its own, but a misspelt "assistant" would silently get no loss.
    """
    role = unicodedata.normalize("NFKC", given).strip().lower().replace("-", "_")
    if role not in _USUAL_ROLES and (near := difflib.get_close_matches(role, _USUAL_ROLES, 1, 0.85)):
        raise Fault(f'has the role {quoted([given])}, which looks like a misspelt "{near[0]}"')
    return _SPEAKERS.get(role, role)


def _take_calls(keys: Message) -> list[tuple[str, Any]]:
    """Remove the calls from a message's keys. Each comes with its path."""
    calls = listed(parsed(keys.pop("tool_calls", None) or None, "has tool calls, which"))
    older = listed(keys.pop("function_call", None) or None)
    return [(".tool_calls", call) for call in calls] + [(".function_call", call) for call in older]


def _read_weight(message: Message, remarks: Remarks) -> None:
    if message.get("weight", 1) not in (0, 1):
        if not is_factor(message["weight"]):
            raise Fault(
                f"has the weight {message['weight']!r:.20}, not a number from 0 to {MAX_LOSS_WEIGHT:,}"
            )
        remarks.append(GRADED)
    if _OTHER_WEIGHT_KEYS.isdisjoint(message) or not (weights := stated_weights(message)):
        return
    weight = message["weight"] > 0 if "weight" in message else min(weights.values())
    remarks += [f"unused..{key}" for key in weights if weights[key] != weight]
    if not weight and "weight" not in message:
        message["weight"] = 0
        remarks.append("corrected.weights")


def _read_parts(message: Message, content: Any, path: str, remarks: Remarks) -> None:
    """Fill in the message's content and reasoning. A part with no weight of its own has the message's."""
    given = listed(content)
    if message["role"] == "tool" and not (given and all(map(is_part, given))):
        check_depth(content)
        message["content"] = json.dumps(content, ensure_ascii=False)
        return
    default, has_weights = message.get("weight", 1), False
    text, thoughts, reasoning_weight = "", list[str](), default
    ranges: list[tuple[int, int]] = []
    for one in given:
        part, weight = read_part(one, message["role"]), default
        if isinstance(one, dict) and len(one) > 1 + ("type" in one):
            weights = stated_weights(one)
            remark_others(one, {"type", part.key, *weights}, path, remarks)
            weight, has_weights = min(weights.values(), default=default), has_weights or bool(weights)
        if part.is_reasoning:
            reasoning_weight = min(weight, reasoning_weight) if thoughts else weight
            thoughts.append(part.text)
            continue
        if part.text and not weight:
            start = ranges.pop()[0] if ranges and ranges[-1][1] == len(text) else len(text)
            ranges.append((start, len(text) + len(part.text)))
        text += part.text
    message["content"] = text
    if thoughts:
        _add_reasoning(message, "".join(thoughts), remarks)
    if has_weights and (text or thoughts):
        remarks.append("corrected.weights")
        reasoning = not reasoning_weight and any(map(message.get, REASONING_FIELDS))
        set_untrained(message, replace(untrained_of(message), content=tuple(ranges), reasoning=reasoning))


def _add_reasoning(message: Message, reasoning: str, remarks: Remarks) -> None:
    remarks.append("corrected.reasoning")
    for key in REASONING_FIELDS:
        if has_value(other := message.pop(key, None)) and other != reasoning:
            remarks.append(f"unused..{key}")
    message["reasoning_content"] = reasoning


def _weigh_calls(message: Message, weights: list[int | None], remarks: Remarks) -> None:
    """A call with no weight of its own has the message's."""
    remarks.append("corrected.weights")
    untrained = untrained_of(message)
    calls = (
        at for at, weight in enumerate(weights) if weight == 0 or (weight is None and at in untrained.calls)
    )
    set_untrained(message, replace(untrained, calls=tuple(calls)))


def _add_calls(reply: Message, turn: Message, remarks: Remarks) -> None:
    """Each call keeps the weight of its own turn."""
    before = len(reply.get("tool_calls", ()))
    untrained = untrained_of(reply)
    calls = (*untrained.calls, *(before + at for at in untrained_of(turn).calls))
    reply["tool_calls"] = reply.get("tool_calls", []) + turn["tool_calls"]
    if calls or untrained != Untrained() or reply.get("weight") == 0:
        remarks.append("corrected.weights")
        set_untrained(reply, replace(untrained, calls=calls))
    if len(turn) > 3:
        remark_others(turn, {"role", "tool_calls", UNTRAINED, *stated_weights(turn)}, "", remarks)
