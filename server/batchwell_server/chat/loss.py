"""Which spans of a conversation are trained."""

from collections.abc import Callable
from itertools import pairwise

from batchwell_server.chat.checks import Reply, check_context, check_printed, check_reply
from batchwell_server.chat.messages import Message, Rejected, reasoning_of
from batchwell_server.chat.pieces import find_untrained
from batchwell_server.chat.spans import Span, changed, gaps, without
from batchwell_server.chat.template import ChatTemplate
from batchwell_server.chat.tracing import Trace
from batchwell_server.sources.weights import UNTRAINED

# Renders a different list of messages with the same tools and arguments.
Rerender = Callable[[list[Message]], str]


def find_loss(
    template: ChatTemplate, trace: Trace, messages: list[Message], render: Rerender, train_on: str, first: int
) -> tuple[list[Span], list[str]]:
    """Return the trained spans and the notes to count. The response starts at message `first`."""
    if train_on == "all":
        spans, notes = _train_all(template, trace, messages, render)
    else:
        replies = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
        first = max([first, *replies]) if train_on == "last" else first
        spans, notes = _train_replies(template, trace, messages, render, first)
        notes += [] if replies else ["no_reply"]
    if any(map(_is_empty_reply, messages[first:])):
        notes.append("empty_reply")
    return spans, notes + template_notes(template, messages)


def find_other_turns(template: ChatTemplate, trace: Trace, messages: list[Message], first: int) -> list[Span]:
    """Return the ranges between replies in which another role speaks, from message `first` on."""
    found, end, last = [], 0, first - 1
    for reply in template.replies(trace, messages):
        if reply.messages[-1] >= first and reply.spans:
            if reply.messages[0] > last + 1:
                found.append((end, reply.spans[0][0]))
            # Some templates print a tool's result in the midst of a reply.
            found += [(stop, start) for (_, stop), (start, _) in pairwise(reply.spans)]
            end, last = reply.spans[-1][1], reply.messages[-1]
    if last < len(messages) - 1:
        found.append((end, len(trace.text)))
    return found


def template_notes(template: ChatTemplate, messages: list[Message]) -> list[str]:
    """Return notes about how the template treats these messages. See `Rendered.notes`."""
    notes = []
    # `check_context` misses a dropped message if its first or last words also occur elsewhere in the text.
    if messages[0]["role"] == "system" and messages[0]["content"].strip() and not template.prints_system:
        notes.append("system_unprinted")
    if template.reasoning_is_a_part and any(map(reasoning_of, messages)):
        notes.append("corrected.reasoning")
    return notes


def _is_empty_reply(message: Message) -> bool:
    return (
        message["role"] == "assistant"
        and not message["content"].strip()
        and not (message.get("tool_calls") or reasoning_of(message) or message.get("weight") == 0)
    )


def _train_replies(
    template: ChatTemplate, trace: Trace, messages: list[Message], render: Rerender, first: int
) -> tuple[list[Span], list[str]]:
    """The spans of the replies from message `first` on."""
    written: list[Span] = []
    trained: list[Span] = []
    all_whole = all_stop = True
    for reply in template.replies(trace, messages):
        whole = check_reply(trace.text, reply, messages)
        written += reply.spans
        chosen = 0
        for index in reply.messages:
            chosen += index >= first and messages[index].get("weight") != 0
        if chosen == len(reply.messages):
            trained += without(reply.spans, _untrained_pieces(trace, reply, messages, render))
            all_whole &= whole
            all_stop &= _stops(template, trace, reply, messages)
        elif chosen:
            raise Rejected(
                "untraceable",
                f"the chat template merges message {reply.messages[0] + 1} and the next into one turn, "
                "of which only a part is to be trained",
            )
    check_context(trace.text, written, messages)
    return trained, ["reply_shortened"] * (not all_whole) + ["no_stop_token"] * (not all_stop)


def _stops(template: ChatTemplate, trace: Trace, reply: Reply, messages: list[Message]) -> bool:
    """Whether the reply ends with a stop token, or needs none.

    It needs none if another reply continues it, as happens after tool results that are printed inside it.
    """
    following = reply.messages[-1] + 1
    is_last = following == len(messages)
    if not reply.spans or (not is_last and (messages[following]["role"] == "assistant" or reply.spans[1:])):
        return True
    return template.edges.stops(trace, reply.spans[-1][1], is_last)


def _untrained_pieces(trace: Trace, reply: Reply, messages: list[Message], render: Rerender) -> list[Span]:
    found: list[Span] = []
    for index in reply.messages:
        if UNTRAINED in messages[index] and reply.spans:
            found += find_untrained(trace.text, messages, index, reply.spans, render)
    return found


def _train_all(
    template: ChatTemplate, trace: Trace, messages: list[Message], render: Rerender
) -> tuple[list[Span], list[str]]:
    """Train on the whole text, except for the messages and parts of messages that have weight 0."""
    notes = [] if check_printed(trace.text, messages) else ["reply_shortened"]
    if messages[-1]["role"] == "assistant" and template.ending == "":
        notes.append("no_stop_token")
    left_out: list[Span] = []
    reply_spans: dict[int, list[Span]] = {}
    for index, message in enumerate(messages):
        if message.get("weight") != 0 and UNTRAINED not in message:
            continue
        spans = [(0, len(trace.text))]
        if message["role"] == "assistant":
            reply_spans = reply_spans or {
                at: one.spans for one in template.replies(trace, messages) for at in one.messages
            }
            spans = reply_spans[index]
        if UNTRAINED in message:
            left_out += find_untrained(trace.text, messages, index, spans, render) if spans else []
        elif message["role"] == "assistant":
            left_out += spans
        else:
            other = [*messages[:index], {**message, "content": "\0"}, *messages[index + 1 :]]
            left_out.append(changed(trace.text, render(other)))
    return gaps(sorted(left_out), len(trace.text)), notes
