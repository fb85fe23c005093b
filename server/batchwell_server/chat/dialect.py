"""Convert messages to the format that a template expects, which is called its dialect."""

import json
from dataclasses import dataclass
from itertools import count
from typing import Any

from batchwell_server.chat.messages import Message, reasoning_of
from batchwell_server.core.images import TextWithImages
from batchwell_server.sources.weights import UNTRAINED


@dataclass(frozen=True, kw_only=True)
class Dialect:
    """The defaults are the form that `transformers` documents."""

    # Content as `[{"type": "text", "text": ...}]`, not as a string.
    parts: bool = False
    # The arguments of a tool call as JSON text, not as an object.
    json_arguments: bool = False
    # A message that only calls tools has `content: ""`, instead of no content.
    empty_content: bool = False
    # Every tool call has an id, and every result has its call's id and name. Formats such as ShareGPT have
    # neither.
    linked: bool = False
    # Reasoning as a part of the content, `{"type": "thinking", "thinking": ...}`, and not beside it.
    reasoning_part: bool = False

    def adapt(self, messages: list[Message]) -> list[Message]:
        adapted = [self._adapt(message) for message in messages]
        if self.linked:
            _link(adapted)
        return adapted

    def _adapt(self, message: Message) -> Message:
        message = dict(message)
        message.pop(UNTRAINED, None)
        if (reasoning := reasoning_of(message)) is not None:
            # As in `transformers`: templates read either name.
            message = {"thinking": reasoning, **message, "reasoning_content": reasoning}
        if isinstance(message["content"], TextWithImages):
            message["content"] = [
                {"type": "text", "text": part} if isinstance(part, str) else {"type": "image"}
                for part in message["content"].parts
            ]
        elif self.reasoning_part and reasoning:
            words = [{"type": "text", "text": message["content"]}] if message["content"] else []
            message["content"] = [{"type": "thinking", "thinking": reasoning}, *words]
        elif self.parts:
            message["content"] = [{"type": "text", "text": message["content"]}]
        if calls := message.get("tool_calls"):
            if message["content"] == "" and not self.empty_content:
                del message["content"]
            if self.json_arguments:
                message["tool_calls"] = [_with_json_arguments(call) for call in calls]
        else:
            # Templates test whether the key is present and then read the first call, so drop an empty list.
            message.pop("tool_calls", None)
        return message


def _link(messages: list[Message]) -> None:
    """Add the missing ids and names of tool calls and results.

    Results with no id are matched, in order, to the calls before them.
    """
    numbers = count(1)
    waiting: list[dict[str, Any]] = []
    for message in messages:
        if "tool_calls" in message:
            # Some templates insist on nine letters and digits.
            message["tool_calls"] = [
                {"id": f"call{next(numbers):05}", **call} for call in message["tool_calls"]
            ]
            waiting = list(message["tool_calls"])
        elif message["role"] == "tool":
            fitting = (call for call in waiting if message.get("tool_call_id", call["id"]) == call["id"])
            if call := next(fitting, None):
                waiting.remove(call)
                message.setdefault("tool_call_id", call["id"])
                message.setdefault("name", call["function"]["name"])


def _with_json_arguments(call: dict[str, Any]) -> dict[str, Any]:
    arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    return {**call, "function": {**call["function"], "arguments": arguments}}
