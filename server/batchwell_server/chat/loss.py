"""Which spans of a conversation are trained."""

from batchwell_server.chat.checks import check_context, check_printed, check_reply
from batchwell_server.chat.messages import Message, Rejected, Tools
from batchwell_server.chat.spans import Span, changed, gaps
from batchwell_server.chat.template import ChatTemplate
from batchwell_server.chat.tracing import Trace


def find_loss(
    template: ChatTemplate, trace: Trace, messages: list[Message], tools: Tools, train_on: str, first: int
) -> tuple[list[Span], list[str]]:
    """The trained spans, and what to note of them. The response starts at message `first`."""
    if train_on == "all":
        return _train_all(template, trace, messages, tools)
    if train_on == "last":
        replies = (index for index, message in enumerate(messages) if message["role"] == "assistant")
        first = max(first, max(replies, default=0))
    return _train_replies(template, trace, messages, first)


def _train_replies(
    template: ChatTemplate, trace: Trace, messages: list[Message], first: int
) -> tuple[list[Span], list[str]]:
    """The spans of the replies from message `first` on."""
    written: list[Span] = []
    trained: list[Span] = []
    all_whole = True
    for reply in template.replies(trace, messages):
        whole = check_reply(trace.text, reply, messages)
        written += reply.spans
        chosen = 0
        for index in reply.messages:
            chosen += index >= first and messages[index].get("weight") != 0
        if chosen == len(reply.messages):
            trained += reply.spans
            all_whole &= whole
        elif chosen:
            raise Rejected(
                "untraceable",
                f"the chat template merges message {reply.messages[0] + 1} and the next into one turn, "
                "of which only a part is to be trained",
            )
    check_context(trace.text, written, messages)
    notes = [] if all_whole else ["reply_shortened"]
    if trained and trained[-1][1] == len(trace.text) and not template.edges.closed:
        notes.append("no_stop_token")
    return trained, notes


def _train_all(
    template: ChatTemplate, trace: Trace, messages: list[Message], tools: Tools
) -> tuple[list[Span], list[str]]:
    """The whole text but for its messages of weight 0."""
    notes = [] if check_printed(trace.text, messages) else ["reply_shortened"]
    left_out = []
    for index, message in enumerate(messages):
        if message.get("weight") != 0:
            continue
        if message["role"] == "assistant":
            replies = template.replies(trace, messages)
            left_out += next(reply.spans for reply in replies if index in reply.messages)
        else:
            other = [*messages[:index], {**message, "content": "\0"}, *messages[index + 1 :]]
            left_out.append(changed(trace.text, template.trace(other, tools).text))
    return gaps(sorted(left_out), len(trace.text)), notes
