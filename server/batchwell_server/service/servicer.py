"""The calls of `service.proto`."""

import asyncio
import logging
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any

import grpc

from batchwell.errors import SpecError
from batchwell.v1 import service_pb2
from batchwell.v1.service_pb2 import (
    DecodeRequest,
    DecodeResponse,
    Indexing,
    ResolveRequest,
    ResolveResponse,
    SeekRequest,
    SeekResponse,
    StatusRequest,
    StatusResponse,
    StreamBatchesRequest,
    StreamBatchesResponse,
    SurveyRequest,
    SurveyResponse,
)
from batchwell_server.cache.cache import Cache
from batchwell_server.core.spec import check_range
from batchwell_server.jobs.changes import check_unchanged
from batchwell_server.jobs.decoding import decode, describe_tokenizer
from batchwell_server.jobs.fingerprint import pins_in
from batchwell_server.jobs.indexing import Indexer
from batchwell_server.jobs.job import Job, OrderedSource
from batchwell_server.jobs.packets import Packets
from batchwell_server.jobs.resolver import Resolver
from batchwell_server.jobs.resuming import Resumed, Resumer
from batchwell_server.jobs.seeking import Seeker
from batchwell_server.jobs.survey import Surveys
from batchwell_server.service.calls import Calls, Context
from batchwell_server.service.condition import Condition
from batchwell_server.service.streams import OpenStream
from batchwell_server.sources.differences import some_of
from batchwell_server.sources.listing import empty_files
from batchwell_server.steps.accounts import place_of
from batchwell_server.steps.position import MAX_COUNT, Position, dump_position, load_position, start_of

log = logging.getLogger(__name__)

SERVICE_NAME = service_pb2.DESCRIPTOR.services_by_name["BatchService"].full_name
MAX_STEP_ROWS = 1 << 20


@dataclass(frozen=True, kw_only=True)
class Servicer:
    calls: Calls
    resolver: Resolver
    resumer: Resumer
    indexer: Indexer
    surveys: Surveys
    packets: Packets
    seeker: Seeker
    cache: Cache
    condition: Condition

    def handler(self) -> grpc.GenericRpcHandler:
        """Register the methods by hand, so that cached packets are sent as they are, unparsed."""
        unary, stream = grpc.unary_unary_rpc_method_handler, grpc.unary_stream_rpc_method_handler
        methods: dict[str, grpc.RpcMethodHandler[Any, Any]] = {
            "Resolve": unary(self._resolve, ResolveRequest.FromString, ResolveResponse.SerializeToString),
            "StreamBatches": stream(self._stream_batches, StreamBatchesRequest.FromString),
            "Seek": unary(self._seek, SeekRequest.FromString, SeekResponse.SerializeToString),
            "Survey": stream(self._survey, SurveyRequest.FromString, SurveyResponse.SerializeToString),
            "Decode": unary(self._decode, DecodeRequest.FromString, DecodeResponse.SerializeToString),
            "Status": unary(self._status, StatusRequest.FromString, StatusResponse.SerializeToString),
        }
        return grpc.method_handlers_generic_handler(SERVICE_NAME, methods)

    async def _resolve(self, request: ResolveRequest, context: Context) -> ResolveResponse:
        response = ResolveResponse()
        async with self.calls.admit(context):
            if request.HasField("resume"):
                resumed = await self.resumer.resume(request.spec, request.resume)
            else:
                resumed = Resumed(await self.resolver.resolve(request.spec), None)
            response.resolution.CopyFrom(resumed.job.resolution)
            if resumed.position:
                response.place.CopyFrom(place_of(resumed.position, resumed.job.spec))
                response.position = response.place.position
            response.warnings.extend(resumed.warnings)
        return response

    async def _stream_batches(self, request: StreamBatchesRequest, context: Context) -> None:
        async with (
            self.calls.admit(context, stream=True),
            self.condition.streams.track(request, context) as stream,
        ):
            job = await self.resolver.resolve(request.spec, pins_in(request.fingerprint))
            position = _start_of_stream(job, request)
            epoch = position.epoch(job.spec.has_epochs)
            log.info(
                "Job %s (%s, %d files): rank %d of %d at %s %s",
                *(job.key[:8], job.spec.task, job.resolution.files, request.rank, request.world_size),
                *(context.peer(), "goes on from a position" if request.position else f"starts epoch {epoch}"),
            )
            stream.start(job, start := dump_position(position, job.spec))
            await stream.send(StreamBatchesResponse(resolution=job.resolution))
            if empty := [name for source in job.sources for name in empty_files(source.listing)]:
                warning = f"No bytes are in {some_of(empty)}, as after a failed download."
                await stream.send(StreamBatchesResponse(warning=warning))
            await self._index(job, stream)
            sources = await self._open(job, position)
            async with aclosing(
                self.packets.stream(sources, start, request.world_size, request.rank)
            ) as packets:
                async for packet in packets:
                    await stream.send_packet(packet)

    async def _seek(self, request: SeekRequest, context: Context) -> SeekResponse:
        async with self.calls.admit(context, stream=True):
            job = await self.resolver.resolve(request.start.spec, pins_in(request.start.fingerprint))
            start = _start_of_stream(job, request.start)
            if job.spec.repeat and not (job.spec.max_tokens or request.HasField("step")):
                raise SpecError("An endless stream has no end to seek. Name a step.")
            step = min(request.step, MAX_COUNT) if request.HasField("step") else MAX_COUNT
            reached = await self.seeker.seek(
                await self._open(job, start), start, request.start.world_size, step
            )
            return SeekResponse(resolution=job.resolution, place=place_of(reached, job.spec))

    async def _open(self, job: Job, position: Position) -> list[OrderedSource]:
        return [await self.indexer.open(job, *one) for one in zip(job.sources, position.cursors, strict=True)]

    async def _index(self, job: Job, stream: OpenStream) -> None:
        """Run the first pass of the order "global", and send its progress to the client."""

        async def tell(**content: Any) -> None:
            await stream.send(StreamBatchesResponse(**content))

        shown = False
        async with aclosing(self.indexer.index(job)) as indexing:
            async for progress in indexing:
                await tell(indexing=Indexing(progress=progress))
                shown = True
        if shown:
            await tell(indexing=Indexing(progress=1))
        if (size := self.indexer.stored_bytes(job)) and 0 < (room := await self.cache.capacity()) < size:
            await tell(
                warning=f'order="global" reads tokens at random, but they take {size >> 20:,} MiB and the '
                f"server keeps only {room >> 20:,}. It will decompress whole files again and again, which is "
                'very slow. Give it a larger --store, or pass order="streaming".'
            )

    async def _survey(self, request: SurveyRequest, context: Context) -> None:
        async with self.calls.admit(context, stream=True):
            if request.sample_tokens and request.spec.order == "global":
                request.spec.order = "streaming"  # Its tokens are the same, and it needs no first pass.
            job = await self.resolver.resolve(request.spec, pins_in(request.fingerprint))
            _check_epoch_and_world(job, request)
            capacity = await self.cache.capacity()
            async with aclosing(self.surveys.reports(job, request)) as reports:
                async for report in reports:
                    fills = report.progress >= 1 and not request.totals_only
                    failed = fills and not await self.cache.keeps_values()
                    response = SurveyResponse(cache_capacity=capacity, cache_failed=failed)
                    response.MergeFrom(report)
                    await context.write(response)

    async def _decode(self, request: DecodeRequest, context: Context) -> DecodeResponse:
        async with self.calls.admit(context):
            job = await self.resolver.resolve(request.spec)
            response = await asyncio.to_thread(decode, job.task, request.ids)
            if request.with_tokenizer:
                response.tokenizer.CopyFrom(await asyncio.to_thread(describe_tokenizer, job.task))
            if request.records:
                check_range("epoch", request.epoch, 0, MAX_COUNT - 1)
                response.notes.extend(await self.surveys.notes(job, request))
            return response

    async def _status(self, request: StatusRequest, context: Context) -> StatusResponse:
        async with self.calls.admit(context):
            return self.condition.status()


def _start_of_stream(job: Job, request: StreamBatchesRequest) -> Position:
    _check_epoch_and_world(job, request)
    check_range("rank", request.rank, 0, request.world_size - 1)
    if request.fingerprint:
        check_unchanged(request.fingerprint, job.resolution.fingerprint)
    elif request.position:
        raise SpecError("A position means nothing without its fingerprint. Send both.")
    if request.position:
        return load_position(request.position, len(job.sources))
    return start_of(0 if job.spec.repeat else request.epoch, job.spec)


def _check_epoch_and_world(job: Job, request: StreamBatchesRequest | SurveyRequest) -> None:
    check_range("epoch", request.epoch, 0, MAX_COUNT - 1)
    check_range("batch_size x world_size", job.spec.batch_size * request.world_size, 1, MAX_STEP_ROWS)
