"""Work with the servers and the states of earlier releases."""

from collections.abc import Iterator
from typing import Any

import grpc

from batchwell._connect.status import CHECKS_FIELDS
from batchwell.errors import UnavailableError
from batchwell.v1.service_pb2 import SeekRequest
from batchwell.v1.spec_pb2 import Source, Spec

DEFAULT_ORDER = "streaming"

# The numbers of the last fields that the first release knows. Its server ignores any others.
_FIRST_RELEASE = {Spec: 26, Source: 7}


class OldServerError(UnavailableError):
    """A replica would ignore a keyword. Another may not, in the middle of an upgrade."""


def with_order(spec: Spec, *, legacy_state: bool = False) -> Spec:
    """The spec as it is sent. Unless it names an order, a state of the legacy order goes on in that."""
    sent = Spec()
    sent.CopyFrom(spec)
    order = spec.order or ("legacy" if legacy_state else DEFAULT_ORDER)
    # An unset order means "legacy" to every release, so the first one can serve that too.
    sent.order = "" if order == "legacy" else order
    return sent


def checked_result(method: Any, request: Any, metadata: Any) -> Any:
    """The response of a unary call, unless its server has ignored a part of the spec."""
    spec = request.start.spec if isinstance(request, SeekRequest) else request.spec
    call = method.future(request, metadata=metadata)
    try:
        response = call.result()
    except grpc.RpcError as error:
        _check_refusal(error, spec)
        raise
    _check_server(call, spec)
    return response


def checked_responses(call: Any, spec: Spec) -> Iterator[Any]:
    """The same for a stream."""
    try:
        for number, response in enumerate(call):
            if not number:
                _check_server(call, spec)
            yield response
    except grpc.RpcError as error:
        _check_refusal(error, spec)
        raise


def _check_refusal(error: Any, spec: Spec) -> None:
    """An old server would blame the state, whose fingerprint has keywords that its own lacks."""
    if error.code() == grpc.StatusCode.INVALID_ARGUMENT:
        _check_server(error, spec)


def _check_server(call: Any, spec: Spec) -> None:
    if all(key != CHECKS_FIELDS for key, _ in call.initial_metadata() or ()) and (
        new := _newer_keywords(spec)
    ):
        others = "".join(f"leave out {keyword}, " for keyword in new if keyword != "order")
        raise OldServerError(
            f"it is of the first release, and would ignore {', '.join(new)}. "
            f'Upgrade the server, or {others}{"and " * bool(others)}pass order="legacy".'
        ) from None


def _newer_keywords(spec: Spec) -> list[str]:
    """Those that are set, and that the first release doesn't know.

    >>> _newer_keywords(Spec(seed=1, order="global"))
    ['order']
    """
    fields = ((field, part) for part in (spec, *spec.mixture.values()) for field, _ in part.ListFields())
    return sorted({field.name for field, part in fields if field.number > _FIRST_RELEASE[type(part)]})
