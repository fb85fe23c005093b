"""Conversations and tools, from the forms in which they are published to OpenAI's."""

import difflib
import json
import unicodedata
from functools import lru_cache
from typing import Any

from batchwell_server.sources.faults import Fault, kind_of, quoted, too_deep
from batchwell_server.sources.limits import MAX_NESTING

Message = dict[str, Any]

MEDIA_KEYS = ("image", "images", "image_url", "image_path", "audio", "audios", "video", "videos")
# The names that reasoning goes by, the standard one first.
REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")

_USUAL_ROLES = ("system", "user", "assistant")
_SPEAKERS = {
    "human": "user",
    "prompter": "user",
    **dict.fromkeys(("gpt", "chatgpt", "bot", "model", "ai", "bing", "bard"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response", "tool_response", "ipython"), "tool"),
}
_CALLERS = ("function_call", "tool_call")
_KEYS = {"role": "role", "from": "role", "content": "content", "value": "content"}
_TEXT_PARTS = ("text", "input_text", "output_text")
# Other trainers' words for `weight`.
_TRAINED_KEYS = ("train", "training", "loss")


def read_messages(value: Any) -> list[Message]:
    """
    >>> read_messages([{"from": "human", "value": "Hi"}, {"from": "gpt", "value": [{"text": "Yes?"}]}])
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
            message, is_call = _read_message(given)
        except Fault as fault:
            raise Fault(f"message {number} {fault.cause}", fault.reason) from None
        # A function turn belongs to the assistant's turn just before it.
        if is_call and messages and messages[-1]["role"] == "assistant":
            messages[-1]["tool_calls"] = messages[-1].get("tool_calls", []) + message["tool_calls"]
        else:
            messages.append(message)
    return messages


def read_tools(value: Any) -> list[dict[str, Any]] | None:
    tools = []
    for tool in _listed(parsed(value, "the list of tools") if value != "" else None):
        tool = parsed(tool, "a tool")
        if not isinstance(tool, dict):
            raise Fault(f"a tool is {kind_of(tool)}, not an object")
        _check_json(tool)
        if "name" in tool and "function" not in tool and tool.get("type", "function") == "function":
            tool = {"type": "function", "function": {key: tool[key] for key in tool if key != "type"}}
        tools.append(tool)
    return tools or None


def parsed(value: Any, what: str) -> Any:
    """Tables, and many JSON files too, hold structured values as strings of JSON."""
    if not isinstance(value, str):
        return value
    try:
        result = json.loads(value, strict=False)
        if "\\ud" in value or "\\uD" in value:
            json.dumps(result, ensure_ascii=False).encode()
    except ValueError:
        raise Fault(f"{what} is a string that is not valid JSON: {quoted([value])}") from None
    except RecursionError:
        raise too_deep() from None
    return result


def _read_message(given: Any) -> tuple[Message, bool]:
    if not isinstance(given, dict):
        raise Fault(f"is {kind_of(given)}, not an object")
    message: Message = {
        _KEYS.get(key.lower()) or key: value for key, value in given.items() if value is not None
    }
    role = message.pop("role", None)
    if not isinstance(role, str) or not role.strip():
        raise Fault(f'has no "role" (its keys: {quoted(given)})')
    role = _read_role(role)
    content = message.pop("content", None)
    if media := [key for key in MEDIA_KEYS if message.get(key)]:
        raise _not_text(media[0])
    if message:
        _check_json(message)

    calls = _listed(parsed(message.pop("tool_calls", None) or None, "has tool calls, which"))
    calls += _listed(message.pop("function_call", None) or None)
    if is_call := role in _CALLERS:
        role, calls, content = "assistant", _listed(parsed(content, "has a function call that")), None
    if content is None and not calls and not any(map(message.get, REASONING_FIELDS)):
        raise Fault(f'has no "content" (its keys: {quoted(given)})')
    if calls:
        message["tool_calls"] = list(map(_read_call, calls))
    if any(message.get(key) is False for key in _TRAINED_KEYS):
        message.setdefault("weight", 0)
    if message.get("weight", 1) not in (0, 1):
        raise Fault(f"has the weight {message['weight']!r:.20}, not 0 or 1")
    return {"role": role, "content": _read_content(content, role), **message}, is_call


@lru_cache(maxsize=256)
def _read_role(given: str) -> str:
    """A template may have roles of its own. But a misspelt "assistant" would silently lose its loss."""
    role = unicodedata.normalize("NFKC", given).strip().lower().replace("-", "_")
    if role not in _USUAL_ROLES and (near := difflib.get_close_matches(role, _USUAL_ROLES, 1, 0.85)):
        raise Fault(f'has the role {quoted([given])}, which looks like a misspelt "{near[0]}"')
    return _SPEAKERS.get(role, role)


def _read_content(content: Any, role: str) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    parts = _listed(content)
    if role == "tool" and not (parts and all(map(_is_part, parts))):
        _check_json(content)
        return json.dumps(content, ensure_ascii=False)
    return "".join(map(_read_part, parts))


def _is_part(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") in (*_TEXT_PARTS, *MEDIA_KEYS)


def _read_part(part: Any) -> str:
    if isinstance(part, str):
        return part
    if not isinstance(part, dict):
        raise Fault(f"has content that is {kind_of(part)}, not text")
    kind = part.get("type") or next((key for key in MEDIA_KEYS if part.get(key)), "text")
    if kind not in _TEXT_PARTS:
        raise _not_text(kind)
    text = next((part[key] for key in ("text", "value", "content") if part.get(key) is not None), None)
    if not isinstance(text, str):
        raise Fault(f'has a part with no "text" (its keys: {quoted(part)})')
    return text


def _not_text(kind: Any) -> Fault:
    return Fault(f"holds a part of type {quoted([str(kind)])}, and only text can be read", "not_text")


def _read_call(call: Any) -> dict[str, Any]:
    function = call.get("function") or call if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise Fault('has a tool call with no "name"')
    given = function.get("arguments", function.get("parameters"))
    arguments = parsed(given or {}, "has a tool call whose list of arguments")
    if isinstance(arguments, str):  # Encoded twice.
        arguments = parsed(arguments, "has a tool call whose list of arguments")
    if not isinstance(arguments, dict):
        raise Fault(f"has a tool call whose arguments are {kind_of(arguments)}, not an object")
    _check_json(arguments)
    identity = {"id": call["id"]} if call.get("id") is not None else {}
    return {**identity, "type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _listed(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, list) else [value]


def _check_json(value: Any, depth: int = 1) -> None:
    """What goes on to a template as it is must be shallow enough for it to print."""
    if isinstance(value, dict | list):
        if depth > MAX_NESTING:
            raise too_deep()
        for item in value.values() if isinstance(value, dict) else value:
            if type(item) is not str:
                _check_json(item, depth + 1)
