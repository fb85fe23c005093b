"""Plan a run: its steps' rows for all ranks, with no token touched."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace

from batchwell.v1.run_pb2 import Step
from batchwell_server.core.arrays import Array, Ints
from batchwell_server.core.spec import Spec
from batchwell_server.steps.deal import FILLER, deal_steps
from batchwell_server.steps.mixture import Quota
from batchwell_server.steps.position import Position, dump_position
from batchwell_server.steps.walk import Slice, Walk
from batchwell_server.windows.window import ROW_TOTALS, Window, count_dropped_step

# A rank's run of full rows has at most this many slots, a message of about 1 MiB, and this many steps.
_RUN_SLOTS = 1 << 19
_RUN_STEPS = 32
# The trainer waits for an epoch's first run, and these cover the time that the second takes.
_FIRST_RUN_STEPS = 4


@dataclass(frozen=True, kw_only=True)
class Plan:
    # All but the fields that are about one rank.
    steps: Sequence[Step]
    # The windows that the rows are in, each with the index of its source.
    windows: Sequence[tuple[int, Window]]
    # One a step: the rows that each rank gets.
    batch_rows: Ints
    # `[ranks, rows of all steps]`: an index into `windows` or FILLER, and a row of that window.
    row_windows: Ints
    rows: Ints
    # What no step reports, as it comes after the last.
    counts: Counter[str]
    # Where the next run starts. None: the epoch is over.
    end: Position | None

    @property
    def nbytes(self) -> int:
        own = 2 * self.rows.nbytes + 1024 * (len(self.steps) + 4)
        return own + sum(window.nbytes for _, window in self.windows)


def steps_a_run(spec: Spec, walks: Sequence[Walk]) -> int:
    """Where rows are short, a run has more steps. Their padding may be as wide as ever, hence a limit."""
    steps = min(max(_RUN_SLOTS // (spec.batch_size * spec.max_length), 1), _RUN_STEPS)
    room = spec.max_length / max(walk.window.mean_cost for walk in walks)
    return steps * (4 if room >= 4 else 2 if room >= 2 else 1)


async def plan_run(start: Position, walks: Sequence[Walk], spec: Spec, world_size: int) -> Plan:
    """The steps from `start` to the end of their run, from walks that stand at its cursors.

    A run ends at a fixed multiple of steps, so that a resumed stream falls back in line with the cached ones.
    It also ends before a step whose window is not built, so that no batch waits for a window after its own.
    """
    step_rows, run_steps = spec.batch_size * world_size, steps_a_run(spec, walks)
    if start.step == 0 and all(len(walk.window) > run_steps * step_rows for walk in walks):
        run_steps = min(run_steps, _FIRST_RUN_STEPS)
    draw = _Draw(spec, step_rows, whole_steps=walks[0].window.layout.arrange is not None)
    slices: list[Slice] = []
    turns: list[int] = []
    steps: list[Step] = []
    dropped: Counter[str] = Counter()
    position, ended = start, False
    while not ended and (not steps or position.step % run_steps):
        step_turns, needs, draws = draw(position.draws)
        if steps and any(map(Walk.would_wait, walks, needs)):
            break
        # A single source gives at once all the steps that its open window has for this run.
        count = 1
        if len(walks) == 1:
            count = max(min(walks[0].left // step_rows, run_steps - position.step % run_steps), 1)
        taken: list[Slice] = []
        for walk, need in zip(walks, needs, strict=True):
            taken += await walk.take(need * count)
        if not taken and position.step == 0:
            raise walks[0].no_examples()
        ended = sum(len(part.rows) for part in taken) < step_rows
        if ended and (not taken or spec.last_step == "drop"):
            for part in taken:
                dropped += count_dropped_step(part.window.totals[part.rows])
            break
        position = Position(position.step + count, tuple(walk.cursor for walk in walks), draws)
        slices += taken
        turns += step_turns
        steps += _describe(position, count, step_rows, opened=_take_counts(walks))

    windows, row_windows, rows, totals = _line_up(slices, turns)
    _add_totals(steps, totals, step_rows)
    dealt, batch_rows = deal_steps(totals["cost"], step_rows, world_size)
    return Plan(
        steps=steps,
        windows=windows,
        batch_rows=batch_rows,
        row_windows=np.where(dealt == FILLER, FILLER, row_windows[dealt]),
        rows=rows[dealt],
        counts=_take_counts(walks) + dropped,
        end=None if ended else position,
    )


class _Draw:
    """The source of each row of a step (none for a single source), the rows from each, and the new draws."""

    def __init__(self, spec: Spec, step_rows: int, whole_steps: bool) -> None:
        self._quota = Quota([source.weight for source in spec.sources])
        self._step_rows = step_rows
        self._rows_a_draw = step_rows if whole_steps else 1

    def __call__(self, draws: tuple[int, ...]) -> tuple[list[int], list[int], tuple[int, ...]]:
        if len(draws) == 1:
            return [], [self._step_rows], draws
        turns, drawn = self._quota.draw(draws, self._step_rows // self._rows_a_draw)
        needs = [(after - before) * self._rows_a_draw for before, after in zip(draws, drawn, strict=True)]
        return turns * self._rows_a_draw, needs, drawn


def _line_up(slices: list[Slice], turns: list[int]) -> tuple[list[tuple[int, Window]], Ints, Ints, Array]:
    """The windows, and for each row of the steps its window, its number there and its totals."""
    if not slices:
        nothing = np.zeros(0, np.int64)
        return [], nothing, nothing, np.zeros(0, ROW_TOTALS)
    numbers: dict[tuple[int, Window], int] = {}
    sizes = [len(part.rows) for part in slices]
    row_windows = np.repeat([numbers.setdefault((s.source, s.window), len(numbers)) for s in slices], sizes)
    rows = np.concatenate([part.rows for part in slices])
    if turns:
        # The n-th row taken from a source goes where it is that source's turn for the n-th time.
        order = np.empty_like(rows)
        order[np.argsort(turns, kind="stable")] = np.argsort(
            np.repeat([part.source for part in slices], sizes), kind="stable"
        )
        row_windows, rows = row_windows[order], rows[order]
    totals = np.empty(len(rows), ROW_TOTALS)
    for (_, window), number in numbers.items():
        totals[row_windows == number] = window.totals[rows[row_windows == number]]
    return list(numbers), row_windows, rows, totals


def _take_counts(walks: Sequence[Walk]) -> Counter[str]:
    """Of the windows that were opened since the last call."""
    counts: Counter[str] = Counter()
    for walk in walks:
        if walk.counts:
            counts += walk.counts
            walk.counts.clear()
    return counts


def _describe(end: Position, count: int, step_rows: int, opened: Counter[str]) -> list[Step]:
    """The `count` steps that lead to `end`. Only the first can have opened a window."""
    epoch, last = min(cursor.epoch for cursor in end.cursors), end.cursors[0]
    earlier = [
        Position(end.step - back, (replace(last, row=last.row - back * step_rows),), end.draws)
        for back in range(count - 1, 0, -1)
    ]
    steps = [Step(epoch=epoch, number=one.step - 1, position=dump_position(one)) for one in (*earlier, end)]
    if opened:
        steps[0].counters.update(opened)
    return steps


def _add_totals(steps: Sequence[Step], totals: Array, step_rows: int) -> None:
    starts = np.arange(0, len(totals), step_rows)
    sums = (np.add.reduceat(totals[name], starts).tolist() for name in ("tokens", "loss_tokens", "records"))
    for step, *counts in zip(steps, *sums, strict=True):
        step.tokens, step.loss_tokens, step.records = counts
