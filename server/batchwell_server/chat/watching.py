"""A sandbox that runs a template on placeholders, so that the result holds for every text.

Every operation that Jinja has is watched:

- Joining, printing, truth, type tests and stripping white space treat a placeholder as they would its text.
- A search for a constant (`in`, `==`, `split`, `replace`, `startswith`, `endswith`) finds nothing in a
  placeholder, and leaves a guard: the result holds only for texts in which it would have found no more.
- `tojson` gives a new placeholder, whose text is computed for each conversation.
- Anything else raises `Revealing`.
"""

import operator
from collections.abc import Callable
from functools import partial, wraps
from typing import Any

from jinja2 import Template, Undefined, nodes
from jinja2.runtime import Context, Macro
from jinja2.visitor import NodeTransformer

from batchwell_server.chat.json_texts import JsonText
from batchwell_server.chat.placeholders import NONCE, HiddenObject, Revealing, constants_of, placeholder
from batchwell_server.core.sandbox import (
    DictMaker,
    GenerationTag,
    PublicNamespace,
    Sandbox,
    charge,
    json_encoder,
    through,
)

_TYPE_TESTS = {"defined", "undefined", "none", "boolean", "true", "false", "integer", "float", "number"}
_TYPE_TESTS |= {"string", "mapping", "iterable", "sequence", "callable"}
_FILTERS_OF_ANYTHING = {"default", "d", "string", "charge", "length or zero"}
_FILTERS_OF_COLLECTIONS = {"first", "last", "length", "count", "list", "reverse", "items", "join", "map"}
_FILTERS_OF_COLLECTIONS |= {"select", "reject", "selectattr", "rejectattr", "count steps", "collection"}
_COMPARISONS = {
    "eq": operator.eq,
    "ne": operator.ne,
    "in": lambda left, right: left in right,
    "notin": lambda left, right: left not in right,
}


class WatchingSandbox(Sandbox):
    # Subtracting from a dict's keys compares texts.
    intercepted_binops = Sandbox.intercepted_binops | {"-"}

    def __init__(self) -> None:
        super().__init__()
        self.start(0)
        self.filters |= {"length or zero": len, "collection": _same, "constant": _same}
        self.filters = {name: self._watch_filter(name, function) for name, function in self.filters.items()}
        self.filters["compare"] = self._compare
        self.filters["tojson"] = partial(self._tojson, self.filters["tojson"])
        self.tests = {
            name: test if name in _TYPE_TESTS else _blind(test) for name, test in self.tests.items()
        }

    def start(self, values: int) -> None:
        """Reset the sandbox before a rendering whose placeholders are numbered below `values`."""
        self._values = values
        # Pairs of a text with placeholders and a constant. Filling in the text must add no match of it.
        self.guards: set[tuple[str, str]] = set()
        # The placeholders of these JSON texts are numbered from `values` on.
        self.json_texts: list[JsonText] = []

    def load(self, tree: nodes.Template) -> Template:
        # Tracing compares the role of a loop's item with "assistant".
        enter_turn = self.filters["enter turn"]
        self.filters["enter turn"] = lambda *args: _refuse_hidden(enter_turn(*args))
        return super().load(_Watches().visit(tree))

    def getattr(self, obj: Any, attribute: str) -> Any:
        if isinstance(obj, HiddenObject) or (_is_hidden_text(obj) and attribute.startswith("format")):
            raise Revealing
        return super().getattr(obj, attribute)

    def getitem(self, obj: Any, argument: Any) -> Any:
        _refuse_hidden(argument, obj if isinstance(obj, HiddenObject) else None)
        if _is_hidden_text(obj) and (not isinstance(argument, str) or argument.startswith("format")):
            raise Revealing
        return super().getitem(obj, argument)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if operator != "+":
            _refuse_hidden(left, right)
        return super().call_binop(context, operator, left, right)

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        owner, name = getattr(function, "__self__", None), getattr(function, "__name__", "")
        named = [value for key, value in kwargs.items() if key not in ("_loop_vars", "_block_vars")]
        if isinstance(function, Macro) or isinstance(owner, GenerationTag):
            pass
        elif function is PublicNamespace or isinstance(function, DictMaker):
            _refuse_hidden(*(arg for arg in args if not isinstance(arg, dict)))
        elif isinstance(owner, dict) and name in ("get", "items", "keys", "values"):
            _refuse_hidden(*args[:1])
        elif _is_hidden_text(owner) and not named:
            self._watch_method(owner, name, args)
        elif not (isinstance(owner, str) and name == "join" and not any(map(_is_hidden_text, args))):
            _refuse_hidden(owner, *args, *named)
        return super().call(context, function, *args, **kwargs)

    def _watch_method(self, text: Any, name: str, args: tuple[Any, ...]) -> None:
        if name in ("strip", "lstrip", "rstrip") and (not args or str(args[0]).isspace()):
            return
        # More arguments would be positions, which depend on the length of a text.
        looks_at_an_end = name in ("startswith", "endswith") and len(args) == 1
        if not (looks_at_an_end or (name in ("split", "rsplit", "replace") and args)):
            raise Revealing
        self._guard(text, args[0])

    def _watch_filter(self, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(function)
        def watched(*args: Any, **kwargs: Any) -> Any:
            value, *others = args[1:] if hasattr(function, "jinja_pass_arg") else args
            if name in ("trim", "replace") and _is_hidden_text(value) and not kwargs:
                self._watch_method(value, "strip" if name == "trim" else name, tuple(others))
            elif name in _FILTERS_OF_COLLECTIONS and not _is_hidden_text(value):
                _refuse_hidden(*others, *kwargs.values())
            elif name not in _FILTERS_OF_ANYTHING:
                _refuse_hidden(value, *others, *kwargs.values())
            return function(*args, **kwargs)

        return watched

    def _tojson(self, usual: Callable[..., Any], value: Any, *args: Any, **kwargs: Any) -> Any:
        if NONCE not in repr(value):
            return usual(value, *args, **kwargs)
        _refuse_hidden(*args, *kwargs.values())
        self.json_texts.append(JsonText(value, json_encoder(*args, **kwargs), self._values))
        return placeholder(self._values + len(self.json_texts) - 1)

    def _compare(self, left: Any, comparison: str, right: Any) -> Any:
        if comparison in ("in", "notin"):
            if _is_hidden_text(right):
                self._guard(right, left)
            else:
                _refuse_hidden(left, None if isinstance(right, dict) else right)
        elif left and right and isinstance(left, str) == isinstance(right, str):
            text, other = (left, right) if _is_hidden_text(left) else (right, left)
            if _is_hidden_text(text):
                self._guard(text, other)
            else:
                _refuse_hidden(left, right)
        return _COMPARISONS[comparison](left, charge(right))

    def _guard(self, text: Any, sought: Any) -> None:
        if type(text) is not str or type(sought) is not str or not sought or NONCE in sought:
            raise Revealing
        if sought in text:
            # A guard compares counts. That is enough where the constant can't overlap itself.
            overlaps = any(sought.startswith(sought[at:]) for at in range(1, len(sought)))
            if overlaps or text.count(sought) != sum(one.count(sought) for one in constants_of(text)):
                raise Revealing
        self.guards.add((text, sought))


class _Watches(NodeTransformer):
    """Route through filters the operations that Jinja compiles to plain Python, so that they are watched."""

    def visit_Compare(self, node: nodes.Compare) -> nodes.Node:
        left, (first, *further) = node.expr, node.ops
        is_length = isinstance(left, nodes.Filter) and left.name == "length"
        if is_length and not further and first.expr == nodes.Const(0):
            left.name = "length or zero"  # type: ignore[attr-defined]
        self.generic_visit(node)
        if not further and first.op in _COMPARISONS:
            return through("compare", node.expr, nodes.Const(first.op), first.expr)
        for operand in (node, *node.ops):
            operand.expr = through("constant", operand.expr)  # type: ignore[attr-defined]
        return node

    def visit_Getitem(self, node: nodes.Getitem) -> nodes.Node:
        self.generic_visit(node)
        if isinstance(node.arg, nodes.Slice):
            node.node = through("collection", node.node)
        return node

    def visit_Pair(self, node: nodes.Pair) -> nodes.Node:
        self.generic_visit(node)
        node.key = through("constant", node.key)
        return node

    def visit_Call(self, node: nodes.Call) -> nodes.Node:
        self.generic_visit(node)
        if node.dyn_args is not None:
            node.dyn_args = through("collection", node.dyn_args)
        return node

    visit_Filter = visit_Test = visit_Call

    def visit_Tuple(self, node: nodes.Tuple) -> nodes.Node:
        # Unpacking a placeholder into its characters fails by itself, unless there are names for all of them.
        if node.ctx != "load" and len(node.items) >= len(NONCE):
            raise Revealing
        return self.generic_visit(node)


def _same(value: Any) -> Any:
    return value


def _blind(test: Any) -> Callable[..., Any]:
    @wraps(test)
    def blind(*args: Any, **kwargs: Any) -> Any:
        _refuse_hidden(*args, *kwargs.values())
        return test(*args, **kwargs)

    return blind


def _is_hidden_text(value: Any) -> bool:
    return isinstance(value, str) and NONCE in value


def _refuse_hidden(*values: Any) -> None:
    """Raise unless these are plain data with no placeholder anywhere in them."""
    for value in values:
        if isinstance(value, dict):
            _refuse_hidden(*value.values())
        elif isinstance(value, list | tuple):
            _refuse_hidden(*value)
        elif _is_hidden_text(value) or not isinstance(value, str | int | float | range | Undefined | None):
            raise Revealing
