"""Calls to the service. If a replica fails, the call continues on another."""

import logging
import threading
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import Any, cast

import grpc

from batchwell._connect.credentials import Credentials, Tls
from batchwell._connect.failover import Failover, Operation, Reconnect
from batchwell._connect.forks import CHANNELS
from batchwell._connect.moves import Move
from batchwell._connect.releases import checked_responses, checked_result
from batchwell._connect.replicas import Replica, Replicas
from batchwell._connect.status import to_error
from batchwell._connect.stub import Received
from batchwell.errors import BatchwellError, SpecError, UnavailableError
from batchwell.v1 import service_pb2

DEFAULT_TIMEOUT = 120.0

_STATUS_SECONDS = 10
_CHANNEL_OPTIONS: list[tuple[str, str | int]] = [
    ("grpc.max_receive_message_length", -1),
    # A packet is about 1 MiB, which is quicker to read in few pieces.
    ("grpc.http2.max_frame_size", 4 << 20),
    ("grpc.experimental.tcp_min_read_chunk_size", 1 << 18),
    ("grpc.experimental.tcp_read_chunk_size", 1 << 20),
    # A frozen replica misses a ping within 7 s. A busy one answers it, however long its batch takes.
    ("grpc.keepalive_time_ms", 2000),
    ("grpc.keepalive_timeout_ms", 5000),
    ("grpc.http2.ping_timeout_ms", 5000),
    ("grpc.http2.max_pings_without_data", 0),
    # Despite its name, this is how long connecting may take.
    ("grpc.min_reconnect_backoff_ms", 5000),
    # Or a new channel would inherit the backoff of an old one.
    ("grpc.use_local_subchannel_pool", 1),
    # A cluster's http_proxy leads out of it, and the service is inside.
    ("grpc.enable_http_proxy", 0),
]

_log = logging.getLogger("batchwell")


class Cancellation:
    """Lets another thread end a call, whether that waits for a message or for its next attempt."""

    def __init__(self) -> None:
        self.event = threading.Event()
        self._call: Any = None

    def watch(self, call: Any) -> Any:
        self._call = call
        if self.event.is_set():
            call.cancel()
        return call

    def cancel(self) -> None:
        self.event.set()
        if self._call is not None:
            self._call.cancel()


class Connection:
    """How to reach the service. It holds no channel between calls, so it can be pickled and forked."""

    def __init__(
        self,
        address: str | Sequence[str] | None = None,
        *,
        auth_token: str | None = None,
        tls: Tls = None,
        timeout: float = DEFAULT_TIMEOUT,
    ) -> None:
        if isinstance(timeout, bool) or not isinstance(timeout, int | float) or not timeout >= 0:
            raise SpecError(
                f"timeout is {timeout!r}. Pass the seconds to go on trying while no server answers."
            )
        self._credentials = Credentials(auth_token, tls)
        self._replicas = Replicas(address)
        if self._replicas.private:
            self._credentials = Credentials("", None)
        self._failover = Failover(self._replicas, self._credentials, float(timeout))

    def __str__(self) -> str:
        return str(self._replicas)

    def resolve(self, request: service_pb2.ResolveRequest, rank: int = 0) -> service_pb2.ResolveResponse:
        return cast(service_pb2.ResolveResponse, self._ask("Resolve", request, rank))

    def seek(self, request: service_pb2.SeekRequest) -> service_pb2.SeekResponse:
        """Every rank asks the same replica, which then seeks once."""
        return cast(service_pb2.SeekResponse, self._ask("Seek", request, 0))

    def decode(self, request: service_pb2.DecodeRequest) -> service_pb2.DecodeResponse:
        return cast(service_pb2.DecodeResponse, self._ask("Decode", request, 0))

    def stream_batches(
        self,
        request: service_pb2.StreamBatchesRequest,
        cancellation: Cancellation | None = None,
        on_wait: Callable[[str], None] = lambda _: None,
    ) -> Generator[Received, None, None]:
        """Every packet once, through to the last. A resolution comes first, and again after each failover.

        While no packet comes, `on_wait` is told now and then what the stream is waiting for.
        """
        cancellation = cancellation or Cancellation()
        rest = service_pb2.StreamBatchesRequest()
        rest.CopyFrom(request)
        rest.report_waits = True

        def attempt(replica: Replica) -> Iterator[Received]:
            prepare = partial(self._ask_replica, "Resolve", service_pb2.ResolveRequest(spec=rest.spec))
            move = Move(self._replicas, rest.rank, replica, prepare)
            with self._stub(replica) as stub:
                call = cancellation.watch(stub.StreamBatches(rest, metadata=self._credentials.metadata))
                for received in checked_responses(call, rest.spec):
                    response = received.response
                    if response.waiting_for:
                        on_wait(f"{response.waiting_for}, on {replica}")
                        continue
                    if response.HasField("resolution"):
                        rest.fingerprint.update(response.resolution.fingerprint)
                    elif response.run.steps:
                        rest.position = response.run.steps[-1].position
                    yield received
                    if response.run.last:
                        return
                    if response.run.steps and (target := move.target()):
                        _log.info("Rank %d moves from %s to %s.", rest.rank, replica, target)
                        raise Reconnect
            raise UnavailableError("the stream ended before the epoch did")

        return self._failover.run(
            Operation(
                attempt=attempt,
                rank=request.rank,
                cancelled=cancellation.event,
                advances=lambda received: received.response.HasField("run"),
                on_wait=on_wait,
            )
        )

    def survey(
        self, request: service_pb2.SurveyRequest, rank: int = 0
    ) -> Generator[service_pb2.SurveyResponse, None, None]:
        """Running totals, of which the last is exact. They start again after a failover."""
        furthest = 0.0

        def attempt(replica: Replica) -> Iterator[service_pb2.SurveyResponse]:
            with self._stub(replica) as stub:
                call = stub.Survey(request, metadata=self._credentials.metadata)
                for response in checked_responses(call, request.spec):
                    yield response
                    if response.progress >= 1:
                        return
            raise UnavailableError("the survey ended early")

        def advances(response: service_pb2.SurveyResponse) -> bool:
            nonlocal furthest
            before, furthest = furthest, max(furthest, response.progress)
            return furthest > before

        return self._failover.run(Operation(attempt=attempt, rank=rank, advances=advances))

    def statuses(self) -> dict[str, service_pb2.StatusResponse | BatchwellError]:
        """The status of every replica. Each is asked once."""

        def ask(replica: Replica) -> service_pb2.StatusResponse | BatchwellError:
            try:
                with self._stub(replica) as stub:
                    request, metadata = service_pb2.StatusRequest(), self._credentials.metadata
                    call = stub.Status.future(request, _STATUS_SECONDS, metadata)
                    return cast(service_pb2.StatusResponse, call.result())
            except BatchwellError as error:
                return error
            except Reconnect:
                return ask(replica)

        replicas = sorted(self._replicas.in_order(0))
        with ThreadPoolExecutor(len(replicas)) as threads:
            return dict(zip(map(str, replicas), threads.map(ask, replicas), strict=True))

    def _ask(self, method: str, request: Any, rank: int) -> Any:
        def attempt(replica: Replica) -> Iterator[Any]:
            yield self._ask_replica(method, request, replica)

        [response] = self._failover.run(Operation(attempt=attempt, rank=rank))
        return response

    def _ask_replica(self, method: str, request: Any, replica: Replica) -> Any:
        with self._stub(replica) as stub:
            return checked_result(getattr(stub, method), request, self._credentials.metadata)

    @contextmanager
    def _stub(self, replica: Replica) -> Iterator[Any]:
        options = list(_CHANNEL_OPTIONS)
        if replica.name != replica.target:
            options.append(("grpc.default_authority", replica.name))
        try:
            with CHANNELS.stub(partial(self._credentials.open_channel, replica.target, options)) as stub:
                yield stub
        except grpc.RpcError as error:
            raise to_error(error.code(), error.details() or "", error.trailing_metadata() or ()) from None
