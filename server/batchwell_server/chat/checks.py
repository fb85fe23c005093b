"""Checks for every conversation: each reply must be inside its spans, and other messages outside them."""

import re
from collections import Counter
from dataclasses import dataclass

from batchwell_server.chat.messages import Message, Rejected, functions_of, reasoning_of
from batchwell_server.chat.searching import searchable
from batchwell_server.chat.spans import Span, gaps

_TAG_OR_WORDS = re.compile(r"<[^<>\s]*>|(\w+(?: \w+)*)")


@dataclass(slots=True)
class Reply:
    # The indices of its messages: one, unless the template merges neighbours into one turn.
    messages: list[int]
    spans: list[Span]


def group_messages(messages: list[Message], turns: int) -> list[list[int]]:
    """Return the indices of the messages that make up each assistant turn."""
    groups = [[index] for index, message in enumerate(messages) if message["role"] == "assistant"]
    if len(groups) == turns:
        return groups
    merged: list[list[int]] = []
    for group in groups:
        if merged and merged[-1][-1] + 1 == group[0]:
            merged[-1] += group
        else:
            merged.append(group)
    if len(merged) != turns:
        replies = "1 reply" if len(groups) == 1 else f"{len(groups)} replies"
        raise Rejected("untraceable", f"it has {replies}, but the chat template prints {turns}")
    return merged


def check_reply(text: str, reply: Reply, messages: list[Message]) -> bool:
    """Reject a reply that is missing from its spans. Returns whether all of it is there.

    Templates drop parts of a reply on purpose: earlier reasoning, or the words before a tool call.
    """
    written = ""
    for start, stop in reply.spans:
        written += text[start:stop]
    if len(reply.messages) > 1:
        written = searchable(written)
    whole = True
    for index in reply.messages:
        message = messages[index]
        found = _share_found(message["content"], written)
        if len(message) > 2:
            _check_calls(index, message, written)
            reasoning = reasoning_of(message)
            whole &= not isinstance(reasoning, str) or _share_found(reasoning, written) == 1
        if not found and not message.get("tool_calls"):
            raise _vanished(index, "a reply")
        whole &= found == 1
    return whole


def check_context(text: str, spans: list[Span], messages: list[Message]) -> None:
    """Reject the conversation if a message that is not a reply is printed only in `spans`, or not at all."""
    context = ""
    opening = searchable(text[: spans[0][0]] if spans else text)
    for index, message in enumerate(messages):
        # Most messages appear unchanged before the first span.
        if message["role"] == "assistant" or message["content"] in opening:
            continue
        context = context or searchable(
            "\0".join([text[start:stop] for start, stop in gaps(spans, len(text))])
        )
        if not _share_found(message["content"], context):
            raise _vanished(index, f'of the role "{message["role"][:50]}"')


def check_printed(text: str, messages: list[Message]) -> bool:
    """Run both checks on a text that has no spans. Returns whether every reply is printed in full."""
    check_context(text, [], messages)
    replies = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    return check_reply(text, Reply(replies, [(0, len(text))]), messages)


def is_printed(content: str, text: str) -> bool:
    return _share_found(content, text) == 1


def _share_found(content: str, text: str) -> float:
    """Estimate how much of `content` is in `text`, as 1, 0.5 or 0.

    Templates trim, escape and rearrange content. So if there is no exact match, only the first and the last
    run of words are looked for.
    """
    if content in text or content.strip() in text:
        return 1
    words = [run for run in _TAG_OR_WORDS.findall(content) if run]
    if not words:
        return float(all(mark in text for mark in content if not mark.isspace()))
    return ((words[0] in text) + (words[-1] in text)) / 2


def _check_calls(index: int, message: Message, written: str) -> None:
    names = Counter(function["name"] for function in functions_of(message))
    for name, count in names.items():
        if written.count(name) < count:
            raise Rejected(
                "vanished",
                f'the chat template leaves out a call of "{name[:100]}" in message {index + 1} '
                "(pass a chat_template that prints every tool call)",
            )


def _vanished(index: int, kind: str) -> Rejected:
    return Rejected("vanished", f"the chat template leaves out message {index + 1}, which is {kind}")
