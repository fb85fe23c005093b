"""What client and server say beside their messages: errors as gRPC statuses, and a header."""

import grpc

from batchwell.errors import AccessError, BatchwellError, DataError, SpecError, UnavailableError

# The response header of a server that refuses the fields of a spec that it doesn't know.
CHECKS_FIELDS = "batchwell-checks-fields"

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


def to_error(status: grpc.StatusCode, details: str) -> BatchwellError:
    if status in _ERRORS:
        return _ERRORS[status](details)
    if status == grpc.StatusCode.UNIMPLEMENTED:
        details += " Check that the address is a batchwell server's, and that it is no older than the client."
    return BatchwellError(f"The call failed with {status.name}: {details}")
