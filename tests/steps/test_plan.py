"""Which windows happen to be built decides where runs end, and nothing else."""

import asyncio
import random
from collections import Counter
from dataclasses import dataclass, field

import numpy as np
import pytest

from batchwell_server.core.spec import Source, Spec
from batchwell_server.layouts import LAYOUTS
from batchwell_server.steps.plan import plan_run
from batchwell_server.steps.position import load_position, start_of
from batchwell_server.steps.walk import Walk
from batchwell_server.windows.order import WindowId
from batchwell_server.windows.window import ROW_TOTALS, Window

# The rows of each window of an epoch.
SIZES = [200, 0, 1, 12, 5, 6, 0, 31, 47, 0]
BATCH_SIZE, WORLD_SIZE = 3, 2


@dataclass
class Windows:
    """The order and the supply of one source. A window's digest is its place among all epochs, from 1."""

    layout: str
    share_built: float
    groups = len(SIZES)
    waited_for: list[WindowId] = field(default_factory=list)
    made: dict[WindowId, Window] = field(default_factory=dict)

    def after(self, at, ends_group):
        return WindowId(*divmod(at.epoch * self.groups + at.group + 1, self.groups))

    def find(self, at):
        return (
            self._make(at) if at in self.made or random.Random(str(at)).random() < self.share_built else None
        )

    async def load(self, at):
        if self.find(at) is None:
            self.waited_for.append(at)
        return self._make(at)

    def _make(self, at):
        if at in self.made:
            return self.made[at]
        totals = np.ones(SIZES[at.group], ROW_TOTALS)
        totals["cost"] = totals["tokens"] = 20 + np.arange(len(totals)) * 7 % 13
        number = at.epoch * self.groups + at.group + 1
        self.made[at] = Window(
            layout=LAYOUTS[self.layout],
            key=number,
            ends_group=True,
            digest=number,
            counts=Counter({f"noted.window_{number}": 1}),
            example_lengths=None,
            rows=None,
            totals=totals,
        )
        return self.made[at]


async def plans(share_built, layout="pad", weights=(1,), position=None, steps=150, **keywords):
    """Each plan until the epoch ends or there are enough `steps`, and the windows that it waited for."""
    sources = tuple(Source(name=str(n), data=(), weight=weight) for n, weight in enumerate(weights))
    spec = Spec(sources=sources, tokenizer="", task="", max_length=32, batch_size=BATCH_SIZE, **keywords)
    supplies = [Windows(layout, share_built) for _ in sources]
    position, found = position or start_of(0, len(sources)), []
    stop = position.step + steps
    while position and position.step < stop:
        walks = [
            await Walk.start(n, one, one, cursor, step_rows=BATCH_SIZE * WORLD_SIZE, repeat=spec.repeat)
            for n, (one, cursor) in enumerate(zip(supplies, position.cursors, strict=True))
        ]
        plan = await plan_run(position, walks, spec, WORLD_SIZE)
        found.append((plan, supplies[0].waited_for))
        position, supplies[0].waited_for = plan.end, []
    return found


def steps_of(found):
    """Each step's message, and each rank's rows in it as (source, window, row). Filler is None."""
    steps = []
    for plan, _ in found:
        names = [(source, window.digest) for source, window in plan.windows]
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
]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_steps_are_the_same_whichever_windows_are_built(case):
    none, some, every = (asyncio.run(plans(share, **case)) for share in (0, 0.5, 1))
    assert len(none) > len(every)
    assert steps_of(none) == steps_of(some) == steps_of(every)
    assert none[-1][0].counts == some[-1][0].counts == every[-1][0].counts


@pytest.mark.parametrize("case", CASES, ids=str)
def test_a_stream_goes_on_from_each_step_around_the_small_windows(case):
    steps = steps_of(asyncio.run(plans(1, **case)))
    for index, (step, _) in list(enumerate(steps))[28:46]:
        position = load_position(step.position, len(case.get("weights", [1])))
        assert (
            steps_of(asyncio.run(plans(0.5, position=position, steps=5, **case)))[:5]
            == steps[index + 1 :][:5]
        )


def test_an_epoch_has_every_row_once_and_counts_each_window_with_the_step_that_opens_it():
    found = asyncio.run(plans(1))
    rows = [(0, number, row) for number, size in enumerate(SIZES, 1) for row in range(size)]
    counted = Counter()
    for index, (step, ranks) in enumerate(steps_of(found)):
        expected = rows[index * 6 :][:6]
        assert sorted(filter(None, ranks[0] + ranks[1])) == expected
        counted.update(dict(step.counters))
        opened = len(SIZES) if len(expected) < 6 else expected[-1][1]
        assert counted == {f"noted.window_{number}": 1 for number in range(1, opened + 1)}
    assert expected[-1] == rows[-1] and not found[-1][0].counts


def test_only_the_first_step_of_a_run_waits_for_a_window():
    found = asyncio.run(plans(0.5))
    assert any(len(plan.windows) > 2 for plan, _ in found) and any(waited for _, waited in found[1:])
    for plan, waited in found:
        assert {f"noted.window_{at.group + 1}" for at in waited} <= set(plan.steps[0].counters)
