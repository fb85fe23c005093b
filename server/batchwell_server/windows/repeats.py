"""Keeps rows that share a text in different steps, for losses that use a batch's other rows as negatives.

`texts` has the shape `[rows, texts per row]`. It holds a hash of each text, or 0 where a row has fewer texts.
"""

from itertools import islice

import numpy as np

from batchwell_server.core.arrays import Array, Bools, Ints

# The limit on the steps that a row tries, and on the rows that it tries to swap with if it fits nowhere.
_TRIES = 256


def arrange_apart(texts: Array, lead: int, step_rows: int) -> Ints:
    """Return an order of the rows in which, as far as possible, no step has the same text twice.

    The first `lead` rows finish the open step, and each later step has `step_rows`. A row that shares a text
    stays in its step, or moves to the next one that doesn't have that text. The other rows fill the remaining
    places in order.

    >>> arrange_apart(np.array([[7, 1], [7, 2], [3, 4], [5, 6]]), lead=0, step_rows=2)
    array([0, 2, 1, 3])
    """
    own_steps = (np.arange(len(texts)) + -lead % step_rows) // step_rows
    if not find_repeats(texts, own_steps).any():
        return np.arange(len(texts))
    shared = _shared_texts(texts)
    bound = np.flatnonzero(shared.any(axis=1))
    placing = _Placing(np.bincount(own_steps).tolist(), [set(row) - {0} for row in shared[bound].tolist()])
    steps = np.full(len(texts), -1)
    steps[bound] = placing.place(own_steps[bound].tolist())
    steps[steps < 0] = np.repeat(np.arange(len(placing.room)), placing.room)
    return np.argsort(steps, kind="stable")


def find_repeats(texts: Array, steps: Ints) -> Bools:
    """Mark the rows that have the same text as an earlier row of their step.

    >>> find_repeats(np.array([[7, 7], [1, 7], [7, 0], [2, 0]]), np.array([0, 0, 1, 1]))
    array([False,  True, False, False])
    """
    rows, columns = np.nonzero(texts)
    hashes = texts[rows, columns]
    order = np.lexsort((hashes, steps[rows]))
    rows, hashes = rows[order], hashes[order]
    again = (hashes[1:] == hashes[:-1]) & (steps[rows[1:]] == steps[rows[:-1]]) & (rows[1:] != rows[:-1])
    repeats = np.zeros(len(texts), bool)
    repeats[rows[1:][again]] = True
    return repeats


def _shared_texts(texts: Array) -> Array:
    """Return `texts` with 0 in place of each text that occurs only once."""
    _, numbers, counts = np.unique(texts, return_inverse=True, return_counts=True)
    return np.where(counts[numbers].reshape(texts.shape) > 1, texts, 0)


class _Placing:
    """Assigns each row to a step. `_TRIES` bounds the work per row, however few distinct texts there are."""

    def __init__(self, room: list[int], rows: list[set[int]]) -> None:
        self.room = room
        self._rows = rows
        self._steps = [-1] * len(rows)
        self._held: list[set[int]] = [set() for _ in room]
        self._members: list[list[int]] = [[] for _ in room]

    def place(self, own_steps: list[int]) -> list[int]:
        """Return the step of each row, or -1 for a row that fits nowhere."""
        count = len(self.room)
        # For each text: the step after the one that it was last put in. The next search starts there.
        onward: dict[int, int] = {}
        left_over = []
        for row, (texts, own) in enumerate(zip(self._rows, own_steps, strict=True)):
            start = max([own, *(onward.get(text, 0) for text in texts)])
            # After the last step, the search wraps around to the first, but only once.
            for turn in range(start, min(start + _TRIES, 2 * count)):
                if self.room[turn % count] and texts.isdisjoint(self._held[turn % count]):
                    self._put(row, turn % count)
                    onward.update(dict.fromkeys(texts, turn + 1))
                    break
            else:
                left_over.append(row)
        open_steps = [step for step in range(count) if self.room[step]]
        for row in left_over:
            while not self.room[open_steps[-1]]:
                open_steps.pop()
            self._exchange(row, open_steps[-1])
        return self._steps

    def _exchange(self, row: int, open_step: int) -> None:
        """Put the row into a step that has room, or else in place of a row that can move to `open_step`."""
        texts, count = self._rows[row], len(self.room)
        steps = ((row + turn) % count for turn in range(min(count, _TRIES)))
        free = [step for step in steps if texts.isdisjoint(self._held[step])]
        if roomy := [step for step in free if self.room[step]]:
            self._put(row, roomy[0])
            return
        for other in islice((other for step in free for other in self._members[step]), _TRIES):
            if self._rows[other].isdisjoint(self._held[open_step]):
                step = self._steps[other]
                self._members[step].remove(other)
                self._held[step] -= self._rows[other]
                self.room[step] += 1
                self._put(row, step)
                self._put(other, open_step)
                return

    def _put(self, row: int, step: int) -> None:
        self._steps[row] = step
        self._held[step] |= self._rows[row]
        self._members[step].append(row)
        self.room[step] -= 1
