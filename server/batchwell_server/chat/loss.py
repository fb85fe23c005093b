"""Which spans of a conversation are trained."""

from batchwell_server.chat.checks import check_context, check_reply
from batchwell_server.chat.messages import Message, Rejected, Tools
from batchwell_server.chat.spans import Span, changed, gaps
from batchwell_server.chat.template import ChatTemplate
from batchwell_server.chat.tracing import Trace


def train_replies(
    template: ChatTemplate, trace: Trace, messages: list[Message], first: int
) -> tuple[list[Span], bool]:
    """The spans of the replies from message `first` on, and whether those replies are printed whole."""
    written: list[Span] = []
    trained: list[Span] = []
    all_whole = True
    for reply in template.replies(trace, messages):
        whole = check_reply(trace.text, reply, messages)
        written += reply.spans
        chosen = [index >= first and messages[index].get("weight") != 0 for index in reply.messages]
        if all(chosen):
            trained += reply.spans
            all_whole &= whole
        elif any(chosen):
            raise Rejected(
                "untraceable",
                f"the chat template merges message {reply.messages[0] + 1} and the next into one turn, "
                "of which only a part is to be trained",
            )
    check_context(trace.text, written, messages)
    return trained, all_whole


def train_all(template: ChatTemplate, trace: Trace, messages: list[Message], tools: Tools) -> list[Span]:
    """The whole text but for its messages of weight 0."""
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
    return gaps(sorted(left_out), len(trace.text))
