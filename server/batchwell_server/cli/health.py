"""`batchwell health`, for a container's health check."""

from typing import Annotated

import typer

from batchwell.errors import UnavailableError
from batchwell_server.service.settings import DEFAULT_LISTEN

_SECONDS = 5
_SERVICE = "batchwell.v1.BatchService"


def health(
    server: Annotated[str, typer.Option(envvar="BATCHWELL_ADDRESS", metavar="ADDRESS")] = DEFAULT_LISTEN,
) -> None:
    """Exit with 0 if a server is ready. For one with TLS, ask /readyz on its metrics port."""
    # Imported here, so that the other commands start quickly.
    import grpc
    from grpc_health.v1 import health_pb2, health_pb2_grpc

    with grpc.insecure_channel(server) as channel:
        try:
            answer = health_pb2_grpc.HealthStub(channel).Check(
                health_pb2.HealthCheckRequest(service=_SERVICE), _SECONDS
            )
        except grpc.RpcError as error:
            raise UnavailableError(
                f"No server answers at {server}. Start one with batchwell serve."
            ) from error
    if answer.status != answer.SERVING:
        raise UnavailableError(f"The server at {server} is stopping, or its workers make no progress.")
    typer.echo("serving")
