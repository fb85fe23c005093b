"""Retry when a remote place fails in a way that may be temporary."""

from collections.abc import Callable
from typing import TypeVar

from tenacity import Retrying, retry_if_exception_type, stop_after_attempt, wait_exponential

from batchwell.errors import AccessError, _SourceUnavailableError
from batchwell_server.core.reads import stop_if_abandoned

Result = TypeVar("Result")

TRIES = 4
FIRST_PAUSE_SECONDS = 0.1


class Transient(Exception):
    """A failure that is worth a retry. Its text goes to the client, so it must hold no URL."""


def with_retries(name: str, attempt: Callable[[], Result]) -> Result:
    retrying = Retrying(
        retry=retry_if_exception_type(Transient),
        stop=stop_after_attempt(TRIES),
        wait=wait_exponential(FIRST_PAUSE_SECONDS, exp_base=4),
        before=lambda _: stop_if_abandoned(),
        reraise=True,
    )
    try:
        return retrying(attempt)
    except Transient as failure:
        error = _SourceUnavailableError(
            f"{name} could not be read in {TRIES} tries ({failure}). Check that its host is up, and that the "
            "server can reach it."
        )
        error.seconds = retrying.statistics["delay_since_first_attempt"]
        raise error from None


def refusal(name: str, cause: str) -> AccessError:
    return AccessError(
        f"The host of {name} refused the server ({cause}). Check the name, and the credentials in the "
        "server's environment or its --data-root."
    )
