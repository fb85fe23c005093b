"""The comparisons as a bar chart."""

import statistics
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.throughput import Comparison


def draw(comparisons: Sequence[Comparison], path: Path) -> None:
    """Each work has a scale of its own, from zero, as they differ a hundredfold."""
    works = [list(group) for _, group in groupby(comparisons, lambda one: one.work.title)]
    heights = [len(peers) + 1 for peers in works]
    figure = Figure(figsize=(8, 0.22 * sum(heights) + 0.3 * len(works) + 0.5), layout="constrained")
    figure.suptitle("Millions of real tokens a second, in the trainer's process", fontsize=11)
    all_axes = figure.subplots(len(works), squeeze=False, height_ratios=heights)[:, 0]
    for axes, peers in zip(all_axes, works, strict=True):
        sides = {one.peer.title: one.theirs for one in reversed(peers)} | {"batchwell": peers[0].ours}
        rates = [statistics.median(rounds) / 1e6 for rounds in sides.values()]
        bars = axes.barh(list(sides), rates, color=["#9aa3ad"] * len(peers) + ["#1f6feb"])
        axes.bar_label(bars, [f"{rate:.3g}" for rate in rates], padding=4)
        axes.set_title(peers[0].work.title, loc="left", fontsize=10, fontweight="bold", pad=2)
        axes.set(xlim=(0, 1.15 * max(rates)), xticks=[], frame_on=False)
        axes.tick_params(length=0)
    figure.savefig(path, dpi=110)
