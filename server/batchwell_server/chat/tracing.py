"""Render a template once, and learn which part of the text each assistant message printed.

Hooks that print nothing go into the template's syntax tree: at the start of each iteration of a loop, after
the loop, and around each `{% generation %}` block. They note how much has been printed so far. A turn is
known by the role of the loop's item, not by its identity, since some templates rebuild their messages.
"""

from contextvars import ContextVar
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

from jinja2 import TemplateSyntaxError, nodes
from jinja2.visitor import NodeTransformer

from batchwell.errors import SpecError
from batchwell_server.chat.messages import Rejected
from batchwell_server.chat.spans import Span
from batchwell_server.core.sandbox import Budget, GenerationTag, Sandbox, budget, through


@dataclass(slots=True)
class Trace:
    text: str
    # For each assistant turn, the ranges that it printed, or that it tagged if the template has tags. A turn
    # has several ranges if another message, such as a tool's result, is printed inside it.
    turns: list[list[Span]]
    # Where the last turn of any role ends. The generation prompt follows.
    end: int


class Tracer:
    """One compiled template."""

    def __init__(self, jinja: str, sandbox: Sandbox) -> None:
        sandbox.filters |= {"enter turn": _enter_turn, "open tag": _open_tag, "close tag": _close_tag}
        try:
            tree = sandbox.parse(jinja)
            self.tagged = any(map(GenerationTag.made, tree.find_all(nodes.CallBlock)))
            # `names` are the variables that the template may read. `words` are the attribute names and string
            # constants in its source.
            self.names = {name.name for name in tree.find_all(nodes.Name) if name.ctx == "load"}
            self.words = {node.attr for node in tree.find_all(nodes.Getattr)}
            self.words |= {node.value for node in tree.find_all(nodes.Const) if isinstance(node.value, str)}
            self._template = sandbox.load(_Hooks().visit(tree, 0))
        except (TemplateSyntaxError, SyntaxError, RecursionError) as error:
            line = f", line {error.lineno}," if isinstance(error, TemplateSyntaxError) else ""
            raise SpecError(f"The chat template{line} is not valid Jinja: {error}. Correct it.") from error

    def run(self, variables: dict[str, Any]) -> Trace:
        results = (message.get("tool_responses") for message in variables["messages"])
        log = _Log({id(result) for given in results if isinstance(given, list) for result in given})
        allowed = Budget.of(variables)
        log_token, budget_token = _log.set(log), budget.set(allowed)
        try:
            length = 0
            for text in self._template.generate(variables):
                log.pieces.append(text)
                allowed.allow(length := length + len(text))
        except (SpecError, MemoryError):
            raise
        except Exception as error:
            said = str(error).rstrip(". \n")[:300]
            raise Rejected("template_error", f'the chat template fails on it with "{said}"') from error
        finally:
            _log.reset(log_token)
            budget.reset(budget_token)
        turns, end = log.turns()
        turns = log.tags_of(turns) if self.tagged else turns
        offsets = [0, *accumulate(map(len, log.pieces))]
        turns = [[(offsets[start], offsets[stop]) for start, stop in turn] for turn in turns]
        return Trace("".join(log.pieces), turns, offsets[end])


@dataclass
class _Log:
    """What a rendering has printed. It counts in pieces of text, not in characters."""

    # The `id()` of each result in an assistant's `tool_responses`. The assistant didn't write these.
    results: set[int]
    pieces: list[str] = field(default_factory=list)
    # For each hook of a loop: the number of pieces printed so far, the loop's depth, and the role of its new
    # item if that is a message.
    entries: list[tuple[int, int, Any]] = field(default_factory=list)
    tags: list[Span] = field(default_factory=list)
    open_tag: int = 0

    def turns(self) -> tuple[list[list[Span]], int]:
        """The pieces of each assistant turn that printed something, and the end of the last turn."""
        turns: list[list[Span]] = []
        open_turns: list[tuple[int, Any]] = []
        end = 0
        stops = [entry[0] for entry in self.entries[1:]]
        for (start, depth, role), stop in zip(self.entries, stops, strict=False):
            while open_turns and open_turns[-1][0] >= depth:
                open_turns.pop()
            if role == "assistant" and not open_turns:
                turns.append([])
            if role is not None:
                open_turns.append((depth, role))
            if not open_turns:
                continue
            end = end if self._blank(start, stop) else stop
            if all(role == "assistant" for _, role in open_turns):
                ranges = turns[-1]
                if ranges and self._blank(ranges[-1][1], start):
                    start = ranges.pop()[0]
                ranges.append((start, stop))
        return [turn for turn in turns if not all(self._blank(*span) for span in turn)], end

    def tags_of(self, turns: list[list[Span]]) -> list[list[Span]]:
        """Group the tags by turn. A tag that follows a turn, as around a final eos, belongs to that turn."""
        tags = [(start, stop) for start, stop in self.tags if any(self.pieces[start:stop])]
        if not turns:
            return [[tag] for tag in tags]
        grouped: list[list[Span]] = [[] for _ in turns]
        turn = 0
        for tag in tags:
            while turn + 1 < len(turns) and turns[turn + 1][0][0] <= tag[0]:
                turn += 1
            grouped[turn].append(tag)
        return grouped

    def _blank(self, start: int, stop: int) -> bool:
        return not any(text and not text.isspace() for text in self.pieces[start:stop])


_log: ContextVar[_Log] = ContextVar("log")


def _enter_turn(item: Any, depth: int, *indexed: Any) -> Any:
    """Note and return the role of a loop's next `item`, which may be an index into the lists `indexed`."""
    log = _log.get()
    candidates = [item]
    if type(item) is int:
        candidates = [items[item] for items in indexed if isinstance(items, list) and 0 <= item < len(items)]
    role = next((found["role"] for found in candidates if isinstance(found, dict) and "role" in found), None)
    log.entries.append((len(log.pieces), depth, "tool" if id(item) in log.results else role))
    return role


def _open_tag(_: None) -> None:
    log = _log.get()
    log.open_tag = len(log.pieces)


def _close_tag(_: None) -> None:
    log = _log.get()
    log.tags.append((log.open_tag, len(log.pieces)))


def _hook(name: str, *args: nodes.Expr) -> nodes.Node:
    return nodes.ExprStmt(through(name, *args), lineno=1)


class _Hooks(NodeTransformer):
    def visit_For(self, node: nodes.For, depth: int) -> Any:
        if node.recursive:
            return node
        self.generic_visit(node, depth + 1)
        if not isinstance(node.target, nodes.Name) or not node.find((nodes.Output, nodes.CallBlock)):  # type: ignore[arg-type]
            return node
        item = nodes.Name(node.target.name, "load")
        lookups = (lookup for lookup in node.find_all(nodes.Getitem) if lookup.arg == item)
        indexed = dict.fromkeys(lookup.node.name for lookup in lookups if isinstance(lookup.node, nodes.Name))
        lists = [nodes.Name(name, "load") for name in indexed]
        node.body.insert(0, _hook("enter turn", item, nodes.Const(depth), *lists))
        return [node, _hook("enter turn", nodes.Const(None), nodes.Const(depth))]

    def visit_CallBlock(self, node: nodes.CallBlock, depth: int) -> Any:
        if not GenerationTag.made(node):
            return node
        return [_hook("open tag", nodes.Const(None)), node, _hook("close tag", nodes.Const(None))]

    def visit_Macro(self, node: nodes.Node, depth: int) -> Any:
        """Add no hooks. The node's output is buffered before it is printed, so they would learn nothing."""
        return node

    visit_AssignBlock = visit_FilterBlock = visit_Macro
