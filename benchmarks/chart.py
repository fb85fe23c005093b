"""The comparisons as a bar chart."""

import statistics
from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.throughput import Comparison


def draw(comparisons: Sequence[Comparison], path: Path) -> None:
    """Each work has a scale of its own, from zero, as they differ a hundredfold."""
    figure = Figure(figsize=(8, 0.8 * len(comparisons) + 0.5), layout="constrained")
    figure.suptitle("Millions of real tokens a second, in the trainer's process", fontsize=11)
    for axes, compared in zip(
        figure.subplots(len(comparisons), squeeze=False)[:, 0], comparisons, strict=True
    ):
        rates = [statistics.median(rates) / 1e6 for rates in (compared.theirs, compared.ours)]
        bars = axes.barh([compared.work.peer_title, "batchwell"], rates, color=["#9aa3ad", "#1f6feb"])
        ratio = statistics.median(compared.ratios)
        axes.bar_label(bars, [f"{rates[0]:.3g}", f"{rates[1]:.3g}  ({ratio:.1f}x)"], padding=4)
        axes.set_title(compared.work.title, loc="left", fontsize=10, fontweight="bold", pad=2)
        axes.set(xlim=(0, 1.25 * max(rates)), xticks=[], frame_on=False)
        axes.tick_params(length=0)
    figure.savefig(path, dpi=110)
