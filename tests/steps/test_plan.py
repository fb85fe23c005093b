"""Which windows happen to be built decides where packets end, and nothing else."""

import random
from collections import Counter
from functools import cache

import numpy as np
import pytest

from batchwell_server.core.shares import Stage
from batchwell_server.core.spec import Source, Spec
from batchwell_server.layouts import LAYOUTS
from batchwell_server.orders.order import Order, WindowId
from batchwell_server.orders.passes import Passes
from batchwell_server.steps.plan import first_step_needs, plan_packet, steps_per_packet
from batchwell_server.steps.position import load_position, start_of
from batchwell_server.steps.walk import Walk
from batchwell_server.windows.index import ROW_TOTALS, WindowFacts, WindowIndex

# The rows of each window of an epoch.
SIZES = [200, 0, 1, 12, 5, 6, 0, 31, 47, 0]
BATCH_SIZE, WORLD_SIZE = 3, 2


class Groups(Order):
    """One window for each of `SIZES`."""

    has = picks = predict = progress = None

    def after(self, at, reached):
        return WindowId(*divmod(at.epoch * len(SIZES) + at.group + 1, len(SIZES)))


@cache
def order_of(epochs):
    return Groups(None, 0, 0) if epochs is None else Passes(Groups(None, 0, 0), epochs)


@cache
def window(layout, order, at):
    """A window's digest is its place among all epochs, from 1."""
    totals = np.ones(SIZES[at.group], ROW_TOTALS)
    totals["cost"] = totals["tokens"] = totals["attention"] = 20 + np.arange(len(totals)) * 7 % 13
    number = at.epoch * len(SIZES) + at.group + 1
    facts = WindowFacts(
        at=at,
        following=order.after(at, ()),
        share_of_rest=1 / (len(SIZES) - at.group),
        key=number,
        digest=number,
        counts={f"noted.window_{number}": 1},
        schema=None,
        payload_bytes=0,
    )
    return WindowIndex(facts, totals, LAYOUTS[layout])


def plans(share_built, weights=(1,), position=None, steps=150, **keywords):
    """Each plan until the epoch ends or there are enough `steps`, and the windows that it waited for."""
    share = "weight" if keywords.get("repeat") or len(weights) == 1 else "epochs"
    sources = tuple(Source(name=str(n), data=(), **{share: weight}) for n, weight in enumerate(weights))
    keywords |= {"max_length": 32, "batch_size": BATCH_SIZE, "order": "streaming"}
    spec, step_rows = Spec(sources=sources, tokenizer="", task="causal", **keywords), BATCH_SIZE * WORLD_SIZE
    position, found, made = position or start_of(0, spec), [], set()
    stop = position.step + steps

    def is_built(source, at):
        return (source, at) in made or random.Random(str(at)).random() < share_built

    while position and position.step < stop:
        orders, waited = [order_of(source.epochs) for source in sources], []
        walks = [Walk(n, order, position.cursors[n], spec, step_rows) for n, order in enumerate(orders)]
        while any(map(Walk.missing, walks, needs := first_step_needs(position, walks, spec, WORLD_SIZE))):
            for walk, need in zip(walks, needs, strict=True):
                while at := walk.missing(need):
                    if not is_built(walk.source, at):
                        waited += [at] * (walk.source == 0)
                        made.add((walk.source, at))
                    walk.add(window(spec.layout, orders[walk.source], at))
        for walk in walks:
            while (at := walk.missing(32 * step_rows)) and is_built(walk.source, at):
                walk.add(window(spec.layout, orders[walk.source], at))
        found.append((plan := plan_packet(position, walks, spec, WORLD_SIZE, packet_steps=32), waited))
        position = plan.end and load_position(plan.end, len(sources))
    return found


def steps_of(found):
    """Each step's message, and each rank's rows in it as (source, window, row). Filler is None."""
    steps = []
    for plan, _ in found:
        names = [(source, window.facts.digest) for source, window in plan.windows]
        ranks = [
            [None if window < 0 else (*names[window], row) for window, row in zip(windows, rows, strict=True)]
            for windows, rows in zip(plan.row_windows.tolist(), plan.rows.tolist(), strict=True)
        ]
        for index, step in enumerate(plan.steps):
            steps.append((step, [rows[index * BATCH_SIZE :][:BATCH_SIZE] for rows in ranks]))
    return steps[:150]


CASES = [
    {},
    {"last_step": "drop"},
    {"layout": "bucket"},
    {"repeat": True},
    {"repeat": True, "weights": (3, 1)},
    {"repeat": True, "weights": (3, 1), "layout": "bucket"},
    {"repeat": True, "weights": (3, 1), "weight_by": "tokens"},
    {"repeat": True, "weights": (3, 1), "weight_by": "tokens", "layout": "bucket"},
    {"repeat": True, "weights": (3, 0), "stages": (Stage(4000, (1, 2), 3000),), "max_tokens": 20_000},
    {"weights": (1, 1)},
    {"weights": (1, 1), "layout": "bucket", "last_step": "drop"},
]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_steps_are_the_same_whichever_windows_are_built(case):
    none, some, every = (plans(share, **case) for share in (0, 0.5, 1))
    assert len(none) > len(every)
    assert steps_of(none) == steps_of(some) == steps_of(every)
    assert none[-1][0].counts == some[-1][0].counts == every[-1][0].counts


@pytest.mark.parametrize("case", CASES, ids=str)
def test_a_stream_goes_on_from_each_step_around_the_small_windows(case):
    steps = steps_of(plans(1, **case))
    for index, (step, _) in list(enumerate(steps))[28:46]:
        position = load_position(step.position, len(case.get("weights", [1])))
        assert steps_of(plans(0.5, position=position, steps=5, **case))[:5] == steps[index + 1 :][:5]


def test_an_epoch_has_every_row_once_and_counts_each_window_with_the_step_that_opens_it():
    found = plans(1)
    rows = [(0, number, row) for number, size in enumerate(SIZES, 1) for row in range(size)]
    counted = Counter()
    for index, (step, ranks) in enumerate(steps_of(found)):
        expected = rows[index * 6 :][:6]
        assert sorted(filter(None, ranks[0] + ranks[1])) == expected
        counted.update(dict(step.counters))
        opened = len(SIZES) if len(expected) < 6 else expected[-1][1]
        assert counted == {f"noted.window_{number}": 1 for number in range(1, opened + 1)}
    assert expected[-1] == rows[-1] and not found[-1][0].counts


def test_only_the_first_step_of_a_packet_waits_for_a_window():
    found = plans(0.5)
    assert any(len(plan.windows) > 2 for plan, _ in found) and any(waited for _, waited in found[1:])
    for plan, waited in found:
        assert {f"noted.window_{at.group + 1}" for at in waited} <= set(plan.steps[0].counters)


@pytest.mark.parametrize(
    ("order", "batch_size", "steps"),
    [("streaming", 8, [32, 32, 48]), ("legacy", 8, [32, 32, 32]), ("streaming", 1024, [1, 1, 1])],
)
def test_packets_get_longer_unless_the_order_is_legacy_or_one_batch_fills_them(order, batch_size, steps):
    spec = Spec(sources=(), tokenizer="", task="causal", max_length=2048, batch_size=batch_size, order=order)
    assert [steps_per_packet(spec, [], step) for step in (0, 255, 256)] == steps
