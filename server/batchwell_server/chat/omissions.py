"""Find what a template omits from a conversation, besides the messages and calls that `checks` requires."""

from collections.abc import Container, Iterator, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

from batchwell_server.chat.checks import is_printed
from batchwell_server.chat.messages import Message
from batchwell_server.chat.template import ChatTemplate
from batchwell_server.sources.parts import REASONING_FIELDS
from batchwell_server.sources.remarks import has_value
from batchwell_server.sources.weights import UNTRAINED, WEIGHT_KEYS, factor_key

_ACCOUNTED = frozenset(("role", "content", UNTRAINED))


class Omission(NamedTuple):
    # The field's path inside its column, such as ".tool_calls.id".
    path: str
    # The kind of warning that it deserves, or "" for no warning. If None, the field's name decides.
    kind: str | None = None
    # A note to count for the record.
    note: str = ""


_CALL_ID = Omission(".tool_calls.id", "")
_CALL_ARGUMENTS = Omission(".tool_calls.function.arguments", "content")


def omitted_of_message(
    template: ChatTemplate,
    text: str,
    message: Message,
    trains_others: bool,
    weighs: bool = False,
    known: Container[Omission] = (),
) -> Iterator[Omission]:
    """Yield the fields of a message that had no effect on the rendered text or on its loss.

    `trains_others` says whether a weight of 1 is honoured on a message that is not a reply. Finding that
    something is missing takes a search of the whole text, so the `known` omissions are not searched for.
    """
    for key, value in message.items():
        if key in _ACCOUNTED:
            continue
        if key in WEIGHT_KEYS and (value in (0, 1) or (weighs and key == factor_key(message))):
            if value != (key == "masked") and message["role"] != "assistant" and not trains_others:
                yield Omission(f".{key}", "" if key == "masked" else "weight")
        elif key == "tool_calls":
            yield from _omitted_of_calls(text, value, known)
        elif key in REASONING_FIELDS and type(value) is str:
            yield from omitted_reasoning(template, text, value, f".{key}", known)
        elif has_value(value) and _omitted_key(key) not in known and not _is_used(template, text, key, value):
            yield _omitted_key(key)


@lru_cache(maxsize=256)
def _omitted_key(key: str) -> Omission:
    return Omission(f".{key}")


def omitted_reasoning(
    template: ChatTemplate, text: str, reasoning: str, path: str = "", known: Container[Omission] = ()
) -> Iterator[Omission]:
    """Report reasoning that is not printed. Many templates drop the reasoning of earlier turns on purpose."""
    omission = Omission(path, "", "" if template.prints_reasoning else "reasoning_unprinted")
    if omission not in known and not is_printed(reasoning, text):
        yield omission


def omitted_of_tool(template: ChatTemplate, text: str, tool: dict[str, Any]) -> list[Omission]:
    paths = dict.fromkeys(_unprinted(text, tool, ""))
    # A template that prints no tool may still print its name, in a call.
    if ".function.name" in paths or (paths and not template.prints_tools):
        return [Omission("", "", "tools_unprinted")]
    return [Omission(path, "") for path in paths]


def omitted_arguments(template: ChatTemplate, text: str, arguments: Mapping[str, Any]) -> Iterator[Omission]:
    for name, value in arguments.items():
        if not template.reads(name):
            yield Omission(f".{name}", "argument")
        elif not _is_printed_or_spelled(template, text, value):
            yield Omission(f".{name}")


def omitted_of_documents(template: ChatTemplate, text: str, documents: list[Any]) -> Iterator[Omission]:
    if not template.reads("documents"):
        yield Omission("", "content")
        return
    for path in dict.fromkeys(_unprinted(text, documents, "")):
        yield Omission(path, "content" if path in (".text", ".content") else None)


def _omitted_of_calls(
    text: str, calls: list[dict[str, Any]], known: Container[Omission]
) -> Iterator[Omission]:
    for call in calls:
        if "id" in call and _CALL_ID not in known and str(call["id"]) not in text:
            yield _CALL_ID
        arguments = list(call["function"]["arguments"].values())
        if _CALL_ARGUMENTS not in known and any(_unprinted(text, arguments, ".")):
            yield _CALL_ARGUMENTS


def _is_used(template: ChatTemplate, text: str, key: str, value: Any) -> bool:
    return (key in template.words or f'"{key}"' in text) and _is_printed_or_spelled(template, text, value)


def _is_printed_or_spelled(template: ChatTemplate, text: str, value: Any) -> bool:
    """Whether the template prints the value or may act on it, as on a flag or a string in its own source."""
    return (type(value) is str and value in template.words) or not any(_unprinted(text, value, "."))


def _unprinted(text: str, value: Any, path: str) -> Iterator[str]:
    """Yield the path, at most two levels deep, of each string in `value` that is missing from `text`."""
    if type(value) is str:
        if value not in text and not is_printed(value, text):
            yield path
    elif type(value) is dict:
        for key, item in value.items():
            # Templates have their own words for types.
            if key != "type" and not (type(item) is str and item in text):
                yield from _unprinted(text, item, path if path.count(".") > 1 else f"{path}.{key}")
    elif type(value) is list:
        for item in value:
            yield from _unprinted(text, item, path)
