"""Plan a packet: which rows each rank gets in its steps. This is a pure function of the windows' indexes."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from batchwell.v1.run_pb2 import Run, Step
from batchwell_server.core.arrays import Array, Ints
from batchwell_server.core.spec import Spec
from batchwell_server.steps.accounts import write_accounts
from batchwell_server.steps.deal import FILLER, deal_steps
from batchwell_server.steps.images import needs_further_row
from batchwell_server.steps.position import Position, dump_position
from batchwell_server.steps.repeats import count_repeated, repeated_rows
from batchwell_server.steps.stepper import Stepper
from batchwell_server.steps.walk import Slice, Walk
from batchwell_server.windows.index import ROW_TOTALS, WindowIndex, count_dropped_step

# A rank's packet of full rows starts with this many slots, a message of about 1 MiB, or this many steps.
_PACKET_SLOTS = 1 << 19
_PACKET_STEPS = 32
# This many packets into an epoch, they get half as long again, which saves the server time. A short epoch
# gains more from getting each packet early, and a still longer packet is slower for the client to receive.
_PACKETS_BEFORE_GROWING = 8
# An epoch's first packet is short, since the trainer waits for it. Its steps last until the second is ready.
_FIRST_PACKET_STEPS = 4


@dataclass(frozen=True, kw_only=True)
class Plan:
    # Without the fields that differ by rank.
    steps: Sequence[Step]
    # The windows that the rows are in, each with the index of its source.
    windows: Sequence[tuple[int, WindowIndex]]
    # One for each step: the rows that each rank gets.
    batch_rows: Ints
    # `[ranks, rows of all steps]`: an index into `windows` or FILLER, and a row of that window.
    row_windows: Ints
    rows: Ints
    # The counters that come after the last step, so that no step reports them.
    counts: Counter[str]
    # The position at which the next packet starts. Empty: the epoch is over.
    end: bytes

    @property
    def nbytes(self) -> int:
        own = 2 * self.rows.nbytes + (1024 + len(self.end)) * (len(self.steps) + 4)
        return own + sum(window.nbytes for _, window in self.windows)

    def rows_of(self, rank: int) -> dict[int, Ints]:
        """The rank's rows in each window, by rising index into `windows`. Other windows are left out."""
        if len(self.windows) == 1 and len(self.rows[rank]) and FILLER not in self.row_windows[rank]:
            return {0: self.rows[rank]}
        by_window = np.argsort(self.row_windows[rank], kind="stable")
        numbers, starts = np.unique(self.row_windows[rank][by_window], return_index=True)
        found = dict(zip(numbers.tolist(), np.split(self.rows[rank][by_window], starts)[1:], strict=True))
        found.pop(FILLER, None)
        return found


def steps_per_packet(spec: Spec, walks: Sequence[Walk], step: int) -> int:
    """A packet of short rows has more steps, but at most four times as many, as padding may still be wide."""
    if spec.processor:  # One batch's pixels are many megabytes.
        return 1
    slots = spec.batch_size * spec.max_length
    steps = min(max(_PACKET_SLOTS // slots, 1), _PACKET_STEPS)
    costs = [window.mean_cost for walk in walks for window in walk.windows if len(window)]
    room = spec.max_length / max(costs, default=spec.max_length)
    steps *= 4 if room >= 4 else 2 if room >= 2 else 1
    # A user's own client for the first release gets the legacy order, and may have gRPC's limit of 4 MiB.
    grows = not spec.is_legacy and slots <= _PACKET_SLOTS and step >= _PACKETS_BEFORE_GROWING * steps
    return steps * 3 // 2 if grows else steps


def first_step_needs(start: Position, walks: Sequence[Walk], spec: Spec, world_size: int) -> list[int]:
    """The rows that the step at `start` needs of each source. The needs may grow as windows are added."""
    return Stepper(start, walks, spec, spec.batch_size * world_size).first_needs()


def plan_packet(
    start: Position, walks: Sequence[Walk], spec: Spec, world_size: int, packet_steps: int
) -> Plan:
    """Plan the steps from `start` to the end of their packet. The walks must be at the cursors of `start`.

    The walks must have the windows for the first step. The packet ends before a step for which a window is
    missing, so that no batch waits for a later window. At the latest it ends at a multiple of `packet_steps`,
    so that a resumed stream gets back to the borders of the cached packets.
    """
    step_rows = spec.batch_size * world_size
    in_use = [walk for walk in walks if walk.windows]
    if start.step == 0 and all(max(map(len, walk.windows)) > packet_steps * step_rows for walk in in_use):
        packet_steps = min(packet_steps, _FIRST_PACKET_STEPS)
    stepper = Stepper(start, walks, spec, step_rows)
    slices: list[Slice] = []
    turns: list[int] = []
    steps: list[Step] = []
    # Steps in one message share its memory, which is quicker to fill and to free.
    new_step = Run().steps.add
    while not stepper.ended and (not steps or stepper.position.step % packet_steps):
        taken = stepper.next_steps(packet_steps - stepper.position.step % packet_steps)
        if taken is None or not taken.positions:
            break
        slices += taken.slices
        turns += taken.turns
        described = [_describe(new_step(), position, spec) for position in taken.positions]
        # Only the first of these can have opened a window.
        described[0].counters.update(_take_counts(walks))
        for walk in reversed(walks):
            if walk.firsts:
                described[0].firsts.update(walk.name_firsts(spec.sources[walk.source].name))
                walk.firsts = {}
        steps += described
    assert steps or stepper.ended
    dropped = (count_dropped_step(part.window.totals[part.rows]) for part in stepper.dropped)

    windows, row_windows, rows, totals = _rows_in_step_order(slices, turns)
    _add_totals(steps, totals, step_rows)
    _add_weight_sums(steps, totals, step_rows, spec)
    dealt, batch_rows = deal_steps(totals, spec, world_size)
    if spec.processor and steps:
        steps[0].image_tokens = int(totals["image_tokens"].sum())
        if needs_further_row(totals, dealt):
            dealt, batch_rows = np.pad(dealt, ((0, 0), (0, 1)), constant_values=FILLER), batch_rows + 1
    repeated = repeated_rows([window for _, window in windows], row_windows, rows, step_rows)
    if repeated is not None:
        count_repeated(steps, totals, repeated, step_rows)
        dealt = np.where(repeated[dealt], FILLER, dealt)
    return Plan(
        steps=steps,
        windows=windows,
        batch_rows=batch_rows,
        row_windows=np.where(dealt == FILLER, FILLER, row_windows[dealt]),
        rows=rows[dealt],
        counts=sum(dropped, _take_counts(walks)),
        end=b"" if stepper.ended else steps[-1].position,
    )


def _rows_in_step_order(
    slices: list[Slice], turns: list[int]
) -> tuple[list[tuple[int, WindowIndex]], Ints, Ints, Array]:
    """The windows, and for each row of the steps its window, its number there and its totals."""
    if not slices:
        nothing = np.zeros(0, np.int64)
        return [], nothing, nothing, np.zeros(0, ROW_TOTALS)
    numbers: dict[tuple[int, WindowIndex], int] = {}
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
    if len(numbers) == 1:
        return list(numbers), row_windows, rows, slices[0].window.totals.take(rows)
    totals = np.empty(len(rows), ROW_TOTALS)
    places = np.split(np.argsort(row_windows, kind="stable"), np.bincount(row_windows).cumsum()[:-1])
    for (_, window), own in zip(numbers, places, strict=True):
        totals[own] = window.totals.take(rows[own])
    return list(numbers), row_windows, rows, totals


def _take_counts(walks: Sequence[Walk]) -> Counter[str]:
    """Take and clear the counters of the windows that were opened since the last call."""
    counts: Counter[str] = Counter()
    for walk in walks:
        if walk.counts:
            counts += walk.counts
            walk.counts.clear()
    return counts


def _describe(step: Step, end: Position, spec: Spec) -> Step:
    """Fill in the step that leads to `end`."""
    step.epoch, step.number, step.position = (
        end.epoch(spec.has_epochs),
        end.step - 1,
        dump_position(end, spec),
    )
    write_accounts(step.accounts, end, spec)
    return step


def _add_totals(steps: Sequence[Step], totals: Array, step_rows: int) -> None:
    starts = np.arange(0, len(totals), step_rows)
    sums = (np.add.reduceat(totals[name], starts).tolist() for name in ("tokens", "loss_tokens", "records"))
    for step, *counts in zip(steps, *sums, strict=True):
        step.tokens, step.loss_tokens, step.records = counts


def _add_weight_sums(steps: Sequence[Step], totals: Array, step_rows: int, spec: Spec) -> None:
    """Set `loss_weight_sum` on the steps with loss weights, or on all steps if the spec has `loss_weight`."""
    always = any(source.loss_weight for source in spec.sources)
    if not (always or totals["weighted"].any()):
        return
    weights = np.where(totals["weighted"], totals["loss_weight"], totals["loss_tokens"])
    for step, start in zip(steps, range(0, len(totals), step_rows), strict=True):
        if always or totals["weighted"][start : start + step_rows].any():
            step.loss_weight_sum = math.fsum(weights[start : start + step_rows].tolist())
