"""One chat template: its text for a conversation, and the checked spans of the replies."""

from collections.abc import Collection, Mapping
from functools import cached_property, partial
from typing import Any

from batchwell.errors import SpecError
from batchwell_server.chat import probe
from batchwell_server.chat.checks import Reply, check_reply, group_messages
from batchwell_server.chat.dialect import Dialect
from batchwell_server.chat.edges import Edges
from batchwell_server.chat.messages import Message, Rejected, Tools
from batchwell_server.chat.plans import Planner
from batchwell_server.chat.sandbox import Sandbox
from batchwell_server.chat.tracing import Trace, Tracer

_HOW_TO_TAG = (
    "Copy the template, put {% generation %} and {% endgeneration %} around what the assistant writes (its "
    "words, its tool calls and the token that ends its turn) outside any macro or set block, and pass it as "
    "the option chat_template. See docs/templates.md."
)


class ChatTemplate:
    """`variables` are the tokenizer's special tokens and the user's arguments. Use it from one thread."""

    def __init__(self, jinja: str, variables: Mapping[str, Any], added_tokens: Collection[str]) -> None:
        self._variables = {"tools": None, "documents": None, **variables}
        self._added_tokens = added_tokens
        self._tracer = Tracer(jinja, Sandbox())
        self._dialect, self._probe_tools = self._find_dialect()
        self.planner, self._prompt_planner = [
            Planner(jinja, partial(self._variables_for, self._dialect, tools=None, prompt=prompt))
            for prompt in (False, True)
        ]

    def trace(self, messages: list[Message], tools: Tools = None, prompt: bool = False) -> Trace:
        """The text that `apply_chat_template` gives, with or without the generation prompt."""
        planner = self._prompt_planner if prompt else self.planner
        planned = None if tools else planner.trace(messages)
        return planned or self._run(self._dialect, messages, tools, prompt)

    def replies(self, trace: Trace, messages: list[Message]) -> list[Reply]:
        """What the model would have to write, turn by turn."""
        if self._tool_fault and any(one["role"] == "tool" or one.get("tool_calls") for one in messages):
            raise Rejected(
                "untraceable", f"{self._tool_fault} (docs/templates.md says how to tag a template)"
            )
        return _find_replies(trace, messages, self.edges)

    @cached_property
    def edges(self) -> Edges:
        """Asking for them refuses a template whose spans can't be trusted."""
        try:
            eos = str(self._variables.get("eos_token", ""))
            edges = probe.find_edges(self._try, self._added_tokens, eos, self._tracer.tagged)
            for messages in (probe.TALK[:2], probe.TALK):
                trace = self._try(messages, None, False)
                replies = _find_replies(trace, messages, edges)
                probe.check_words(trace.text, replies)
                for reply in replies:
                    check_reply(trace.text, reply, messages)
        except Rejected as fault:
            raise SpecError(f"The assistant's words can't be told apart: {fault}. {_HOW_TO_TAG}") from fault
        return edges

    @cached_property
    def _tool_fault(self) -> str:
        """Why the spans of conversations with tools can't be trusted, if they can't."""
        try:
            trace = self._try(probe.TOOL_TALK, probe.TOOLS, False)
        except Rejected:
            return ""  # The template says so itself, or the check of each record does.
        try:
            probe.check_words(trace.text, _find_replies(trace, probe.TOOL_TALK, self.edges))
        except Rejected as fault:
            return f"where tools are called, {fault}"
        return ""

    def _find_dialect(self) -> tuple[Dialect, Tools]:
        """And the tools for its probes, since a template that is meant for tools may fail without any."""
        faults = []
        for tools in (None, probe.TOOLS):
            try:
                return probe.find_dialect(self._run, tools), tools
            except Rejected as fault:
                faults.append(fault)
        raise SpecError(
            f"Given a question and its answer, {faults[0]}. "
            "Check template_args, or pass another chat_template."
        )

    def _try(self, messages: list[Message], tools: Tools, prompt: bool) -> Trace:
        return self._run(self._dialect, messages, tools or self._probe_tools, prompt)

    def _run(self, dialect: Dialect, messages: list[Message], tools: Tools, prompt: bool) -> Trace:
        return self._tracer.run(self._variables_for(dialect, messages, tools, prompt))

    def _variables_for(
        self, dialect: Dialect, messages: list[Message], tools: Tools, prompt: bool
    ) -> dict[str, Any]:
        return self._variables | {
            "messages": dialect.adapt(messages),
            "tools": tools or self._variables["tools"],
            "add_generation_prompt": prompt,
        }


def _find_replies(trace: Trace, messages: list[Message], edges: Edges) -> list[Reply]:
    replies = []
    for turn, group in enumerate(group_messages(messages, len(trace.turns))):
        previous_role = messages[group[0] - 1]["role"] if group[0] else ""
        replies.append(Reply(group, edges.trim(trace, trace.turns[turn], previous_role)))
    return replies
