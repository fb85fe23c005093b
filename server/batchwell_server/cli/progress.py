"""Run a survey and show its progress on stderr: as a bar in a terminal, or else as occasional lines."""

import time
from collections.abc import Callable

from rich.progress import BarColumn, Progress, SpinnerColumn, TaskProgressColumn, TimeRemainingColumn

from batchwell._connect.connection import Connection
from batchwell.v1.service_pb2 import SurveyRequest, SurveyResponse
from batchwell_server.cli.terminal import console, count

_SECONDS_BETWEEN_LINES = 10


def run_survey(
    connection: Connection,
    request: SurveyRequest,
    verb: str,
    early_warning: Callable[[SurveyResponse], str] = lambda _: "",
) -> SurveyResponse:
    """Return the exact totals. The first warning that `early_warning` gives for partial totals is shown."""
    out = console(stderr=True)
    columns = (SpinnerColumn(), verb, BarColumn(), TaskProgressColumn(), TimeRemainingColumn())
    warning, next_line = "", 0.0
    with Progress(
        *columns, "{task.description}", console=out, transient=True, disable=not out.is_interactive
    ) as progress:
        bar = progress.add_task("", total=1)
        for totals in connection.survey(request):
            done = f"{count(totals.counters.get('read', 0), 'record')}, {count(totals.tokens, 'token')}"
            progress.update(bar, completed=totals.progress, description=done)
            if totals.progress >= 1:
                break
            if progress.disable and time.monotonic() >= next_line:
                out.print(f"{verb}: {totals.progress:.0%}, {done}", soft_wrap=True)
                next_line = time.monotonic() + _SECONDS_BETWEEN_LINES
            if not warning and (warning := early_warning(totals)):
                out.print(warning, style="yellow", soft_wrap=True)
    return totals
