"""Render a conversation without Jinja, by filling its texts into the plan of its shape.

A shape is all of a conversation but its texts: the roles, the other fields, and the white space at the ends
of each text. Its plan is what the template prints for placeholders, and gives the trace that Jinja would.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, count
from typing import Any

from batchwell.errors import SpecError
from batchwell_server.chat.messages import REASONING_FIELDS, Message, Rejected
from batchwell_server.chat.placeholders import Revealing, WatchingSandbox, parse, placeholder
from batchwell_server.chat.tracing import Pieces, Trace, Tracer

_TEXT_FIELDS = frozenset(("content", *REASONING_FIELDS))
_MAX_SHAPES = 512
_MAX_MESSAGES = 64
_MAX_CONSTANT = 64
# A template that prints a text more often is left to the sandbox's budget.
_MAX_COPIES = 4

_Shape = tuple[Any, ...]


@dataclass(frozen=True)
class _Plan:
    # Its texts are constants, and gaps for the conversation's texts.
    pieces: Pieces
    # For each gap: its index, and that of the text that fills it.
    gaps: list[tuple[int, int]]
    # Constants and indices of texts that, joined, must not contain the string.
    guards: list[tuple[list[str | int], str]]

    def fill(self, texts: list[str]) -> Trace | None:
        for parts, sought in self.guards:
            if sought in "".join([texts[part] if isinstance(part, int) else part for part in parts]):
                return None
        filled = self.pieces.texts.copy()
        for gap, index in self.gaps:
            filled[gap] = texts[index]
        return self.pieces.join(filled)


class Planner:
    """`variables` gives a template's variables for some messages, and must not look into their texts."""

    def __init__(self, source: str, variables: Callable[[list[Message]], dict[str, Any]]) -> None:
        self._source = source
        self._variables = variables
        self._seen: set[_Shape] = set()
        self._plans: dict[_Shape, _Plan | None] = {}

    def trace(self, messages: list[Message]) -> Trace | None:
        """The trace, or None where it takes Jinja."""
        shape, texts = _take_apart(messages)
        if not shape:
            return None
        try:
            plan = self._plans[shape]
        except KeyError:
            plan = self._meet(shape, messages, len(texts))
        return plan.fill(texts) if plan else None

    def _meet(self, shape: _Shape, messages: list[Message], text_count: int) -> _Plan | None:
        """Planning costs more than rendering, so it waits until a shape comes again."""
        if shape in self._seen:
            self._plans[shape] = None
            with suppress(Revealing, Rejected, SpecError):
                self._plans[shape] = self._plan(messages, text_count)
        elif len(self._seen) == _MAX_SHAPES:
            self._seen.clear()
            self._plans.clear()
        self._seen.add(shape)
        return self._plans.get(shape)

    @cached_property
    def _watched(self) -> tuple[WatchingSandbox, Tracer]:
        sandbox = WatchingSandbox()
        return sandbox, Tracer(self._source, sandbox)

    def _plan(self, messages: list[Message], text_count: int) -> _Plan:
        sandbox, tracer = self._watched
        sandbox.guards.clear()
        pieces = tracer.run(self._variables(_with_placeholders(messages)))
        parsed = [parse(text) for text in pieces.texts]
        parts = [part for text in parsed for part in text]
        gaps = [(gap, part) for gap, part in enumerate(parts) if isinstance(part, int)]
        if len(gaps) > _MAX_COPIES * text_count:
            raise Revealing
        moved = [0, *accumulate(map(len, parsed))]
        replies = [[(moved[start], moved[stop]) for start, stop in reply] for reply in pieces.replies]
        constants = [part if isinstance(part, str) else "" for part in parts]
        guards = [(parse(text), sought) for text, sought in sandbox.guards]
        return _Plan(Pieces(constants, replies, moved[pieces.end]), gaps, guards)


def _take_apart(messages: list[Message]) -> tuple[_Shape, list[str]]:
    """The shape, and the texts without the white space at their ends. No shape where it can have no plan."""
    shape: list[Any] = []
    texts = []
    for message in messages if len(messages) <= _MAX_MESSAGES else ():
        for name, value in message.items():
            shape.append(name)
            if type(value) is not str:
                if type(value) not in (int, float, bool):
                    return (), []
                shape.append((repr(value),))
            elif name in _TEXT_FIELDS and (text := value.strip()):
                texts.append(text)
                if len(value) - len(text) > _MAX_CONSTANT:
                    return (), []
                shape.append(True if text is value else value.partition(text)[::2])
            elif len(value) > _MAX_CONSTANT:
                return (), []
            else:
                shape.append(value)
        shape.append(None)
    return tuple(shape), texts


def _with_placeholders(messages: list[Message]) -> list[Message]:
    numbers = count()

    def hide(name: str, value: Any) -> Any:
        if name in _TEXT_FIELDS and type(value) is str and (text := value.strip()):
            return value.replace(text, placeholder(next(numbers)), 1)
        return value

    return [{name: hide(name, value) for name, value in message.items()} for message in messages]
