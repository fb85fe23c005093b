"""Messages as `sources.chunk` returns them, and the exception for a conversation that can't be used."""

from typing import Any

from batchwell_server.sources.messages import Message as Message
from batchwell_server.sources.parts import REASONING_FIELDS

Tools = list[dict[str, Any]] | None
# A record's own variables for the template.
Arguments = dict[str, Any] | None


class Rejected(Exception):
    """This conversation can't be trained on. The fields are the arguments of `Chunk.reject`."""

    def __init__(self, reason: str, cause: str) -> None:
        super().__init__(cause)
        self.reason = reason
        self.cause = cause


def reasoning_of(message: Message) -> Any:
    for name in REASONING_FIELDS:
        if name in message:
            return message[name]
    return None


def functions_of(message: Message) -> list[dict[str, Any]]:
    """The name and arguments of each tool call."""
    return [call["function"] for call in message.get("tool_calls", ())]
