"""Throughput beside an earlier release, each with its own client and server. `make release-bench`.

Two servers of the same code can differ by a few percent for as long as they run. So each round starts new
ones, and a second copy of the release shows how large a difference means nothing.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path

_ROOT = Path(__file__).parents[1]
# A name in `release_side.WORKS`, and the copies of its corpus.
_WORKS = (("text", 1), ("chats", 1), ("mlm", 1), ("text", 6))
_TURNS = 16

Side = subprocess.Popen[str]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.release", description=__doc__)
    parser.add_argument("commit", help="the release")
    parser.add_argument("--corpora", type=Path, default=_ROOT.parent / "shared" / "data" / "bench")
    parser.add_argument("--rounds", type=int, default=6)
    arguments = parser.parse_args()
    if not all((arguments.corpora / name).is_file() for name in ("text.jsonl", "chats.jsonl")):
        parser.error(
            f"{arguments.corpora} needs a text.jsonl and a chats.jsonl. Name a folder with --corpora"
        )
    with tempfile.TemporaryDirectory(prefix="release-") as released:
        archive = subprocess.check_output(["git", "archive", arguments.commit], cwd=_ROOT)
        subprocess.run(["tar", "-x", "-C", released], input=archive, check=True)
        trees = {"release": Path(released), "control": Path(released), "now": _ROOT}
        print("| work | against the release | the release against itself |\n|---|---|---|")
        for work, copies in _WORKS:
            command = [work, str(copies), str(arguments.corpora.resolve())]
            rounds = [_round(trees, command, number) for number in range(arguments.rounds)]
            for cached in rounds[0]:
                cells = (_spread([one[cached][side] for one in rounds]) for side in ("now", "control"))
                title = f"{work}, {cached}" + f", {copies} copies" * (copies > 1)
                print(f"| {title} | {' | '.join(cells)} |", flush=True)


def _round(trees: dict[str, Path], command: list[str], number: int) -> dict[str, dict[str, float]]:
    """By what is cached, each side's speed over the release's. The sides take turns at being first."""
    names = list(trees)[number % len(trees) :] + list(trees)[: number % len(trees)]
    ratios: dict[str, dict[str, float]] = defaultdict(dict)
    with ExitStack() as stack:
        sides = {name: stack.enter_context(_start(trees[name], command)) for name in names}
        for side in sides.values():
            _ask(side, "ready")
        for cached, count in (("cold", 1), ("warm", _TURNS), ("new epoch", _TURNS)):
            turns = [{name: _ask(side, cached) for name, side in sides.items()} for _ in range(count)]
            for name in names:
                ratios[cached][name] = statistics.median(one[name] / one["release"] for one in turns)
    return ratios


def _start(tree: Path, command: list[str]) -> Side:
    path = os.pathsep.join(str(tree / folder) for folder in ("client", "server", ""))
    return subprocess.Popen(
        [sys.executable, "-P", Path(__file__).with_name("release_side.py"), *command],
        cwd=tree,
        env=os.environ | {"PYTHONPATH": path},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )


def _ask(side: Side, question: str) -> float:
    assert side.stdin and side.stdout
    print(question, file=side.stdin, flush=True)
    return float(side.stdout.readline())


def _spread(ratios: list[float]) -> str:
    return f"{statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"


if __name__ == "__main__":
    main()
