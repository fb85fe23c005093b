"""What client and server say beside their messages: errors as gRPC statuses, and their metadata."""

from collections.abc import Iterable
from typing import Any

import grpc

from batchwell.errors import (
    AccessError,
    BatchwellError,
    DataError,
    SpecError,
    UnavailableError,
    _SourceUnavailableError,
)

# The response header of a server that refuses the fields of a spec that it doesn't know.
CHECKS_FIELDS = "batchwell-checks-fields"
# The trailer of an UNAVAILABLE for which the data's host is to blame: the seconds that reading it was tried.
_SOURCE_FAILED = "batchwell-source-failed"

# An error is sent with the first status that it has here.
_ERRORS: dict[grpc.StatusCode, type[BatchwellError]] = {
    grpc.StatusCode.INVALID_ARGUMENT: SpecError,
    grpc.StatusCode.FAILED_PRECONDITION: DataError,
    grpc.StatusCode.PERMISSION_DENIED: AccessError,
    grpc.StatusCode.UNAUTHENTICATED: AccessError,
    grpc.StatusCode.UNAVAILABLE: UnavailableError,
}


def to_status(error: BatchwellError) -> grpc.StatusCode:
    matches = (status for status, kind in _ERRORS.items() if isinstance(error, kind))
    return next(matches, grpc.StatusCode.INTERNAL)


def to_trailers(error: BatchwellError) -> tuple[tuple[str, str], ...]:
    return ((_SOURCE_FAILED, f"{error.seconds:.3f}"),) if isinstance(error, _SourceUnavailableError) else ()


def to_error(status: grpc.StatusCode, details: str, trailers: Iterable[Any] = ()) -> BatchwellError:
    for key, seconds in trailers:
        if key == _SOURCE_FAILED:
            error = _SourceUnavailableError(details)
            error.seconds = float(seconds)
            return error
    # A server that is stopping may cancel its calls.
    if status == grpc.StatusCode.CANCELLED or _was_cut_off(status, details):
        return UnavailableError(details)
    if status in _ERRORS:
        return _ERRORS[status](details)
    if status == grpc.StatusCode.UNIMPLEMENTED:
        details += " Check that the address is a batchwell server's, and that it is no older than the client."
    return BatchwellError(f"The call failed with {status.name}: {details}")


def _was_cut_off(status: grpc.StatusCode, details: str) -> bool:
    """Whether the stream was reset or ended without a status, as a proxy does when its backend fails."""
    if status == grpc.StatusCode.UNKNOWN:
        return details.startswith(("Stream removed", "No status received"))
    return status == grpc.StatusCode.INTERNAL and "RST_STREAM" in details
