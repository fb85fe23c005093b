"""Look for each message of a very long conversation in its text, without starting from the top each time."""

_LONG_TEXT = 1 << 16
# A message's fields may be printed in another order, so a search starts this far before the last match.
_NEARBY = 1 << 12


class _LongText(str):
    """`in` gives the same answer as for any string, but starts searching near its previous match."""

    _found_at = 0

    def __contains__(self, sought: str) -> bool:  # type: ignore[override]
        at = self.find(sought, max(self._found_at - _NEARBY, 0))
        if at < 0:
            at = self.find(sought, 0, self._found_at + len(sought))
        if at >= 0 and not self._found_at - _NEARBY <= at < self._found_at:
            self._found_at = at
        return at >= 0


def searchable(text: str) -> str:
    return _LongText(text) if len(text) > _LONG_TEXT else text
