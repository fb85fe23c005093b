"""Render one reply as the model sees it at inference: after the generation prompt for the earlier messages.

A conversation's text usually starts with that prompt. If it doesn't, the template has rewritten the earlier
turns, or its prompt opens or closes the reasoning in a way that a finished turn doesn't show.
"""

import re
from collections.abc import Callable
from typing import NamedTuple

from batchwell_server.chat.messages import Message, Rejected, reasoning_of
from batchwell_server.chat.spans import Rendered, Span
from batchwell_server.sources.parts import REASONING_FIELDS
from batchwell_server.sources.weights import UNTRAINED, untrained_of

_OPEN, _CLOSE = "<think>", "</think>"
# The tag that closes a block: "</think>", or "<channel|>".
_CLOSING_TAG = re.compile(r"(</\w+>|<\w+\|>)\s*\Z")
_LONGEST_TAG = 64


class AnsweredPrompt(NamedTuple):
    prompt: Rendered
    # The prompt followed by its reply. Only the reply is trained.
    whole: Rendered
    # The reply's loss weight.
    weight: float = 1


def after_prompt(prompt: Rendered, reply: Message, render: Callable[[Message], Rendered]) -> Rendered:
    """Return the prompt followed by what the model has to write.

    `render` takes a reply, and renders the conversation that ends with it.
    """
    whole = render(reply)
    if prompt.text.rstrip().endswith(_OPEN) and _is_closed_twice(reply, whole):
        reasoning, content = _split_reasoning(reply)
        return after_prompt(prompt, reply | {"content": content, "reasoning_content": reasoning}, render)
    if whole.text.startswith(prompt.text) or not whole.spans:
        return _join(prompt, "", whole, len(prompt.text))
    before = whole.text[: whole.spans[0][0]].rstrip()
    if prompt.text.rstrip().endswith(_OPEN) and not before.endswith(_OPEN):
        return _in_open_reasoning(prompt, reply, whole)
    closing = _CLOSING_TAG.search(prompt.text[-_LONGEST_TAG:])
    if closing and not before.endswith(closing[1]) and _split_reasoning(reply)[0]:
        words = {key: value for key, value in reply.items() if key not in REASONING_FIELDS}
        joined = after_prompt(prompt, words | {"content": _split_reasoning(reply)[1]}, render)
        return Rendered(joined.text, joined.spans, joined.literal, [*joined.notes, "reasoning_off"])
    return _join(prompt, "", whole, whole.spans[0][0])


def _is_closed_twice(reply: Message, whole: Rendered) -> bool:
    """Some templates read reasoning only from a field, and print an empty block before an inline one."""
    content = reply["content"].lstrip()
    if not (content.startswith(_OPEN) and _CLOSE in content) or reasoning_of(reply):
        return False
    before, found, _ = whole.text.rpartition(content.rstrip())
    return bool(found) and before.rstrip().endswith(_CLOSE)


def _in_open_reasoning(prompt: Rendered, reply: Message, whole: Rendered) -> Rendered:
    """Join a reply to a prompt that has opened a reasoning block.

    The model has to close the block before it answers, even if the template prints no reasoning.
    """
    start = whole.spans[0][0]
    written = whole.text[start:]
    if _CLOSE in written:
        return _join(prompt, "", whole, len(whole.text) - len(written.lstrip().removeprefix(_OPEN).lstrip()))
    reasoning, _ = _split_reasoning(reply)
    ending = f"\n{_CLOSE}\n\n" if prompt.text.endswith("\n") else _CLOSE
    joined = _join(prompt, reasoning + ending, whole, len(whole.text) - len(written.lstrip()))
    first = len(prompt.text) + len(reasoning) * untrained_of(reply).reasoning
    spans = [(first, len(prompt.text) + len(reasoning + ending)), *joined.spans]
    notes = [note for note in joined.notes if not (reasoning and note == "reply_shortened")]
    return Rendered(joined.text, spans, joined.literal, notes)


def _split_reasoning(reply: Message) -> tuple[str, str]:
    """Return the reply's reasoning (from a field, or the start of its content) and the remaining content."""
    reasoning, closed, words = reply["content"].rpartition(_CLOSE)
    if closed and UNTRAINED in reply and untrained_of(reply).content:
        raise Rejected("untraceable", "a reply holds its reasoning inline, and parts of different weight")
    if isinstance(given := reasoning_of(reply), str) and given.strip():
        reasoning = given
    return reasoning.strip().removeprefix(_OPEN).strip(), words.lstrip("\n") if closed else words


def _join(prompt: Rendered, between: str, whole: Rendered, start: int) -> Rendered:
    """The prompt, `between`, and the whole text from `start` on."""
    shift = len(prompt.text) + len(between) - start

    def moved(spans: list[Span]) -> list[Span]:
        return [(max(low, start) + shift, high + shift) for low, high in spans if high > start]

    text = prompt.text + between + whole.text[start:]
    return Rendered(text, moved(whole.spans), prompt.literal + moved(whole.literal), whole.notes)
