"""`batchwell preview`, `stats` and `warm`. Each imports its code late, so that the others start quickly."""

import json
from pathlib import Path
from typing import Annotated

import typer

from batchwell.errors import BatchwellError, SpecError
from batchwell_server.cli.target import Target, takes_target

Epoch = Annotated[int, typer.Option(help="Order and noise differ by epoch.", metavar="N", min=0, max=1 << 31)]
WorldSize = Annotated[int, typer.Option(help="The job's ranks.", metavar="N", min=1, max=1 << 20)]


@takes_target
def preview(
    target: Target,
    batches: Annotated[int, typer.Option(help="How many steps to show.", metavar="N", min=1)] = 1,
    epoch: Epoch = 0,
    step: Annotated[int, typer.Option(help="The first step to show.", metavar="N", min=0, max=1 << 48)] = 0,
    world_size: WorldSize = 1,
    rank: Annotated[int | None, typer.Option(help="Show only this rank.", metavar="N", min=0)] = None,
    html: Annotated[
        Path | None, typer.Option(help="Write one page instead.", metavar="FILE", dir_okay=False)
    ] = None,
) -> None:
    """Show batches, decoded: what is trained, masked and padded."""
    from batchwell_server.cli.preview.page import render_page
    from batchwell_server.cli.preview.sample import PreviewOptions, take_sample
    from batchwell_server.cli.preview.text import print_sample
    from batchwell_server.cli.terminal import console, printable

    if html and not html.parent.is_dir():
        raise SpecError(f"The folder of {html} does not exist. Make it, or name another file.")
    if rank is not None and rank >= world_size:
        raise SpecError(f"--rank is {rank}, and ranks count from 0. Pass a --world-size above that.")
    ranks = range(world_size) if rank is None else [rank]
    choice = PreviewOptions(epoch=epoch, step=step, steps=batches, world_size=world_size, ranks=ranks)
    with console(stderr=True).status("Building batches"):
        sample = take_sample(target.connect(), target.spec, choice, with_lengths=bool(html))
    if not html:
        print_sample(sample)
        return
    try:
        html.write_text(render_page(sample), encoding="utf-8")
    except OSError as error:
        raise BatchwellError(f"{html} can't be written: {error.strerror}. Name another file.") from error
    console().print(f"Wrote {printable(str(html))}", soft_wrap=True)


@takes_target
def stats(
    target: Target,
    world_size: WorldSize = 1,
    epoch: Epoch = 0,
    exact: Annotated[bool, typer.Option("--exact", help="Read all of a recipe's large sources.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON instead.")] = False,
) -> None:
    """Count one epoch: tokens, lengths, losses, padding and steps."""
    from batchwell_server.cli.stats.report import take_report
    from batchwell_server.cli.stats.text import print_report

    report = take_report(target.connect(), target.spec, world_size, epoch, exact)
    if as_json:
        print(json.dumps(report, indent=2))
    else:
        print_report(report, target.spec)


@takes_target
def warm(target: Target) -> None:
    """Tokenize the data into a server's cache, ahead of a job."""
    from batchwell_server.cli.warming import warm_cache

    if not target.address:
        raise SpecError(
            "warm fills the cache of a running server, and a private one would end with this command. "
            "Pass --server HOST:PORT, or set BATCHWELL_ADDRESS."
        )
    warm_cache(target.connect(), target.spec)
