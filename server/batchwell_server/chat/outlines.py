"""Take a conversation apart: into an outline with placeholders, and the values that fill them.

The values are its texts, the names and ids of its tool calls, and as whole objects each call's arguments and
each tool's schema. Many conversations share an outline, and so a plan.
"""

import re
from typing import Any

from batchwell_server.chat.messages import Message, Tools
from batchwell_server.chat.placeholders import HiddenObject, placeholder
from batchwell_server.sources.parts import REASONING_FIELDS

_TEXT_KEYS = frozenset(("content", "text", *REASONING_FIELDS, "name", "id", "tool_call_id", "arguments"))
# Templates search replies for these tags, so the tags stay in the outline.
_THINK_TAGS = re.compile("(</?think>)")
_MAX_THINK_TAGS = 2


class TakenApart:
    def __init__(self, messages: list[Message], tools: Tools) -> None:
        self.values: list[Any] = []
        self.objects: list[HiddenObject] = []
        self.messages: list[Message] = [self._hide_in_dict(message) for message in messages]
        self.tools = tools and [{key: self._hide_object(one) for key, one in tool.items()} for tool in tools]

    @property
    def outline(self) -> str:
        return repr((self.messages, self.tools))

    def _hide_in_dict(self, fields: dict[str, Any]) -> dict[str, Any]:
        hidden = dict(fields)
        for key, value in fields.items():
            if type(value) is str:
                if key in _TEXT_KEYS:
                    hidden[key] = self._hide_text(value) if "think>" not in value else self._hide_parts(value)
            elif type(value) is dict:
                hidden[key] = self._hide_object(value) if key == "arguments" else self._hide_in_dict(value)
            elif type(value) is list:
                hidden[key] = [self._hide_in_dict(one) if type(one) is dict else one for one in value]
        return hidden

    def _hide_parts(self, text: str) -> str:
        parts = _THINK_TAGS.split(text, _MAX_THINK_TAGS)
        parts[::2] = map(self._hide_text, parts[::2])
        return "".join(parts)

    def _hide_text(self, text: str) -> str:
        """Replace the text with a placeholder, but keep its leading and trailing white space."""
        if not (stripped := text.strip()):
            return text
        hidden = placeholder(len(self.values))
        self.values.append(stripped)
        return hidden if stripped is text else text.replace(stripped, hidden, 1)

    def _hide_object(self, value: Any) -> Any:
        # These can't be hidden: an empty dict is falsy, and tracing treats a dict with a role as a message.
        if type(value) is not dict or not value or "role" in value:
            return value
        self.objects.append(HiddenObject(len(self.values)))
        self.values.append(value)
        return self.objects[-1]
