"""One chat template: its text for a conversation, and the checked spans of the replies."""

import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from functools import cached_property, partial
from typing import Any

from batchwell.errors import SpecError
from batchwell_server.chat import probe
from batchwell_server.chat.checks import Reply, check_reply, group_messages
from batchwell_server.chat.dialect import Dialect
from batchwell_server.chat.edges import Edges
from batchwell_server.chat.messages import Arguments, Message, Rejected, Tools
from batchwell_server.chat.plans import RenderPlanner
from batchwell_server.chat.tracing import Trace, Tracer
from batchwell_server.core.sandbox import Sandbox
from batchwell_server.tokenizer.engine import any_of

# The template variables that the task sets itself.
OWN_VARIABLES = frozenset(("messages", "add_generation_prompt"))

_HOW_TO_TAG = (
    "Copy the template, put {% generation %} and {% endgeneration %} around what the assistant writes (its "
    "words, its tool calls and the token that ends its turn) outside any macro or set block, and pass it as "
    "the option chat_template. See docs/templates.md."
)


class ChatTemplate:
    """`variables` are the tokenizer's special tokens and the user's arguments. Use it from one thread."""

    def __init__(self, jinja: str, variables: Mapping[str, Any], added_tokens: Collection[str]) -> None:
        self._variables = {"tools": None, "documents": None, **variables}
        # Matches any white space, and then a token that was added to the vocabulary.
        self._control_token = re.compile(rf"\s*(?:{any_of(filter(str.strip, added_tokens)).pattern})")
        self._eos = str(variables.get("eos_token", ""))
        self._tracer = Tracer(jinja, Sandbox())
        self.words = self._tracer.words
        self._dialect, self._probe_tools = self._find_dialect()
        self.planner, self._prompt_planner = [
            RenderPlanner(jinja, partial(self._variables_for, self._dialect, tools=None, prompt=prompt))
            for prompt in (False, True)
        ]

    def trace(
        self, messages: list[Message], tools: Tools = None, prompt: bool = False, arguments: Arguments = None
    ) -> Trace:
        """The text that `apply_chat_template` gives, with or without the generation prompt."""
        planner = self._prompt_planner if prompt else self.planner
        planned = None if arguments else planner.trace(messages, tools)
        return planned or self._run(self._dialect, messages, tools, prompt, arguments)

    def reads(self, variable: str) -> bool:
        """Whether the template uses this variable, and it is one that a user or a record may set."""
        return variable in self._tracer.names and variable not in OWN_VARIABLES

    @property
    def reasoning_is_a_part(self) -> bool:
        return self._dialect.reasoning_part

    @cached_property
    def prints_system(self) -> bool:
        return self._prints("Qreadsystem", [{"role": "system", "content": "Qreadsystem"}, *probe.TALK[2:]])

    @cached_property
    def prints_tools(self) -> bool:
        return self._prints(probe.TOOL_NAME, probe.TALK[2:], probe.TOOLS)

    @cached_property
    def prints_reasoning(self) -> bool:
        """Whether the template prints the reasoning of the last reply."""
        return self._prints(probe.THOUGHT, probe.REASONED_TALK)

    @cached_property
    def ending(self) -> str | None:
        """The text that follows the last reply's content and ends it. None if the probe can't tell."""
        with suppress(Rejected):
            return probe.find_ending(self._try, self._control_token, self._eos)
        return None

    def is_control_token_in(self, text: str) -> bool:
        return bool(self._control_token.search(text) or (self._eos and self._eos in text))

    def replies(self, trace: Trace, messages: list[Message]) -> list[Reply]:
        """Return each assistant turn, with the spans that the model would have to write."""
        if self._tool_fault and any(one["role"] == "tool" or one.get("tool_calls") for one in messages):
            raise Rejected(
                "untraceable", f"{self._tool_fault} (docs/templates.md says how to tag a template)"
            )
        return _find_replies(trace, messages, self.edges)

    @cached_property
    def edges(self) -> Edges:
        """How the template starts and ends a reply. Raises `SpecError` if its spans can't be trusted."""
        try:
            edges = probe.find_edges(self._try, self._control_token, self._eos, self._tracer.tagged)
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
            return ""  # Each record with tools then fails in the template, or is checked by itself.
        try:
            probe.check_words(trace.text, _find_replies(trace, probe.TOOL_TALK, self.edges))
        except Rejected as fault:
            return f"where tools are called, {fault}"
        return ""

    def _find_dialect(self) -> tuple[Dialect, Tools]:
        """Return the dialect, and the tools to probe with. A template for tools may fail without any."""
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

    def _prints(self, word: str, messages: list[Message], tools: Tools = None) -> bool:
        """Whether the template prints `word` for these test messages.

        A failure counts as True. Either the template also fails on real records, or the test doesn't suit it.
        """
        with suppress(Rejected):
            return word in self._try(messages, tools, False).text
        return True

    def _try(self, messages: list[Message], tools: Tools, prompt: bool) -> Trace:
        return self._run(self._dialect, messages, tools or self._probe_tools, prompt)

    def _run(
        self,
        dialect: Dialect,
        messages: list[Message],
        tools: Tools,
        prompt: bool,
        arguments: Arguments = None,
    ) -> Trace:
        variables = self._variables_for(dialect, messages, tools, prompt) | (arguments or {})
        if arguments and arguments.get("documents") and variables["tools"] is None:
            with suppress(Rejected):
                return self._tracer.run(variables)
            # Some templates list the tools whenever there are documents, and fail if those are None.
            variables["tools"] = []
        return self._tracer.run(variables)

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
        spans = edges.trim(trace, trace.turns[turn], previous_role)
        if "tool_calls" in messages[group[0]]:
            spans = edges.split_after_eos(trace.text, spans)
        replies.append(Reply(group, spans))
    return replies
