"""Jinja expressions and templates over a record's columns, in the sandbox of chat templates.

Starting a Jinja template costs more than tokenizing a short record. So each is compiled into a loop over a
whole block, in which the columns are local variables.
"""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import lru_cache, wraps
from itertools import islice
from typing import Any, NoReturn

import msgspec
from jinja2 import Template, TemplateSyntaxError, meta, nodes
from jinja2.parser import Parser
from jinja2.visitor import NodeTransformer

from batchwell.errors import DataError, SpecError
from batchwell_server.core.sandbox import Budget, Sandbox, budget, charge, through
from batchwell_server.sources.columns import Column, pick
from batchwell_server.sources.computed.operands import Cell, ConditionCell, Missing, is_missing, operands
from batchwell_server.sources.faults import Fault
from batchwell_server.sources.formats.blocks import Record

# The budget for one record. Both grow by 16 for each character of the values that the expression reads.
_STEPS = 200_000
_LENGTH = 4_000_000
_GUARDS = ("default", "d", "defined", "undefined", "none")
_LAZY_FILTERS = (
    "batch",
    "items",
    "map",
    "reject",
    "rejectattr",
    "reverse",
    "select",
    "selectattr",
    "slice",
    "unique",
)
_END_RECORD_FILTER = "end of record"


class _OverBudgetError(Exception):
    pass


class _RecordBudget(Budget):
    def stop(self, excess: str) -> NoReturn:
        raise _OverBudgetError(excess)


class _RecordSandbox(Sandbox):
    def __init__(self) -> None:
        super().__init__()
        # Unlike a chat template, such a template is usually one line, so any line break in it is intended.
        self.trim_blocks = self.lstrip_blocks = False
        self.keep_trailing_newline = True
        self.undefined = Missing
        self.finalize = _printable
        self.tests["none"] = is_missing
        self.filters |= {name: _listed(self.filters[name]) for name in _LAZY_FILTERS}
        self.filters[_END_RECORD_FILTER] = _end_record

    def getattr(self, owner: Any, name: str) -> Any:
        found = owner[name] if type(owner) is dict and name in owner else super().getattr(owner, name)
        return self.undefined(obj=owner, name=name) if found is None else found

    def getitem(self, owner: Any, key: Any) -> Any:
        found = super().getitem(owner, key)
        return self.undefined(obj=owner, name=key) if found is None else found


def _printable(value: Any) -> Any:
    if value is None:
        raise ValueError("it would print None")
    if callable(value) and not is_missing(value):
        raise TypeError("it would print a function")
    return value


def _listed(lazy_filter: Callable[..., Any]) -> Callable[..., Any]:
    """Make a lazy filter return a list. An iterator is true even when empty, and prints as its address."""

    @wraps(lazy_filter)
    def listed(*args: Any, **kwargs: Any) -> Any:
        result = lazy_filter(*args, **kwargs)
        if not isinstance(result, Iterator):
            return result
        return charge(list(islice(result, budget.get().length + 1)))

    return listed


def _end_record(value: Any, results: list[Any], spending: Budget) -> None:
    results.append(value)
    spending.spent = 0


_sandbox = _RecordSandbox()


@dataclass(frozen=True)
class Expression:
    # Its name in error messages: 'where', or 'columns["text"]'.
    keyword: str
    is_template: bool
    # The columns that it reads. A key inside a column has a dotted name.
    columns: tuple[Column, ...]
    # Those of them whose absence it handles, as with `is defined`.
    guarded: frozenset[Column]
    _loop: Template

    def evaluate(
        self, records: list[Record], keys: Collection[Column], all_text: bool, locate: Callable[[int], str]
    ) -> list[Any]:
        """Its value for each record, or a Fault. `locate` names the record at an index."""
        cell = (Cell if self.is_template else ConditionCell) if all_text else None
        columns = [operands(name, pick(records, keys, [name]), cell) for name in self.columns]
        rows = zip(*columns, range(len(records)), strict=True)
        results: list[Any] = []
        while len(results) < len(records):
            try:
                self._run(rows, results, size=0)
            except _OverBudgetError:
                # Measuring every record would be slow, so only a record that exceeds the base budget is
                # measured, and run again with its full budget.
                row = (*(column[len(results)] for column in columns), 0)
                size = len(msgspec.json.encode(row, enc_hook=lambda one: "" if is_missing(one) else str(one)))
                try:
                    self._run(iter([row]), results, size)
                except _OverBudgetError as excess:
                    raise DataError(
                        f"{locate(len(results))}: {self.keyword} {excess} for this record, so it was "
                        "stopped. Simplify it, or use a transform."
                    ) from None
        return results

    def _run(self, rows: Iterator[tuple[Any, ...]], results: list[Any], size: int) -> None:
        """Append a result for each row, and stop after the first row that fails."""
        spending = _RecordBudget(_STEPS + 16 * size, _LENGTH + 16 * size)
        token = budget.set(spending)
        try:
            context = self._loop.new_context({"_rows": rows, "_results": results, "_budget": spending})
            list(self._loop.root_render_func(context))
        except _OverBudgetError:
            raise
        except Exception as error:
            cause = " ".join(str(error).split())[:300] or type(error).__name__
            results.append(Fault(f"{self.keyword} failed: {cause}", "expression"))
        finally:
            budget.reset(token)


@lru_cache(maxsize=1024)
def compile_expression(keyword: str, text: str, is_template: bool = False) -> Expression:
    """A template that is just one `{{ ... }}` gives that value as it is, which may be a list of messages.

    >>> compile_expression("where", "meta.lang == 'en' and column('n (words)') > 3").columns
    ('meta.lang', 'n (words)')
    """
    try:
        tree = _sandbox.parse(text) if is_template else _parse_expression(text)
        finder = _ColumnFinder(tree)
        tree = _sandbox.metered(finder.visit(tree))
        _sandbox.from_string(tree)  # Compile it without the loop first, so that a stray `break` is an error.
        loop = _sandbox.from_string(_looped(tree, list(finder.variables.values()), is_template))
    except (TemplateSyntaxError, SyntaxError, RecursionError) as error:
        line = f", line {error.lineno}" * ("\n" in text) if isinstance(error, TemplateSyntaxError) else ""
        cause = error.msg if isinstance(error, SyntaxError) else getattr(error, "message", "it is too deep")
        example = "# {{ title }}" if is_template else "score >= 3 and language == 'en'"
        raise SpecError(
            f"{keyword} is not valid{line}: {str(cause).rstrip('.')}.\nIt is {text[:200]!r}. "
            f'Write a Jinja {"template" if is_template else "expression"}, such as "{example}".'
        ) from None
    return Expression(keyword, is_template, tuple(finder.variables), frozenset(finder.guarded), loop)


def _parse_expression(text: str) -> nodes.Template:
    if text.lstrip().startswith("{{"):
        raise TemplateSyntaxError("an expression needs no {{ }} around it", 1)
    parser = Parser(_sandbox, text, state="variable")
    expression = parser.parse_expression()
    if not parser.stream.eos:
        parser.fail(f"unexpected {parser.stream.current.value!r}")
    return _tree_of(nodes.Output([expression]))


def _looped(tree: nodes.Template, variables: list[str], is_template: bool) -> nodes.Template:
    """`for variables in _rows: _end_record(the tree's value)`."""
    body: list[nodes.Node] = []
    value: nodes.Expr
    match tree.body:
        case [nodes.Output(nodes=[only])]:
            value = nodes.Filter(only, "plain value", [], [], None, None) if is_template else only
        case _:
            body.append(nodes.AssignBlock(nodes.Name("_text", "store"), None, tree.body))
            value = nodes.Name("_text", "load")
    ending = through(_END_RECORD_FILTER, value, nodes.Name("_results", "load"), nodes.Name("_budget", "load"))
    targets = nodes.Tuple([nodes.Name(name, "store") for name in (*variables, "_index")], "store")
    loop = nodes.For(targets, nodes.Name("_rows", "load"), [*body, nodes.ExprStmt(ending)], [], None, False)
    return _tree_of(loop)


def _tree_of(statement: nodes.Stmt) -> nodes.Template:
    tree = nodes.Template([statement])
    tree.set_lineno(1).set_environment(_sandbox)
    return tree


def _plain_value(value: Any) -> Any:
    """Convert Jinja's own types to plain Python values. What is missing becomes None."""
    budget.get().spend(1)
    if value is None or type(value) in (str, int, float, bool):
        return value
    if is_missing(value):
        return None
    if isinstance(value, dict):
        return {_plain_value(key): _plain_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple | range | Iterator):
        return list(map(_plain_value, islice(value, budget.get().length)))
    if callable(value):
        raise TypeError("it gives a function, and no value")
    return str(value)


_sandbox.filters["plain value"] = _plain_value


class _ColumnFinder(NodeTransformer):
    """Replaces each mention of a column, such as `score`, `meta.lang` or `column("a b")`, by a variable."""

    def __init__(self, tree: nodes.Template) -> None:
        self.variables: dict[Column, str] = {}
        self.guarded: set[Column] = set()
        self._assigned = {name.name for name in tree.find_all(nodes.Name) if name.ctx != "load"}
        # A column may have the name of a function, such as `namespace`.
        self._free = meta.find_undeclared_variables(tree) | (_sandbox.globals.keys() - self._assigned)

    def visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> Any:
        if isinstance(node, nodes.Filter | nodes.Test) and node.name in _GUARDS and node.node:
            self.guarded.update(column for column in [self._column(node.node)] if column is not None)
        if (column := self._column(node)) is not None:
            own_name = isinstance(node, nodes.Name) and node.name in self._assigned
            name = self.variables.setdefault(column, str(column) if own_name else f"_{len(self.variables)}")
            return nodes.Name(name, "load", lineno=node.lineno)
        if not isinstance(node, nodes.Call):
            return self.generic_visit(node)
        # The called name is a function or a method, so it must not be replaced as a column.
        called, node.node = node.node, nodes.Const(None)
        self.generic_visit(node)
        if isinstance(called, nodes.Name) and called.name in self._free - _sandbox.globals.keys():
            remedy = (
                "give it a name in quotes" if called.name == "column" else "use a filter, as in text | length"
            )
            raise TemplateSyntaxError(f"{called.name}(...) can't be called here: {remedy}", node.lineno)
        node.node = self.generic_visit(called)  # type: ignore[assignment]
        return node

    def _column(self, node: nodes.Node) -> Column | None:
        match node:
            case nodes.Name(name=name, ctx="load") if name in self._free:
                return name
            case nodes.Call(node=nodes.Name(name="column"), args=[nodes.Const(value=str() | int() as name)]):
                return name
            case (
                nodes.Getattr(node=owner, attr=key)
                | nodes.Getitem(node=owner, arg=nodes.Const(value=str() as key))
            ):
                outer = self._column(owner)
                if isinstance(outer, str) and outer not in self._assigned and "." not in key:
                    return f"{outer}.{key}"
        return None
