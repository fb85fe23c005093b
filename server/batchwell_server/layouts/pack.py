"""`pack`: whole examples, by best fit, into rows of `max_length`."""

from bisect import bisect_left, insort

import numpy as np

from batchwell_server.core.arrays import Ints, round_up
from batchwell_server.core.examples import Examples
from batchwell_server.layouts.layout import Rows


def pack(examples: Examples, max_length: int, alignment: int = 1) -> Rows:
    """Examples keep their order inside a row, and rows are in the order of their first examples."""
    rows = best_fit(round_up(examples.tokens.lengths, alignment), max_length)
    _, first_examples = np.unique(rows, return_index=True)
    order = np.argsort(first_examples[rows], kind="stable")
    return Rows(examples.take(order), np.bincount(rows)[np.argsort(first_examples)])


def best_fit(lengths: Ints, capacity: int) -> Ints:
    """The row of each length: longest first, each goes into the fullest row that has room for it.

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
