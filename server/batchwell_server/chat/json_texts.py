"""Compute, for each conversation, what `tojson` prints for a value that contains placeholders."""

from collections.abc import Callable, Sequence
from json import JSONEncoder
from operator import itemgetter
from typing import Any

from batchwell_server.chat.placeholders import NONCE, HiddenObject, Revealing, Stencil

# A larger indent or separator gets no plan, so that the sandbox's budget limits the output.
_MAX_PADDING = 8


class JsonText:
    def __init__(self, value: Any, encoder: JSONEncoder, values: int) -> None:
        """`value` may only hold placeholders numbered below `values`, so JSON is never nested in JSON."""
        padding = (encoder.indent or 0, encoder.item_separator, encoder.key_separator)
        if any((one if isinstance(one, int) else len(one)) > _MAX_PADDING for one in padding):
            raise Revealing
        self._encoder, self._values = encoder, values
        # How many values it prints.
        self.copies = 0
        self._restore = self._restorer(value)

    def fill(self, values: Sequence[Any]) -> str:
        return self._encoder.encode(self._restore(values))

    def _restorer(self, value: Any) -> Callable[[Sequence[Any]], Any]:
        """Return a function that rebuilds `value` with a conversation's values in place of placeholders."""
        if isinstance(value, HiddenObject):
            self.copies += 1
            return itemgetter(value.number)
        if type(value) is str and NONCE in value:
            stencil = Stencil(value)
            if max(stencil.numbers) >= self._values:
                raise Revealing
            self.copies += len(stencil.numbers)
            return stencil.text
        if type(value) is list:
            items = list(map(self._restorer, value))
            return lambda values: [restore(values) for restore in items]
        if type(value) is dict and NONCE not in repr(list(value)):
            fields = [(key, self._restorer(item)) for key, item in value.items()]
            return lambda values: {key: restore(values) for key, restore in fields}
        if value is None or type(value) in (str, int, float, bool):
            return lambda _: value
        raise Revealing
