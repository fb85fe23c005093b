"""Render a conversation without Jinja, by filling its texts into the plan of its outline.

An outline is all of a conversation but its texts: the roles, the other fields, and the white space at the
ends of each text. Its plan is what the template prints for placeholders, and gives the trace of Jinja itself.
"""

from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cached_property
from itertools import chain, count, islice
from typing import Any

from batchwell.errors import SpecError
from batchwell_server.chat.messages import Message, Rejected
from batchwell_server.chat.placeholders import Revealing, Stencil, constants_of, placeholder
from batchwell_server.chat.tracing import Trace, Tracer
from batchwell_server.chat.watching import WatchingSandbox
from batchwell_server.sources.parts import REASONING_FIELDS

_TEXT_FIELDS = frozenset(("content", *REASONING_FIELDS))
_MAX_OUTLINES = 512
_MAX_MESSAGES = 64
_MAX_CONSTANT = 64
# A template that prints a text more often is left to the sandbox's budget.
_MAX_COPIES = 4

Outline = tuple[Any, ...]


class RenderPlan:
    """`messages` have placeholders for texts, and `trace` is theirs. `guards` are a `WatchingSandbox`'s."""

    def __init__(self, messages: list[Message], trace: Trace, guards: Iterable[tuple[str, str]]) -> None:
        self.messages = messages
        self.trace = trace
        self.guards = [(Stencil(text), sought) for text, sought in guards]
        self._stencil = Stencil(trace.text, [*chain(*trace.turns), (0, trace.end)])

    def fill(self, texts: list[str]) -> Trace | None:
        """The trace for these texts, or None if a guard is against them."""
        for searched, sought in self.guards:
            if sought in searched.fill(texts)[0]:
                return None
        text, (*ranges, (_, end)) = self._stencil.fill(texts)
        remaining = iter(ranges)
        return Trace(text, [list(islice(remaining, len(turn))) for turn in self.trace.turns], end)


class RenderPlanner:
    """`variables` gives a template's variables for some messages, and must not look into their texts."""

    def __init__(self, jinja: str, variables: Callable[[list[Message]], dict[str, Any]]) -> None:
        self._jinja = jinja
        self._variables = variables
        self._seen: set[int] = set()
        self._plans: dict[Outline, RenderPlan | None] = {}

    def trace(self, messages: list[Message]) -> Trace | None:
        """The trace, or None where it takes Jinja."""
        outline, texts = take_apart(messages)
        # Planning costs more than rendering, so it waits until an outline comes again.
        if hash(outline) not in self._seen:
            if len(self._seen) == _MAX_OUTLINES:
                self._seen.clear()
            self._seen.add(hash(outline))
            return None
        plan = self.plan(outline, messages)
        return plan.fill(texts) if plan else None

    def plan(self, outline: Outline, messages: list[Message]) -> RenderPlan | None:
        """The plan of the outline of these messages, if it can have one."""
        if outline not in self._plans:
            if len(messages) > _MAX_MESSAGES or not all(map(_is_small, messages)):
                return None
            if len(self._plans) == _MAX_OUTLINES:
                self._plans.clear()
            self._plans[outline] = None
            with suppress(Revealing, Rejected, SpecError):
                self._plans[outline] = self._make_plan(messages)
        return self._plans[outline]

    @cached_property
    def _watched(self) -> tuple[WatchingSandbox, Tracer]:
        sandbox = WatchingSandbox()
        return sandbox, Tracer(self._jinja, sandbox)

    def _make_plan(self, messages: list[Message]) -> RenderPlan:
        sandbox, tracer = self._watched
        sandbox.guards.clear()
        hidden = _with_placeholders(messages)
        trace = tracer.run(self._variables(hidden))
        _, texts = take_apart(messages)
        if len(constants_of(trace.text)) - 1 > _MAX_COPIES * len(texts):
            raise Revealing
        return RenderPlan(hidden, trace, sandbox.guards)


def take_apart(messages: list[Message]) -> tuple[Outline, list[str]]:
    """The outline, and the texts without the white space at their ends."""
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
    """Whether all of it but its texts is numbers and short strings."""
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
