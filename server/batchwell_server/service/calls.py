"""What every call goes through: the token, the limit on streams, draining, and errors to statuses."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import grpc

from batchwell._connect.status import CHECKS_FIELDS, to_status, to_trailers
from batchwell.errors import BatchwellError, UnavailableError
from batchwell_server.jobs import metrics
from batchwell_server.service.access import has_token

log = logging.getLogger(__name__)

Context = grpc.aio.ServicerContext[Any, Any]

# A status must fit into 8 KB of metadata, and percent-encoding can triple each byte.
_LONGEST_DETAILS = 2400
_STOPPING = "The server is stopping."


class Calls:
    def __init__(self, auth_token: str | None, max_streams: int) -> None:
        self._auth_token = auth_token
        self._max_streams = max_streams
        self._streams = 0
        self._deadlines: set[asyncio.Timeout] = set()
        self.draining = False

    def drain(self) -> None:
        """End every call as UNAVAILABLE, so that its client goes on from its position on another replica."""
        self.draining = True
        for deadline in self._deadlines:
            deadline.reschedule(0)

    @asynccontextmanager
    async def admit(self, context: Context, *, stream: bool = False) -> AsyncIterator[None]:
        if self._auth_token and not has_token(context.invocation_metadata() or (), self._auth_token):
            details = (
                "The token is wrong or missing. Pass the server's as auth_token or BATCHWELL_AUTH_TOKEN."
            )
            await _refuse(context, grpc.StatusCode.UNAUTHENTICATED, details)
        try:
            await context.send_initial_metadata(((CHECKS_FIELDS, "1"),))
            async with self._slot(stream):
                yield
        except BatchwellError as error:
            await _refuse(context, to_status(error), str(error), to_trailers(error))
        except grpc.aio.InternalError:
            pass  # A write failed, as the client has left.
        except Exception as error:
            log.exception("A call from %s failed", context.peer())
            details = f"The server failed with {type(error).__name__}. This is a bug: its log has the cause."
            await _refuse(context, grpc.StatusCode.INTERNAL, details)

    @asynccontextmanager
    async def _slot(self, stream: bool) -> AsyncIterator[None]:
        if self.draining:
            raise UnavailableError(_STOPPING)
        if stream and self._streams >= self._max_streams:
            raise UnavailableError(
                f"The server has {self._streams} open streams, which is its limit. "
                "Add a replica, or raise --max-streams."
            )
        deadline = asyncio.timeout(None)
        self._deadlines.add(deadline)
        self._streams += stream
        metrics.OPEN_STREAMS.set(self._streams)
        try:
            async with deadline:
                yield
        except TimeoutError:
            if deadline.expired():
                raise UnavailableError(_STOPPING) from None
            raise
        finally:
            self._deadlines.remove(deadline)
            self._streams -= stream
            metrics.OPEN_STREAMS.set(self._streams)


def is_worth_logging(record: logging.LogRecord) -> bool:
    """A filter for gRPC's logger, which reports a send to a client that has just left as an error.

    A client leaves as soon as it has the last packet. gRPC sends the status after our handler has returned,
    so no `except` of ours can catch that failure.
    """
    error = record.exc_info[1] if record.exc_info else None
    return not (isinstance(error, grpc.aio.InternalError) and str(error).startswith('Failed "execute_batch"'))


async def _refuse(
    context: Context, status: grpc.StatusCode, details: str, trailers: tuple[tuple[str, str], ...] = ()
) -> None:
    encoded = details.encode(errors="replace")
    if len(encoded) > _LONGEST_DETAILS:
        # Cut the middle, since a message has its cause first and its remedy last.
        half = _LONGEST_DETAILS // 2
        encoded = encoded[:half] + b" [...] " + encoded[-half:]
    details = encoded.decode(errors="ignore")
    metrics.ERRORS.labels(status.name).inc()
    log.info("Answered %s with %s: %r", context.peer(), status.name, details)
    try:
        await context.abort(status, details, trailers)
    except grpc.aio.InternalError:
        # The client has left, or didn't read until the server stopped.
        raise asyncio.CancelledError from None
