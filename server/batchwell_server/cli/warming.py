"""Fill the cache with a spec's tokenized chunks, and say whether they will stay there."""

from rich.filesize import decimal

from batchwell._connect.connection import Connection
from batchwell.errors import BatchwellError
from batchwell.v1.service_pb2 import SurveyRequest, SurveyResponse
from batchwell.v1.spec_pb2 import Spec
from batchwell_server.cli.progress import run_survey
from batchwell_server.cli.terminal import console, count

# Redis rounds each value up by as much as a quarter, and a job's batches need room too.
_HEADROOM = 1.25


def warm_cache(connection: Connection, spec: Spec) -> None:
    totals = run_survey(connection, SurveyRequest(spec=spec, world_size=1), "Warming", _capacity_warning)
    if warning := _capacity_warning(totals):
        console(stderr=True).print(warning, style="yellow", soft_wrap=True)
    if totals.cache_failed:
        raise BatchwellError(
            "The cache is not warm: the server's Redis keeps nothing new. Check that it is up and has room, "
            "or a maxmemory-policy such as allkeys-lru. The server's log has the cause."
        )
    room = f" of the cache's {decimal(totals.cache_capacity)}" if totals.cache_capacity else " in the cache"
    console().print(
        f"Read {count(totals.counters.get('read', 0), 'record')}. "
        f"Their tokens take {decimal(totals.cache_bytes)}{room}.",
        soft_wrap=True,
    )


def _capacity_warning(totals: SurveyResponse) -> str:
    """A warning, if the whole source is on course to outgrow the cache."""
    whole = round(totals.cache_bytes / totals.progress) if totals.progress else 0
    if not totals.cache_capacity or whole * _HEADROOM <= totals.cache_capacity:
        return ""
    certainty = "won't" if whole > totals.cache_capacity else "may not"
    return (
        f"Warning: the tokens {certainty} fit. They take {'' if totals.progress >= 1 else 'about '}"
        f"{decimal(whole)} and the cache holds {decimal(totals.cache_capacity)}, so a job will tokenize "
        f"part of them again. Give it {decimal(round(whole * _HEADROOM))} or more: raise Redis's maxmemory, "
        "or --memory on a server with no Redis."
    )
