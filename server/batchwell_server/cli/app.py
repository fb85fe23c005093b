"""The commands, and how their errors reach the terminal."""

import sys

import typer

from batchwell.errors import BatchwellError
from batchwell_server.cli.health import health
from batchwell_server.cli.inspecting import preview, stats, warm
from batchwell_server.cli.serve import private, serve
from batchwell_server.cli.status import status
from batchwell_server.workers.child import Child

app = typer.Typer(
    help="Raw text in, ready training batches out, once for a whole cluster.",
    add_completion=False,
    no_args_is_help=True,
    # Typer's tracebacks would show local variables, which may hold secrets.
    pretty_exceptions_enable=False,
)
app.command()(serve)
app.command()(preview)
app.command()(stats)
app.command()(warm)
app.command()(health)
app.command()(status)
app.command(hidden=True)(private)


def main(loader: Child | None = None) -> None:
    """Run the command line. The commands that start a server find `loader` in their Typer context."""
    try:
        app(prog_name="batchwell", obj=loader)
    except BatchwellError as error:
        from batchwell_server.cli.terminal import printable

        # The message may quote the data or a file's name, so escape it.
        sys.exit(printable(f"batchwell: {error}", keep="\n"))
