"""Run the benchmarks, and print Markdown tables."""

import argparse
import statistics
import tempfile
from pathlib import Path

from benchmarks import costs, hard_cases, replicas, shuffle
from benchmarks.corpora import Corpora
from benchmarks.cpu_by_process import cpu_by_process
from benchmarks.filters import filters
from benchmarks.hub import hub
from benchmarks.images import images, images_memory
from benchmarks.post_training import post_training
from benchmarks.private_server import private_server
from benchmarks.scale import global_order, scale, scale_shards
from benchmarks.seeking import seeking
from benchmarks.throughput import WORKS, compare

_PUBLIC = Path(__file__).parents[2] / "shared" / "data" / "bench"
_COSTS = (costs.start_up, costs.sizes, costs.ranks, costs.waiting, costs.failover, costs.streams, filters)
_SHARING = (replicas.replicas, replicas.small_redis, shuffle.balance, seeking, hub)
_FIRST_RUNS = (private_server, *hard_cases.CASES)
# These take long, or much scratch space.
_ON_REQUEST = (scale, scale_shards, global_order, replicas.mixture, shuffle.shuffle, images_memory)
_FIGURES = {
    measure.__name__: measure
    for measure in (cpu_by_process, post_training, images, *_FIRST_RUNS, *_COSTS, *_SHARING, *_ON_REQUEST)
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    names = [*(work.name for work in WORKS), *_FIGURES]
    parser.add_argument(
        "only", nargs="*", help=f"Some of: {', '.join(names)}. Default: all but the last six."
    )
    parser.add_argument("--text", type=Path, default=_PUBLIC / "text.jsonl", help='JSONL with "text".')
    parser.add_argument("--chats", type=Path, default=_PUBLIC / "chats.jsonl", help='JSONL with "messages".')
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--chart", type=Path, help="Draw the comparisons into this image.")
    arguments = parser.parse_args()
    chosen = arguments.only or names[: -len(_ON_REQUEST)]
    if unknown := set(chosen) - set(names):
        parser.error(f"there is no benchmark {min(unknown)}. Choose from: {', '.join(names)}")
    present = [corpus for corpus in ("text", "chats") if getattr(arguments, corpus).is_file()]
    if not present:
        parser.error(f"{arguments.text} is not there. Pass your own files with --text and --chats")

    with tempfile.TemporaryDirectory(prefix="bench-") as scratch:
        corpora = Corpora(arguments.text.resolve(), arguments.chats.resolve(), Path(scratch))
        comparisons = []
        print("| work | peer | batchwell | the peer | ratio |\n|---|---|---|---|---|")
        for work in WORKS:
            if work.name not in chosen or work.corpus not in present:
                continue
            for compared in compare(work, corpora, arguments.rounds):
                comparisons.append(compared)
                peer = f"{compared.peer.title}, {compared.peer_workers} workers"
                ours, theirs = (_spread(rates, unit=1e6) for rates in (compared.ours, compared.theirs))
                _print_row(work.title, peer, ours, theirs, _spread(compared.ratios))
        if arguments.chart and comparisons:
            from benchmarks.chart import draw

            draw(comparisons, arguments.chart)
        if len(present) < 2:
            print("\nThe other figures need both --text and --chats.")
            return
        print("\n| what | figure |\n|---|---|")
        for name, measure in _FIGURES.items():
            for row in measure(corpora, arguments.rounds) if name in chosen else ():
                _print_row(*row)


def _spread(values: list[float], unit: float = 1) -> str:
    """The median, and the lowest and the highest round."""
    middle, low, high = (pick(values) / unit for pick in (statistics.median, min, max))
    return f"{middle:.3g} ({low:.3g} to {high:.3g})"


def _print_row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
