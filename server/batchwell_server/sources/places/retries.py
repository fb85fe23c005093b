"""Trying again when a remote place fails in a way that may pass."""

import time
from collections.abc import Callable
from typing import TypeVar

from batchwell.errors import AccessError, _SourceUnavailableError
from batchwell_server.core.reads import stop_if_abandoned

Result = TypeVar("Result")

PAUSES = (0.1, 0.4, 1.5)


class Transient(Exception):
    """Its text goes to the client, so it holds no URL."""


def with_retries(name: str, attempt: Callable[[], Result]) -> Result:
    pauses, started = iter(PAUSES), time.monotonic()
    while True:
        try:
            return attempt()
        except Transient as failure:
            if (pause := next(pauses, None)) is None:
                error = _SourceUnavailableError(
                    f"{name} could not be read in {len(PAUSES) + 1} tries ({failure}). Check that its host "
                    "is up, and that the server can reach it."
                )
                error.seconds = time.monotonic() - started
                raise error from None
        time.sleep(pause)
        stop_if_abandoned()


def refusal(name: str, cause: str) -> AccessError:
    return AccessError(
        f"The host of {name} refused the server ({cause}). Check the name, and the credentials in the "
        "server's environment or its --data-root."
    )
