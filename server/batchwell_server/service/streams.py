"""The streams of batches that a replica has open: how far each has come, and whether it is waiting."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from batchwell.v1.service_pb2 import StreamBatchesRequest, StreamBatchesResponse
from batchwell_server.batches.finished import Packet
from batchwell_server.jobs import metrics
from batchwell_server.jobs.concurrency import abandon
from batchwell_server.jobs.job import Job
from batchwell_server.service.calls import Context
from batchwell_server.steps.position import load_position

# How often a waiting stream reports why. It also keeps proxies from closing the stream as idle.
_REPORT_SECONDS = 2


class OpenStream:
    def __init__(self, request: StreamBatchesRequest, context: Context) -> None:
        self.rank, self.world_size = request.rank, request.world_size
        # None until the spec is resolved.
        self.job: Job | None = None
        self._position = b""
        self._context = context
        self._writing = asyncio.Lock()
        # None while the server waits for the client to take a message.
        self._waiting_since: float | None = time.monotonic()

    @property
    def waiting_seconds(self) -> float:
        since = self._waiting_since
        return 0 if since is None else time.monotonic() - since

    @property
    def step(self) -> int:
        """The next step to be sent."""
        return load_position(self._position, len(self.job.sources)).step if self.job else 0

    def start(self, job: Job, position: bytes) -> None:
        self.job, self._position = job, position

    async def send(self, response: StreamBatchesResponse) -> None:
        async with self._writing:
            await self._context.write(response.SerializeToString())

    async def send_packet(self, packet: Packet) -> None:
        assert self.job
        metrics.STREAM_WAIT_SECONDS.observe(self.waiting_seconds)
        metrics.BY_JOB.add("job_served_tokens", self.job.key, packet.tokens)
        self._waiting_since = None
        async with self._writing:
            for message in packet.messages():
                await self._context.write(message)
        self._waiting_since, self._position = time.monotonic(), packet.end or self._position


class Streams:
    def __init__(self, explain: Callable[[OpenStream], str]) -> None:
        """`explain` says what a stream is waiting for."""
        self.open: set[OpenStream] = set()
        self.explain = explain

    @asynccontextmanager
    async def track(self, request: StreamBatchesRequest, context: Context) -> AsyncIterator[OpenStream]:
        self.open.add(stream := OpenStream(request, context))
        reporting = asyncio.ensure_future(self._report_waits(stream)) if request.report_waits else None
        try:
            yield stream
        finally:
            self.open.remove(stream)
            if reporting:
                abandon(reporting)

    async def _report_waits(self, stream: OpenStream) -> None:
        while True:
            await asyncio.sleep(_REPORT_SECONDS)
            if stream.waiting_seconds >= _REPORT_SECONDS:
                await stream.send(StreamBatchesResponse(waiting_for=self.explain(stream)))
