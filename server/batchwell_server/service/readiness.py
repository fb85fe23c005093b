"""Whether a replica should get new streams, for `/readyz` and for gRPC's health check."""

import asyncio
import logging
import time
from collections.abc import Callable

from grpc_health.v1 import health, health_pb2

from batchwell_server.service.servicer import SERVICE_NAME

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.5
# Readiness expires after this long without an update, since the event loop must then be blocked.
_STALE_SECONDS = 10


class Readiness:
    def __init__(self) -> None:
        self.checks = health.aio.HealthServicer()
        self._ready_until = 0.0

    def is_ready(self) -> bool:
        """Safe to call from any thread."""
        return time.monotonic() < self._ready_until

    async def follow(self, is_ready: Callable[[], bool]) -> None:
        """Poll `is_ready` and publish the result, until this is cancelled."""
        statuses, was_ready = health_pb2.HealthCheckResponse, None
        try:
            while True:
                ready = is_ready()
                self._ready_until = time.monotonic() + _STALE_SECONDS if ready else 0
                if ready != was_ready:
                    await self.checks.set(SERVICE_NAME, statuses.SERVING if ready else statuses.NOT_SERVING)
                    if was_ready is not None:
                        log.warning("Ready again" if ready else "Not ready: the workers make no progress")
                was_ready = ready
                await asyncio.sleep(_POLL_SECONDS)
        finally:
            self._ready_until = 0
