"""Go from replica to replica until a call has ended, or `timeout` has passed without progress."""

import logging
import random
import threading
import time
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, field
from typing import Any

from batchwell._connect.credentials import Credentials
from batchwell._connect.releases import OldServerError
from batchwell._connect.replicas import Replica, Replicas
from batchwell.errors import AccessError, SpecError, UnavailableError, _SourceUnavailableError

_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 2.0

_log = logging.getLogger("batchwell")

Failures = dict[Replica, UnavailableError]


class Reconnect(Exception):
    """Ends an attempt that has not failed, for a move or a fork. The next goes to the rank's own replica."""


@dataclass(frozen=True, kw_only=True)
class Operation:
    # One try, at one replica.
    attempt: Callable[[Replica], Iterator[Any]]
    rank: int
    cancelled: threading.Event = field(default_factory=threading.Event)
    # Whether a response is progress, after which `timeout` starts anew.
    advances: Callable[[Any], bool] = lambda _: True
    # Gets what the call is waiting for, after each failure.
    on_wait: Callable[[str], None] = lambda _: None


class Failover:
    def __init__(self, replicas: Replicas, credentials: Credentials, timeout: float) -> None:
        self._replicas, self._credentials, self._timeout = replicas, credentials, timeout
        self._has_worked = False

    def run(self, operation: Operation) -> Generator[Any, None, None]:
        """Try every replica, then pause and go round again."""
        deadline, pause = time.monotonic() + self._timeout, _FIRST_PAUSE
        while True:
            failures: Failures = {}
            for replica in self._replicas.in_order(operation.rank):
                began, answered, advanced = time.monotonic(), False, False
                try:
                    for response in operation.attempt(replica):
                        self._has_worked = answered = True
                        advanced = operation.advances(response) or advanced
                        yield response
                    return
                except Reconnect:
                    if operation.cancelled.is_set():
                        return
                    if answered:
                        deadline, pause = time.monotonic() + self._timeout, _FIRST_PAUSE
                    break
                except UnavailableError as error:
                    failure = failures[replica] = error.with_traceback(None)
                if operation.cancelled.is_set():
                    return
                self._replicas.shun(replica)
                is_source = isinstance(failure, _SourceUnavailableError)
                # A server that is at work is no timeout, but the time that it waited for the data in vain is.
                in_vain = failure.seconds if isinstance(failure, _SourceUnavailableError) else 0
                if advanced:
                    what = "%s can't read the data" if is_source else "Lost %s"
                    _log.warning(what + ": %s. Going on from the same position.", replica, _clause(failure))
                    deadline, pause = time.monotonic() + self._timeout - in_vain, _FIRST_PAUSE
                    break
                if answered:
                    deadline += max(time.monotonic() - began - in_vain, 0)
                operation.on_wait(f"{'the data' if is_source else 'a server'}. {replica}: {_clause(failure)}")
                if is_source:  # Every further replica would take as long to fail.
                    self._give_up_if_late(failures, deadline)
            else:
                self._give_up_if_refused(failures)
                self._give_up_if_late(failures, deadline)
                if pause < _LONGEST_PAUSE <= 2 * pause and not _source_failure(failures):
                    _log.warning(
                        "No server answers at %s. Trying for up to %g s.", self._replicas, self._timeout
                    )
                jittered = pause * random.SystemRandom().uniform(0.5, 1)
                if operation.cancelled.wait(min(jittered, deadline - time.monotonic())):
                    return
                if _source_failure(failures):
                    self._give_up_if_late(failures, deadline)
                pause = min(2 * pause, _LONGEST_PAUSE)

    def _give_up_if_refused(self, failures: Failures) -> None:
        # Where a replica has worked before, it may only be restarting, or having its certificate renewed.
        if self._has_worked:
            return
        if failures and all(isinstance(one, OldServerError) for one in failures.values()):
            raise SpecError(
                f"The server at {self._replicas} can't run this spec: {next(iter(failures.values()))}"
            )
        for replica, details in failures.items():
            if remedy := self._credentials.explain(replica.target, str(details)):
                raise AccessError(f"No secure connection to {replica}. {remedy}\n({details})")

    def _give_up_if_late(self, failures: Failures, deadline: float) -> None:
        if time.monotonic() < deadline:
            return
        if failure := _source_failure(failures):
            raise UnavailableError(
                f"The server is up, but could not read the data for {self._timeout:g} s. {failure} "
                "To wait longer, pass a longer timeout."
            )
        reasons = "".join(f"\n  {replica}: {details}" for replica, details in list(failures.items())[:8])
        raise UnavailableError(
            f"No server answered at {self._replicas} for {self._timeout:g} s. Start one with "
            f"`batchwell serve`, check the address and tls, or pass a longer timeout.{reasons}"
        )


def _source_failure(failures: Failures) -> UnavailableError | None:
    return next((one for one in failures.values() if isinstance(one, _SourceUnavailableError)), None)


def _clause(error: UnavailableError) -> str:
    return str(error).rstrip(".")
