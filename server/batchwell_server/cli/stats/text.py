"""The report in a terminal."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from rich.filesize import decimal
from rich.padding import Padding
from rich.table import Column, Table
from rich.text import Text

from batchwell.v1.spec_pb2 import Spec
from batchwell_server.cli.heading import heading
from batchwell_server.cli.stats.advice import meaning_of
from batchwell_server.cli.terminal import console, count, printable

_BAR_CELLS = 32

Report = Mapping[str, Any]
Lines = Iterator[Sequence[str | Text]]


def print_report(report: Report, spec: Spec) -> None:
    out = console()
    out.print(heading(spec))
    title = "One pass over each source" if spec.mixture and spec.repeat else "One epoch"
    sections = {
        _title_of_sources(report): _table(
            "<>>>>>", _sources(report) if spec.mixture or spec.max_tokens else ()
        ),
        "The sample" if report["is_sample"] else title: _table("<><", _totals(report)),
        "Records": _table("<>><", _records(report)),
        "Lengths of examples, after cutting": _table(">><", _lengths(report)),
        "Layouts": _table("<>><", _layouts(report)),
        "Advice": _table("<<", ((Text("•", "yellow"), printable(advice)) for advice in report["advice"])),
    }
    for title, table in sections.items():
        if table.row_count:
            out.print(f"\n{title}", style="bold")
            out.print(Padding.indent(table, 2))


def _table(alignments: str, lines: Iterable[Sequence[str | Text]]) -> Table:
    rows = list(lines)
    # If the last column is empty, rich takes a character from the first and breaks its words. So drop it.
    if not any(str(cell) for row in rows for cell in row[len(alignments) - 1 :]):
        alignments = alignments[:-1]
    columns = (Column(justify="right" if side == ">" else "left", overflow="fold") for side in alignments)
    table = Table.grid(*columns, padding=(0, 2))
    for row in rows:
        table.add_row(*row[: len(alignments)])
    return table


def _title_of_sources(report: Report) -> str:
    steps = report["planned_steps"]
    title = "Sources" + ("" if steps is None else f", for a run of about {count(steps, 'step')}")
    if any(source["estimated"] for source in report["sources"].values()):
        title += " (~ is estimated from a sample" + ("; --exact reads all)" if report["is_sample"] else ")")
    return title


def _sources(report: Report) -> Lines:
    has_end = report["planned_steps"] is not None
    yield "", *map(_dim, ("tokens", "examples", "share", *(("planned", "passes") if has_end else ())))
    for name, source in report["sources"].items():
        mark = "~" * source["estimated"]
        cells = [
            f"{mark}{source['tokens']:,}",
            f"{mark}{source['examples']:,}",
            f"{source['token_share']:.1%}",
        ]
        if has_end:
            cells += [f"{source['planned_tokens']:,}", f"{mark}{source['passes'] or 0:,.3g}"]
        yield printable(name), *cells


def _totals(report: Report) -> Lines:
    shape = f"of {count(report['batch_size'], 'row')} on {count(report['world_size'], 'rank')}"
    yield "steps", f"{report['steps']:,}", _dim(shape)
    yield "examples", f"{report['examples']:,}", _dim(_spread(report["lengths"]))
    yield "tokens", f"{report['tokens']:,}", _dim(f"{decimal(report['cache_bytes'])} in the cache")
    yield "trained", f"{report['loss_tokens']:,}", _dim(f"{report['trained_share']:.1%} of the tokens")
    if report["images"]:
        yield "images", f"{report['images']:,}", _dim(f"{report['image_share']:.1%} of the tokens")
    if cut := report["cut"].get("tokens"):
        yield "cut off", f"{cut:,}", _dim(f"{cut / (cut + report['tokens']):.1%} of all tokens")


def _spread(lengths: Mapping[str, int]) -> str:
    return ", ".join(f"{name} {length:,}" for name, length in lengths.items())


def _records(report: Report) -> Lines:
    def line(name: str, number: int, meaning: str = "", first: str = "") -> Sequence[str | Text]:
        remarks = ", ".join(filter(None, (meaning, first and f"first: {printable(first)}")))
        return name, f"{number:,}", f"{number / max(report['read'], 1):.1%}", _dim(remarks)

    yield "read", f"{report['read']:,}"
    yield line("delivered", report["delivered"])
    if cut := report["cut"].get("examples"):
        yield line("cut", cut, "longer than max_length", report["first"]["cut"].get("examples", ""))
    for group in ("dropped", "skipped", "noted", "unused"):
        for name, number in report[group].items():
            first = report["first"][group].get(name, "")
            yield line(f"{group}: {printable(name)}", number, meaning_of(group, name), first)


def _lengths(report: Report) -> Lines:
    most = max((each["examples"] for each in report["histogram"]), default=0)
    for each in itertools.dropwhile(lambda each: not each["examples"], report["histogram"]):
        examples = each["examples"]
        yield f"{each['shortest']:,}-{each['longest']:,}", f"{examples:,}", _bar(examples / most, "cyan")


def _layouts(report: Report) -> Lines:
    yield "", _dim("steps"), _dim("padding")
    for name, layout in report["layouts"].items():
        label = Text(f"{name} (this spec)", "bold") if name == report["layout"] else name
        share = layout["padding_share"]
        yield label, f"{layout['steps']:,}", f"{share:.1%}", _bar(share, "yellow")


def _bar(share: float, colour: str) -> Text:
    whole, eighths = divmod(max(round(share * _BAR_CELLS * 8), share > 0), 8)
    return Text("█" * whole + " ▏▎▍▌▋▊▉"[eighths].strip(), colour)


def _dim(text: str) -> Text:
    return Text(text, "dim")
