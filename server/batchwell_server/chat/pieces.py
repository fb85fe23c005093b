"""Where a template prints the untrained pieces of a message: parts of its content, its reasoning, its calls.

Each piece is changed or removed in turn, and the two texts are compared.
"""

import re
from collections.abc import Callable, Iterator

from batchwell_server.chat.messages import Message, Rejected, functions_of
from batchwell_server.chat.spans import Span, changed, common_start, without
from batchwell_server.sources.parts import REASONING_FIELDS
from batchwell_server.sources.weights import UNTRAINED, Untrained

_BLOT = "\0"
_TAG = re.compile(r"<[^<>\s]*>|\[[A-Z_/]+\]")
_LONGEST_TAG = 100


def find_untrained(
    text: str, messages: list[Message], index: int, spans: list[Span], render: Callable[[list[Message]], str]
) -> list[Span]:
    """Return the ranges of the untrained pieces of message `index`, which was printed inside `spans`."""

    def render_with(**fields: object) -> str:
        return render([*messages[:index], {**messages[index], **fields}, *messages[index + 1 :]])

    message = messages[index]
    untrained: Untrained = message[UNTRAINED]
    content = message["content"]
    others = [
        render_with(content=content[:start] + _BLOT + content[stop:]) for start, stop in untrained.content
    ]
    if untrained.reasoning:
        others.append(render_with(**{name: _BLOT for name in REASONING_FIELDS if name in message}))
    found = [changed(text, other) for other in others]
    if untrained.calls:
        found += _find_calls(text, message, spans[-1][1], render_with)
        _check_calls(text, message, index, without(spans, found))
    return found


def _find_calls(text: str, message: Message, end: int, render_with: Callable[..., str]) -> Iterator[Span]:
    """Return the range of each untrained tool call.

    A call starts where the text first differs from a rendering with only the earlier calls. The last call's
    range includes the stop token.
    """
    calls = message["tool_calls"]

    if message["content"].strip() and len(calls) - 1 in message[UNTRAINED].calls:
        # Some templates print the words after the calls.
        words, _ = changed(text, render_with(content=_BLOT))
        end = words if text.find(calls[-1]["function"]["name"], words, end) < 0 else end

    def start_of(number: int) -> int:
        if number == len(calls):
            return end
        start = len(common_start(text, render_with(tool_calls=calls[:number])))
        # The texts may first differ inside a tag, since "<tool_call>" and "<|im_end|>" both start with "<".
        tags = _TAG.finditer(text, max(start - _LONGEST_TAG, 0), start + _LONGEST_TAG)
        return next((tag.start() for tag in tags if tag.start() < start < tag.end()), start)

    return ((start_of(number), start_of(number + 1)) for number in message[UNTRAINED].calls)


def _check_calls(text: str, message: Message, index: int, spans: list[Span]) -> None:
    written = "".join(text[start:stop] for start, stop in spans)
    names = [
        one["name"] for at, one in enumerate(functions_of(message)) if at not in message[UNTRAINED].calls
    ]
    if any(written.count(name) < names.count(name) for name in names):
        raise Rejected(
            "untraceable",
            f"the calls of message {index + 1} differ in weight, and can't be told apart in its text",
        )
