"""Jinja as `transformers` sets it up for chat templates, with a fixed date, no randomness and a budget.

The budget counts steps and characters, never seconds, so a template succeeds or fails the same way on a busy
machine.
"""

import json
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import datetime
from functools import wraps
from typing import Any, ClassVar, NoReturn

from jinja2 import Template, TemplateError, nodes
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context, LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

from batchwell.errors import SpecError

# What `strftime_now` reads. Another date would change the tokens of runs that are under way.
TODAY = datetime(2025, 1, 1)

# How long a text may get, however short the conversation.
LEAST_LENGTH = 4_000_000

_MAX_INTEGER_BITS = 1 << 12
# Building, searching or comparing a string or a list costs one step per this many characters or items.
_ITEMS_PER_STEP = 1 << 10
# The filters and methods whose cost doesn't depend on the length of their value.
_CONSTANT_COST = frozenset(("length", "first", "last", "default", "d", "startswith", "endswith"))
_DICT_ATTRIBUTES = frozenset(dir(dict))


@dataclass(slots=True)
class Budget:
    """What one rendering may spend. A step is a call, or an iteration of a loop."""

    steps: int
    length: int
    spent: int = 0

    @classmethod
    def of(cls, variables: dict[str, Any]) -> "Budget":
        # Real templates may compare every pair of messages, and escape or indent their text.
        size, messages = len(repr(variables)), len(variables["messages"])
        return cls(steps=200_000 + 16 * size + 16 * messages**2, length=LEAST_LENGTH + 16 * size)

    def spend(self, steps: int) -> None:
        self.spent += steps
        if self.spent > self.steps:
            self.stop(f"takes more than {self.steps:,} steps")

    def allow(self, length: int) -> None:
        if length > self.length:
            self.stop(f"builds a text or list longer than {self.length:,}")

    def stop(self, excess: str) -> NoReturn:
        raise SpecError(
            f"The chat template {excess} for one conversation, so it was stopped. "
            "Look for a loop or a macro in it that never ends."
        )


budget: ContextVar[Budget] = ContextVar("budget")


class GenerationTag(Extension):
    """`{% generation %}`, as a call block: as in `transformers`, what is set inside it stays there."""

    tags: ClassVar = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.CallBlock(self.call_method("_print"), [], [], body).set_lineno(line)

    def _print(self, caller: Callable[[], str]) -> str:
        return caller()

    @staticmethod
    def made(node: nodes.CallBlock) -> bool:
        return isinstance(node.call.node, nodes.ExtensionAttribute)


class Sandbox(ImmutableSandboxedEnvironment):
    """Its templates run only while `budget` is set."""

    intercepted_binops = frozenset(("+", "*", "**", "%"))

    def __init__(self) -> None:
        super().__init__(
            trim_blocks=True, lstrip_blocks=True, extensions=[GenerationTag, loopcontrols], optimized=False
        )
        del self.filters["random"], self.globals["lipsum"]
        self.filters["tojson"] = _tojson
        self.filters = {name: _charged(name, function) for name, function in self.filters.items()}
        self.filters["count"] = self.filters["length"]
        self.tests["in"] = lambda value, sequence: value in charge(sequence)
        self.filters |= {"count steps": _count_steps, "charge": charge}
        self.globals |= {
            "raise_exception": _raise_exception,
            "strftime_now": lambda format: TODAY.strftime(format),
            "dict": DictMaker(),
            "namespace": PublicNamespace,
        }

    def load(self, tree: nodes.Template) -> Template:
        template = self.from_string(self.metered(tree))
        template.globals = dict(template.globals)  # A chain of maps is slow to copy for each rendering.
        return template

    def metered(self, tree: nodes.Template) -> nodes.Template:
        """The tree, changed to charge the budget for its loops and joins."""
        changed: nodes.Template = _InsertCharges().visit(tree).set_environment(self)
        return changed

    def concat(self, pieces: Iterable[str]) -> Any:
        """Join the output of a macro or a block."""
        pieces = list(pieces)
        budget.get().allow(sum(map(len, pieces)))
        return charge("".join(pieces))

    def getattr(self, obj: Any, attribute: str) -> Any:
        # As Jinja's own, without raising and catching an AttributeError for every field of a message.
        if type(obj) is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        return super().getattr(obj, attribute)

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        # Jinja's checks are slow, and for these types they come down to the name.
        if type(obj) in (str, LoopContext, PublicNamespace):
            return not attr.startswith("_")
        return super().is_safe_attribute(obj, attr, value)

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        budget.get().spend(1)
        if getattr(function, "__name__", "") not in _CONSTANT_COST:
            charge(getattr(function, "__self__", None))
        return charge(super().call(context, function, *args, **kwargs))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if isinstance(left, int) and isinstance(right, int):
            bits = left.bit_length() * right if operator == "**" else left.bit_length() + right.bit_length()
            if bits > _MAX_INTEGER_BITS:
                budget.get().stop(f"computes a number of more than {_MAX_INTEGER_BITS:,} bits")
        elif operator == "*":
            count, items = (left, right) if isinstance(left, int) else (right, left)
            if isinstance(count, int) and isinstance(items, str | list | tuple):
                budget.get().allow(count * len(items))
        return charge(super().call_binop(context, operator, left, right))


class DictMaker:
    """Stands in for `dict`, without the type's attributes, through which a template could escape."""

    def __call__(self, *args: Any, **kwargs: Any) -> dict[Any, Any]:
        return dict(*args, **kwargs)

    def fromkeys(self, *args: Any) -> dict[Any, Any]:
        return dict.fromkeys(*args)


class PublicNamespace(Namespace):
    """A namespace that refuses names starting with `_`, which could make it pose as another object."""

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        Namespace.__init__(self)
        for name, value in dict(*args, **kwargs).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            raise SecurityError(f"a namespace can't hold {name!r}, which starts with an underscore")
        Namespace.__setitem__(self, name, value)


def through(name: str, value: nodes.Expr, *args: nodes.Expr) -> nodes.Filter:
    """The node for `value | name(*args)`."""
    return nodes.Filter(value, name, list(args), [], None, None, lineno=value.lineno or 1)


class _InsertCharges(NodeTransformer):
    """Insert charges to the budget for the operations that Jinja's sandbox has no hook for."""

    def visit_For(self, node: nodes.For) -> nodes.Node:
        node.iter = through("count steps", node.iter)  # type: ignore[arg-type]
        return self.generic_visit(node)

    def visit_Concat(self, node: nodes.Concat) -> nodes.Node:
        self.generic_visit(node)
        return through("charge", node)

    def visit_Compare(self, node: nodes.Compare) -> nodes.Node:
        self.generic_visit(node)
        for left, operand in zip([node, *node.ops], node.ops, strict=False):
            # A comparison with a short constant is cheap. A search for one is not, so for `in` only the
            # container's side counts.
            sides = [operand] if operand.op in ("in", "notin") else [left, operand]
            if not any(_is_short_constant(side.expr) for side in sides):  # type: ignore[attr-defined]
                operand.expr = through("charge", operand.expr)
        return node

    def visit_Getitem(self, node: nodes.Getitem) -> nodes.Node:
        self.generic_visit(node)
        return through("charge", node) if isinstance(node.arg, nodes.Slice) else node


def _is_short_constant(node: nodes.Expr) -> bool:
    return isinstance(node, nodes.Const) and len(str(node.value)) < _ITEMS_PER_STEP


def _count_steps(items: Iterable[Any]) -> Iterator[Any]:
    spend = budget.get().spend
    for item in items:
        spend(1)
        yield item


def charge(value: Any) -> Any:
    if isinstance(value, (str, list, tuple, range)) and len(value) >= _ITEMS_PER_STEP:
        budget.get().allow(len(value))
        budget.get().spend(len(value) // _ITEMS_PER_STEP)
    return value


def _charged(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    # A filter may get the environment or the context first.
    value_index = None if name in _CONSTANT_COST else int(hasattr(function, "jinja_pass_arg"))

    @wraps(function)
    def charged(*args: Any, **kwargs: Any) -> Any:
        # This raises when no budget is set, which stops Jinja from running filters at compile time.
        budget.get().spend(1)
        if value_index is not None:
            charge(args[value_index])
        return charge(function(*args, **kwargs))

    return charged


def json_encoder(
    ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> json.JSONEncoder:
    """From the arguments of the filter `tojson`."""
    return json.JSONEncoder(
        ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _tojson(value: Any, *args: Any, **kwargs: Any) -> str:
    return json_encoder(*args, **kwargs).encode(value)


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)
