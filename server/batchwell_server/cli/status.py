"""`batchwell status`: what the replicas are serving, and what they are waiting for."""

import sys
from collections import defaultdict
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import Annotated

import typer

from batchwell.errors import BatchwellError
from batchwell.v1.service_pb2 import JobStatus, RankStatus, StatusResponse
from batchwell_server.service.settings import DEFAULT_LISTEN

_SOURCES_SHOWN = 4


def status(
    server: Annotated[
        str, typer.Option(envvar="BATCHWELL_ADDRESS", metavar="ADDRESS", help="Several with commas.")
    ] = DEFAULT_LISTEN,
    auth_token: Annotated[str | None, typer.Option(help="Default: BATCHWELL_AUTH_TOKEN.")] = None,
    tls: Annotated[bool, typer.Option("--tls", help="Use TLS, and trust the public authorities.")] = False,
    tls_ca: Annotated[Path | None, typer.Option(help="Use TLS, and trust this authority.")] = None,
    tls_cert: Annotated[Path | None, typer.Option(help="This client's certificate.")] = None,
    tls_key: Annotated[Path | None, typer.Option(help="Its private key.")] = None,
) -> None:
    """Show the jobs, each rank's step and the slowest rank. Exit with 1 unless all replicas are ready."""
    # Imported here, so that the other commands start quickly.
    from batchwell._connect.connection import Connection
    from batchwell_server.cli.terminal import printable

    files = {name: path for name, path in {"ca": tls_ca, "cert": tls_cert, "key": tls_key}.items() if path}
    answers = Connection(server, auth_token=auth_token, tls=files or tls or None).statuses()
    typer.echo("\n".join(map(printable, describe(answers))))
    if not all(isinstance(answer, StatusResponse) and answer.ready for answer in answers.values()):
        sys.exit(1)


def describe(answers: dict[str, StatusResponse | BatchwellError]) -> Iterator[str]:
    jobs: dict[tuple[str, int], JobStatus] = {}
    ranks: defaultdict[tuple[str, int], list[tuple[RankStatus, str]]] = defaultdict(list)
    for replica, answer in answers.items():
        if isinstance(answer, BatchwellError):
            yield f"Replica {replica}: no status. {answer}"
            continue
        yield (
            f"Replica {replica}: {'ready' if answer.ready else 'NOT READY'}; workers {answer.workers}, "
            f"queued calls {answer.queued_calls}, streams {sum(len(job.ranks) for job in answer.jobs)}"
        )
        yield from (f"  Problem: {problem}." for problem in answer.problems)
        for job in answer.jobs:
            jobs[job.id, job.world_size] = job
            ranks[job.id, job.world_size] += [(rank, replica) for rank in job.ranks]
    for key, job in sorted(jobs.items()):
        yield ""
        yield from _describe_job(job, ranks[key])
    if not jobs:
        yield from ("", "No job is streaming.")


def _describe_job(job: JobStatus, ranks: list[tuple[RankStatus, str]]) -> Iterator[str]:
    sources = ", ".join(job.sources[:_SOURCES_SHOWN]) + ", ..." * (len(job.sources) > _SOURCES_SHOWN)
    name = f"Job {job.id} ({job.task}; {sources}; files {job.files:,})" if job.id else "Starting"
    connected = {rank.rank for rank, _ in ranks}
    yield f"{name}: {len(connected)} of {job.world_size} ranks connected"
    for (step, replica), alike in groupby(
        sorted((rank.step, at, rank.rank) for rank, at in ranks), lambda r: r[:2]
    ):
        yield f"  Sent up to step {step:,} by {replica}: {_name_ranks([number for *_, number in alike])}"
    if missing := [number for number in range(job.world_size) if number not in connected]:
        yield f"  Not connected: {_name_ranks(missing)}"
    slowest, replica = min(ranks, key=lambda one: (one[0].step, -one[0].waiting_seconds, one[0].rank))
    state = (
        f"It has waited {slowest.waiting_seconds:.0f} s for {slowest.waiting_for}"
        if slowest.waiting_for
        else "The server is keeping up with it"
    )
    yield f"  Slowest: rank {slowest.rank}, at step {slowest.step:,} on {replica}. {state}."


def _name_ranks(numbers: list[int]) -> str:
    """
    >>> _name_ranks([0, 1, 2, 5]), _name_ranks([3])
    ('ranks 0-2, 5', 'rank 3')
    """
    stretches = ([n for _, n in same] for _, same in groupby(enumerate(numbers), lambda one: one[1] - one[0]))
    listed = ", ".join(f"{one[0]}-{one[-1]}" if len(one) > 1 else str(one[0]) for one in stretches)
    return f"rank{'s' * (len(numbers) > 1)} {listed}"
