"""A record's values as expressions see them, so that one expression fits the same data in any format."""

import operator
from collections.abc import Callable
from datetime import date, time
from typing import Any

from jinja2 import StrictUndefined, Undefined


class Missing(StrictUndefined):
    """Stands for an absent key or a null. It is false and equals only none. Any other use fails."""

    __slots__ = ()

    def __bool__(self) -> bool:  # type: ignore[override]
        return False

    def __eq__(self, other: object) -> bool:  # type: ignore[override]
        return is_missing(other)

    def __ne__(self, other: object) -> bool:  # type: ignore[override]
        return not is_missing(other)

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(None)

    def __repr__(self) -> str:
        """Fails like `str`. Otherwise a list that holds a missing value would print with no error."""
        return str(self)


def is_missing(value: object) -> bool:
    return value is None or isinstance(value, Undefined)


class Cell(str):
    """A CSV or TSV value. It is text, but acts as a number in an operation with a number or a bool.

    >>> Cell("3.0") == 3, Cell("007") == "7", Cell("10") > 9, Cell("TRUE") == True, Cell("4") / 2
    (True, False, True, True, 2.0)
    """

    __slots__ = ()

    def number(self) -> float | None:
        word = self.strip().lower()
        if word in ("true", "false"):
            return word == "true"
        try:
            return int(word) if word.isdecimal() else float(word)
        except ValueError:
            return None

    def is_numeric_with(self, other: object) -> bool:
        return isinstance(other, int | float)

    def __eq__(self, other: object) -> bool:
        return self.number() == other if isinstance(other, int | float) else str.__eq__(self, other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return str.__hash__(self)


class ConditionCell(Cell):
    """A cell in `where` or `loss_weight`: "false" and "0" are false, and two numeric cells act as numbers.

    >>> bool(ConditionCell("False")), ConditionCell("10") > ConditionCell("9")
    (False, True)
    """

    __slots__ = ()

    def is_numeric_with(self, other: object) -> bool:
        if isinstance(other, Cell):
            return self.number() is not None and other.number() is not None
        return super().is_numeric_with(other)

    def __bool__(self) -> bool:
        return len(self) > 0 and self.number() != 0


def _numeric(function: Callable[[Any, Any], Any], reflected: bool = False) -> Callable[[Cell, Any], Any]:
    def method(cell: Cell, other: Any) -> Any:
        own: Any = str(cell)
        if cell.is_numeric_with(other) and (own := cell.number()) is None:
            raise ValueError(f"{str(cell)[:50]!r} is not a number")
        if isinstance(other, Cell):
            other = str(other) if isinstance(own, str) else other.number()
        return function(other, own) if reflected else function(own, other)

    return method


for _name in ("lt", "le", "gt", "ge"):
    setattr(Cell, f"__{_name}__", _numeric(getattr(operator, _name)))
for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow"):
    setattr(Cell, f"__{_name}__", _numeric(getattr(operator, _name)))
    setattr(Cell, f"__r{_name}__", _numeric(getattr(operator, _name), reflected=True))


def operands(name: str | int, values: list[Any], cell: type[Cell] | None) -> list[Any]:
    """One column's values. A date or a time becomes its ISO text, which is how JSON has it."""
    kinds = set(map(type, values))
    if cell and str in kinds:
        values = [cell(value) if type(value) is str else value for value in values]
    if any(issubclass(kind, date | time) for kind in kinds):
        values = [value.isoformat() if isinstance(value, date | time) else value for value in values]
    if type(None) in kinds:
        missing = Missing(f'the record has no value for "{name}" (the filter default(...) gives it one)')
        values = [missing if value is None else value for value in values]
    return values
