"""The forms that templates want their messages in."""

import json
from dataclasses import dataclass
from typing import Any

from batchwell_server.chat.messages import Message, reasoning_of


@dataclass(frozen=True, kw_only=True)
class Dialect:
    """The defaults are the form that `transformers` documents."""

    # Content as `[{"type": "text", "text": ...}]`, not as a string.
    parts: bool = False
    # The arguments of a tool call as JSON text, not as an object.
    json_arguments: bool = False
    # A message that only calls tools has `content: ""`, instead of no content.
    empty_content: bool = False

    def adapt(self, message: Message) -> Message:
        message = dict(message)
        if (reasoning := reasoning_of(message)) is not None:
            # As in `transformers`: templates read either name.
            message = {"thinking": reasoning, **message, "reasoning_content": reasoning}
        if self.parts:
            message["content"] = [{"type": "text", "text": message["content"]}]
        if calls := message.get("tool_calls"):
            if message["content"] == "" and not self.empty_content:
                del message["content"]
            if self.json_arguments:
                message["tool_calls"] = [_with_json_arguments(call) for call in calls]
        else:
            # Templates ask whether the key is there, and then take its first call.
            message.pop("tool_calls", None)
        return message


def _with_json_arguments(call: dict[str, Any]) -> dict[str, Any]:
    if "function" in call:
        return {**call, "function": _with_json_arguments(call["function"])}
    arguments = call.get("arguments", {})
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    return {**call, "arguments": text}
