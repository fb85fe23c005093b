"""Batches in a terminal. Brackets mark everything that colour does, so the output works without colour."""

import itertools
from collections.abc import Iterator, Sequence

from rich.console import Console
from rich.padding import Padding
from rich.text import Text

from batchwell_server.cli.heading import heading
from batchwell_server.cli.preview.pieces import Piece
from batchwell_server.cli.preview.rows import Line, Segment
from batchwell_server.cli.preview.sample import Preview, ShownBatch
from batchwell_server.cli.terminal import console, count, printable

# The opening mark, closing mark and style. These marks are escaped in the data, so that it can't forge one.
_KINDS = {"trained": ("⟦", "⟧", "green"), "masked": ("⟪", "⟫", "magenta"), "untrained": ("", "", "")}
_MARKS = "⟦⟧⟪⟫↦↵⇥"


def print_sample(sample: Preview) -> None:
    out = console()
    out.print(heading(sample.spec))
    out.print(
        Text("  ").join(
            [
                _enclose("trained", Text("trained")),
                Text("untrained"),
                _enclose("masked", Text("masked↦its label")),
                Text("··· padding  file @offset of the record", "dim"),
            ]
        )
    )
    for batch in sample.batches:
        _print_batch(out, batch)
    for title, lines in (
        ("Unused fields, in the records read so far", sample.unused),
        ("Advice", sample.advice),
    ):
        if lines:
            out.print(f"\n{title}", style="bold")
            out.print(Padding.indent(Text("\n".join(lines)), 2))


def _print_batch(out: Console, batch: ShownBatch) -> None:
    step = batch.step
    where = "" if batch.rank is None else " on all ranks"
    trained = f"{step.loss_tokens:,} trained{where}"
    totals = f"{count(step.tokens, 'token')}, {trained}, {batch.padding_share:.1%} padding"
    out.print()
    out.rule(Text.assemble((batch.title, "bold"), f"  {totals}"), align="left", style="dim")
    out.print("  ".join(f"{key}={value}" for key, value in batch.tensors.items()), style="dim")
    for number, row in enumerate(batch.rows):
        for line in row.lines:
            out.print(f"\nrow {number} {line.name}".rstrip(), style="bold")
            _print_line(out, line)
        for key, value in row.values.items():
            out.print(Text.assemble((f"{key}: ", "dim"), (printable(value), "green")))
        if row.reference:
            _print_block(
                out, Text("reference, not in the batch", "dim"), Text(_show(row.reference), "italic")
            )


def _print_line(out: Console, line: Line) -> None:
    for segment in line.segments:
        if segment.pieces:
            _print_block(out, _title(segment), Text().join(_stretches(segment.pieces)))
            for note in segment.notes:
                out.print(f"! {note}", style="yellow")
        else:
            out.print(f"··· {len(segment.columns):,} padding", style="dim")


def _title(segment: Segment) -> Text:
    totals = f"  {count(len(segment.columns), 'token')}, {segment.trained:,} trained"
    return Text.assemble((segment.origin, "cyan"), (totals, "dim"))


def _print_block(out: Console, title: Text, body: Text) -> None:
    """Put a bar before every line of data, so that none can be mistaken for a title."""
    body.remove_suffix("\n")
    lines = [Text.assemble(("│ ", "dim"), line) for line in body.wrap(out, max(out.width - 2, 8))]
    out.print(Text("\n").join([Text.assemble(("╭ ", "dim"), title), *lines]), soft_wrap=True)


def _stretches(pieces: Sequence[Piece]) -> Iterator[Text]:
    for kind, group in itertools.groupby(pieces, lambda piece: piece.kind):
        texts = [_piece(piece) for piece in group]
        for stretch in texts if kind == "masked" else [Text().join(texts)]:
            yield _enclose(kind, stretch)


def _piece(piece: Piece) -> Text:
    text = Text(_show(piece.text), "bold" if piece.special else "")
    return Text.assemble(text, (f"↦{_show(piece.target)}", "italic")) if piece.target else text


def _enclose(kind: str, text: Text) -> Text:
    opening, closing, style = _KINDS[kind]
    if text.plain.endswith("\n"):
        return Text.assemble(opening, text[:-1], closing, "\n", style=style)
    return Text.assemble(opening, text, closing, style=style)


def _show(text: str) -> str:
    return printable(text, keep="\n\t", escape=_MARKS).replace("\n", "↵\n").replace("\t", "⇥")
