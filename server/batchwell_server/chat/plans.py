"""Render a conversation without Jinja, by filling its texts into the plan of its outline.

An outline is everything in a conversation except its texts: the roles, the other fields, and the white space
at the ends of each text. Its plan is what the template prints with placeholders for the texts. Filling in the
plan gives the same trace as running Jinja.
"""

from collections.abc import Callable, Hashable
from contextlib import suppress
from functools import cached_property
from itertools import chain, count, islice
from typing import Any

from batchwell.errors import SpecError
from batchwell_server.chat.messages import Message, Rejected, Tools
from batchwell_server.chat.outlines import TakenApart
from batchwell_server.chat.placeholders import Revealing, Stencil, placeholder
from batchwell_server.chat.tracing import Trace, Tracer
from batchwell_server.chat.watching import WatchingSandbox
from batchwell_server.core.sandbox import LEAST_LENGTH
from batchwell_server.sources.parts import REASONING_FIELDS

_TEXT_FIELDS = frozenset(("content", *REASONING_FIELDS))
_MAX_OUTLINES = 512
_MAX_MESSAGES = 64
_MAX_VALUES = 192
# The most characters in a whole outline, and in one field of an outline for `bulk`.
_MAX_OUTLINE, _MAX_CONSTANT = 16 << 10, 64
# A template that prints the texts more often gets no plan, so that the sandbox's budget limits it.
_MAX_COPIES = 4

Outline = tuple[Any, ...]


class RenderPlan:
    """`messages` have placeholders for their texts, and `sandbox` has just rendered them as `trace`."""

    def __init__(self, messages: list[Message], trace: Trace, sandbox: WatchingSandbox) -> None:
        self.messages = messages
        self.trace = trace
        # Each text that the template searched, the string it looked for, and how often that must occur.
        self.guards = [(Stencil(text), sought, text.count(sought)) for text, sought in sandbox.guards]
        self.json_texts = sandbox.json_texts
        self._stencil = Stencil(trace.text, [*chain(*trace.turns), (0, trace.end)])

    @property
    def copies(self) -> int:
        """How many values the plan prints, counting repeats."""
        return len(self._stencil.numbers) + sum(one.copies for one in self.json_texts)

    def fill(self, values: list[Any]) -> Trace | None:
        """Return the trace for these values, or None if they fail a guard or Jinja might fail on them."""
        try:
            texts = values + [one.fill(values) for one in self.json_texts]
        except Exception:  # As in `Tracer.run`, which will name the cause.
            return None
        for searched, sought, found in self.guards:
            if searched.text(texts).count(sought) != found:
                return None
        text, (*ranges, (_, end)) = self._stencil.fill(texts)
        if max(map(len, (text, *texts[len(values) :]))) > LEAST_LENGTH:
            return None
        remaining = iter(ranges)
        return Trace(text, [list(islice(remaining, len(turn))) for turn in self.trace.turns], end)


class RenderPlanner:
    """`variables` gives a template's variables for some messages, and must not look into their texts."""

    def __init__(self, jinja: str, variables: Callable[[list[Message]], dict[str, Any]]) -> None:
        self._jinja = jinja
        self._variables = variables
        self._seen: set[int] = set()
        self._plans: dict[Hashable, RenderPlan | None] = {}

    def trace(self, messages: list[Message], tools: Tools = None) -> Trace | None:
        """Return the trace from a plan, or None if the conversation has to be rendered with Jinja."""
        if len(messages) > _MAX_MESSAGES:
            return None
        variables = self._variables(messages)
        apart = TakenApart(variables["messages"], tools)
        if (outline := apart.outline) not in self._plans:
            if len(apart.values) > _MAX_VALUES or len(outline) > _MAX_OUTLINE or not self._has_seen(outline):
                return None
            variables |= {"messages": apart.messages, "tools": apart.tools or variables["tools"]}
            plan = self._make_plan(variables, apart.messages, len(apart.values))
            self._keep(outline, None if any(one.was_opened for one in apart.objects) else plan)
        plan = self._plans[outline]
        return plan.fill(apart.values) if plan else None

    def plan(self, outline: Outline, messages: list[Message]) -> RenderPlan | None:
        """Return the plan, if any, of the outline that `take_apart` returned for `messages`. For `bulk`."""
        if outline not in self._plans:
            if len(messages) > _MAX_MESSAGES or not all(map(_is_small, messages)):
                return None
            hidden, (_, texts) = _with_placeholders(messages), take_apart(messages)
            self._keep(outline, self._make_plan(self._variables(hidden), hidden, len(texts)))
        return self._plans[outline]

    def _has_seen(self, outline: str) -> bool:
        """Planning costs more than rendering, so it waits until an outline comes again."""
        if hash(outline) in self._seen:
            return True
        if len(self._seen) == _MAX_OUTLINES:
            self._seen.clear()
        self._seen.add(hash(outline))
        return False

    def _keep(self, outline: Hashable, plan: RenderPlan | None) -> None:
        if len(self._plans) == _MAX_OUTLINES:
            self._plans.clear()
        self._plans[outline] = plan

    @cached_property
    def _watched(self) -> tuple[WatchingSandbox, Tracer]:
        sandbox = WatchingSandbox()
        return sandbox, Tracer(self._jinja, sandbox)

    def _make_plan(
        self, variables: dict[str, Any], messages: list[Message], values: int
    ) -> RenderPlan | None:
        with suppress(Revealing, Rejected, SpecError):
            sandbox, tracer = self._watched
            sandbox.start(values)
            plan = RenderPlan(messages, tracer.run(variables), sandbox)
            return plan if plan.copies <= _MAX_COPIES * values else None
        return None


def take_apart(messages: list[Message]) -> tuple[Outline, list[str]]:
    """The outline, and the texts without the white space at their ends.

    It is quicker than `TakenApart`, and enough for `bulk`, which takes no tools or calls.
    """
    outline: list[Any] = []
    texts = []
    for message in messages:
        for name, value in message.items():
            if type(value) is not str:
                value = (repr(value),)
            elif name in _TEXT_FIELDS and (text := value.strip()):
                texts.append(text)
                value = True if text is value else value.partition(text)[::2]
            outline += name, value
        outline.append(None)
    return tuple(outline), texts


def _is_small(message: Message) -> bool:
    """Whether the message holds only numbers and short strings, apart from its texts."""
    return all(
        len(value) - len(value.strip()) * (name in _TEXT_FIELDS) <= _MAX_CONSTANT
        if type(value) is str
        else type(value) in (int, float, bool)
        for name, value in message.items()
    )


def _with_placeholders(messages: list[Message]) -> list[Message]:
    numbers = count()

    def hide(name: str, value: Any) -> Any:
        if name in _TEXT_FIELDS and type(value) is str and (text := value.strip()):
            return value.replace(text, placeholder(next(numbers)), 1)
        return value

    return [{name: hide(name, value) for name, value in message.items()} for message in messages]
