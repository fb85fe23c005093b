"""The names of a classifier's labels: finding them in the data, and mapping them to ids."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence

from batchwell._describe.suggestions import hint_for
from batchwell.errors import DataError, SpecError
from batchwell_server.sources.faults import quoted

MAX_LABELS = 100_000
_WHOLE = re.compile(r"(0|-?[1-9][0-9]{0,17})(\.0*)?")


class TooFewLabelsError(DataError):
    """An error for which no single record is at fault.

    The scan adds the location of the first record, or reports why that record can't be read.
    """


def canonical(label: str | int) -> str:
    """Spell whole numbers without ".0", since a column of integers with a gap is often saved as floats.

    >>> [canonical(label) for label in ("3.0", 3, "03", "3.5")]
    ['3', '3', '03', '3.5']
    """
    whole = _WHOLE.fullmatch(str(label))
    return whole[1] if whole else str(label)


def names_in(seen: Iterable[str]) -> list[str]:
    """The label names in the order of their ids.

    Whole numbers are their own ids, even if some never occur. Other names are sorted.

    >>> names_in(["2", "0", "-1"]), names_in(["sad", "glad"])
    (['0', '1', '2'], ['glad', 'sad'])
    """
    names = sorted(set(map(canonical, seen)))
    if not names:
        raise TooFewLabelsError(
            "The data is empty, all filtered out, or has no label that can be read. Run batchwell preview "
            "with the names in the option labels, to see which."
        )
    check_count(len(names))
    if all(map(_WHOLE.fullmatch, names)) and 0 <= (last := max(map(int, names))) < MAX_LABELS:
        return list(map(str, range(last + 1)))
    return names


def check_count(count: int) -> None:
    if count > MAX_LABELS:
        raise DataError(
            f"The data has more than {MAX_LABELS:,} different labels. Check that columns names the right one."
        )


class LabelMap:
    """Maps labels to ids. A label is a name, or an id if none of the names is itself a number."""

    def __init__(self, names: Sequence[str | int]) -> None:
        self.names = tuple(map(canonical, names))
        if twice := [name for name, count in Counter(self.names).items() if count > 1]:
            raise SpecError(f"labels has {quoted(twice)} more than once. Pass each name once.")
        self._ids = {name: index for index, name in enumerate(self.names)}
        if not any(map(_WHOLE.fullmatch, self.names)):
            self._ids |= {str(index): index for index in range(len(self.names))}

    def ids(self, labels: Sequence[str]) -> list[int]:
        """Raises a KeyError with the first unknown label."""
        try:
            return list(map(self._ids.__getitem__, labels))
        except KeyError:
            return [self._ids[canonical(label)] for label in labels]

    def describe_unknown(self, label: str) -> str:
        hint = hint_for("label", label, self.names[:1000]).strip()
        remedy = hint or "to train on it, list all names in the option labels"
        return f"its label {quoted([label])} is none of {quoted(self.names, 10)} ({remedy})"
