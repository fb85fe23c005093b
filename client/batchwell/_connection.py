"""Calls to the service that go on, on another replica, when one fails."""

import logging
import os
import random
import threading
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any, cast

import grpc

from batchwell._credentials import Credentials, Tls
from batchwell._forks import note_closed_channel
from batchwell._prefetch import has_threads_of
from batchwell._releases import OldServerError, checked_responses, checked_result
from batchwell._replicas import Replica, Replicas
from batchwell._status import to_error
from batchwell.errors import AccessError, SpecError, UnavailableError
from batchwell.v1 import service_pb2
from batchwell.v1.service_pb2_grpc import BatchServiceStub

DEFAULT_TIMEOUT = 120.0

_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 2.0
_CHANNEL_OPTIONS: list[tuple[str, str | int]] = [
    ("grpc.max_receive_message_length", -1),
    # A run is about 1 MiB, which is quicker to read in few pieces.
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
# A server that is stopping may cancel its calls.
_RETRIED = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED)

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
        self._timeout = float(timeout)
        self._has_worked = False
        self._credentials = Credentials(auth_token, tls)
        self._replicas = Replicas(address)
        if self._replicas.private:
            self._credentials = Credentials("", None)

    def __str__(self) -> str:
        return ", ".join(self._replicas.addresses) or "a private server"

    def resolve(self, request: service_pb2.ResolveRequest, rank: int = 0) -> service_pb2.ResolveResponse:
        return cast(service_pb2.ResolveResponse, self._ask("Resolve", request, rank))

    def seek(self, request: service_pb2.SeekRequest) -> service_pb2.SeekResponse:
        """Every rank asks the same replica, which then seeks once."""
        return cast(service_pb2.SeekResponse, self._ask("Seek", request, 0))

    def decode(self, request: service_pb2.DecodeRequest) -> service_pb2.DecodeResponse:
        return cast(service_pb2.DecodeResponse, self._ask("Decode", request, 0))

    def stream_batches(
        self, request: service_pb2.StreamBatchesRequest, cancellation: Cancellation | None = None
    ) -> Generator[service_pb2.StreamBatchesResponse, None, None]:
        """Every run once, through to the last. A resolution comes first, and again after each failover."""
        cancellation = cancellation or Cancellation()
        rest = service_pb2.StreamBatchesRequest()
        rest.CopyFrom(request)

        def attempt(stub: Any) -> Iterator[service_pb2.StreamBatchesResponse]:
            call = cancellation.watch(stub.StreamBatches(rest, metadata=self._credentials.metadata))
            for response in checked_responses(call, rest.spec):
                if response.HasField("resolution"):
                    rest.fingerprint.update(response.resolution.fingerprint)
                elif response.run.steps:
                    rest.position = response.run.steps[-1].position
                yield response
                if response.run.last:
                    return
            raise UnavailableError("the stream ended before the epoch did")

        return self._with_failover(attempt, request.rank, cancellation, lambda one: one.HasField("run"))

    def survey(
        self, request: service_pb2.SurveyRequest, rank: int = 0
    ) -> Generator[service_pb2.SurveyResponse, None, None]:
        """Growing totals, through to the exact ones. They start again after a failover."""
        furthest = 0.0

        def attempt(stub: Any) -> Iterator[service_pb2.SurveyResponse]:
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

        return self._with_failover(attempt, rank, Cancellation(), advances)

    def _ask(self, method: str, request: Any, rank: int) -> Any:
        def attempt(stub: Any) -> Iterator[Any]:
            yield checked_result(getattr(stub, method), request, self._credentials.metadata)

        [response] = self._with_failover(attempt, rank, Cancellation())
        return response

    def _with_failover(
        self,
        attempt: Callable[[Any], Iterator[Any]],
        rank: int,
        cancellation: Cancellation,
        advances: Callable[[Any], bool] = lambda _: True,
    ) -> Generator[Any, None, None]:
        """Try every replica, then pause and go round again, until `timeout` passes with no progress."""
        deadline, pause = time.monotonic() + self._timeout, _FIRST_PAUSE
        while True:
            failures: dict[Replica, UnavailableError] = {}
            for replica in self._replicas.in_order(rank):
                began, answered, advanced = time.monotonic(), False, False
                try:
                    for response in self._call(replica, attempt):
                        self._has_worked = answered = True
                        advanced = advances(response) or advanced
                        yield response
                    return
                except UnavailableError as error:
                    failures[replica] = error.with_traceback(None)
                if cancellation.event.is_set():
                    return
                self._replicas.shun(replica)
                if advanced:
                    _log.warning("Lost %s: %s. Going on from the same position.", replica, failures[replica])
                    deadline, pause = time.monotonic() + self._timeout, _FIRST_PAUSE
                    break
                if answered:  # A server that is at work is not a timeout.
                    deadline += time.monotonic() - began
            else:
                self._give_up_if_hopeless(failures, deadline)
                if pause < _LONGEST_PAUSE <= 2 * pause:
                    _log.warning("No server answers at %s. Trying for up to %g s.", self, self._timeout)
                jittered = pause * random.SystemRandom().uniform(0.5, 1)
                if cancellation.event.wait(min(jittered, deadline - time.monotonic())):
                    return
                pause = min(2 * pause, _LONGEST_PAUSE)

    def _call(self, replica: Replica, attempt: Callable[[Any], Iterator[Any]]) -> Iterator[Any]:
        options = list(_CHANNEL_OPTIONS)
        if replica.name != replica.target:
            options.append(("grpc.default_authority", replica.name))
        channel, process = self._credentials.open_channel(replica.target, options), os.getpid()
        try:
            yield from attempt(BatchServiceStub(channel))
        except grpc.RpcError as error:
            status = grpc.StatusCode.UNAVAILABLE if error.code() in _RETRIED else error.code()
            raise to_error(status, error.details() or "") from None
        finally:
            if has_threads_of(process):
                channel.close()
                note_closed_channel()

    def _give_up_if_hopeless(self, failures: dict[Replica, UnavailableError], deadline: float) -> None:
        # Where a replica has worked before, it may only be restarting.
        if (
            not self._has_worked
            and failures
            and all(isinstance(one, OldServerError) for one in failures.values())
        ):
            raise SpecError(f"The server at {self} can't run this spec: {next(iter(failures.values()))}")
        # Where TLS has worked before, the fault may be a passing one, such as a certificate being renewed.
        for replica, details in () if self._has_worked else failures.items():
            if remedy := self._credentials.explain(replica.target, str(details)):
                raise AccessError(f"No secure connection to {replica}. {remedy}\n({details})")
        if time.monotonic() >= deadline:
            reasons = "".join(f"\n  {replica}: {details}" for replica, details in list(failures.items())[:8])
            raise UnavailableError(
                f"No server answered at {self} for {self._timeout:g} s. Start one with `batchwell serve`, "
                f"check the address and tls, or pass a longer timeout.{reasons}"
            )
