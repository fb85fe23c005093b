"""`pack`: whole examples, by best fit, into rows of `max_length`."""

from bisect import bisect_left, insort
from itertools import count, islice

import numpy as np

from batchwell_server.core.arrays import Ints, round_up
from batchwell_server.core.examples import Examples
from batchwell_server.layouts.layout import Rows

_FULL_ENOUGH = 0.99
# How many of the waiting examples `fullest_subsets` considers for each row.
_CHOICES = 64


def pack(examples: Examples, max_length: int, alignment: int = 1, tight: bool = False) -> Rows:
    """Examples keep their order inside a row, and rows are in the order of their first examples."""
    lengths = round_up(examples.tokens.lengths, alignment)
    rows = best_fit(lengths, max_length)
    if tight and lengths.sum() < _FULL_ENOUGH * max_length * rows.max(initial=0):
        rows = min(rows, fullest_subsets(lengths, max_length), key=np.max)
    _, first_examples = np.unique(rows, return_index=True)
    order = np.argsort(first_examples[rows], kind="stable")
    return Rows(examples.take(order), np.bincount(rows)[np.argsort(first_examples)])


def best_fit(lengths: Ints, capacity: int) -> Ints:
    """Return the row of each length. From the longest down, each goes into the fullest row that has room.

    >>> best_fit(np.array([3, 6, 4, 7]), capacity=10)
    array([0, 1, 1, 0])
    """
    longest_first = np.argsort(-lengths, kind="stable")
    rooms: list[int] = []
    rows_by_room: dict[int, list[int]] = {}
    chosen, opened = [], 0
    for length in lengths[longest_first].tolist():
        place = bisect_left(rooms, length)
        if place == len(rooms):
            row, room, opened = opened, capacity, opened + 1
        else:
            room = rooms[place]
            row = rows_by_room[room].pop()
            if not rows_by_room[room]:
                del rows_by_room[room], rooms[place]
        chosen.append(row)
        room -= length
        if room in rows_by_room:
            rows_by_room[room].append(row)
        elif room:
            rows_by_room[room] = [row]
            insort(rooms, room)
    rows = np.empty_like(lengths)
    rows[longest_first] = chosen
    return rows


def fullest_subsets(lengths: Ints, capacity: int) -> Ints:
    """Return the row of each length, filling one row at a time.

    A row takes the first waiting length, and the subset of the next ones that fills it best. This is slower
    than `best_fit`, but wastes less when all lengths are similar, as when each example has an image.

    >>> lengths = np.array([4, 4, 3, 3, 3, 3])
    >>> fullest_subsets(lengths, capacity=10), best_fit(lengths, capacity=10)
    (array([0, 1, 0, 0, 1, 1]), array([0, 0, 1, 1, 1, 2]))
    """
    rows, coming, row_numbers = np.empty_like(lengths), enumerate(lengths.tolist()), count()
    waiting: list[tuple[int, int]] = []
    while waiting := waiting + list(islice(coming, _CHOICES - len(waiting))):
        # Bit n of `sums[i]` says whether the first length and some of the i after it add up to n.
        sums, fitting = [1 << waiting[0][1]], (2 << capacity) - 1
        for _, length in waiting[1:]:
            if sums[-1] >> capacity:
                break
            sums.append((sums[-1] | sums[-1] << length) & fitting)
        row, total = next(row_numbers), sums[-1].bit_length() - 1
        for at in reversed(range(len(sums))):
            if not at or not sums[at - 1] >> total & 1:
                index, length = waiting.pop(at)
                rows[index], total = row, total - length
    return rows
